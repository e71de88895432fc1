"""torch's names for element types."""

from weightport.core.dtypes import DTYPES, PACKED_FLOAT4

UNTYPED_STORAGE = "torch.storage.UntypedStorage"
# The older types each have a storage class. The rest lie in untyped storages, and their tensors name a dtype.
STORAGE_TYPES = {
    f"torch.{prefix}Storage": DTYPES[name]
    for prefix, name in {
        "Double": "float64",
        "Float": "float32",
        "Half": "float16",
        "BFloat16": "bfloat16",
        "Long": "int64",
        "Int": "int32",
        "Short": "int16",
        "Char": "int8",
        "Byte": "uint8",
        "Bool": "bool",
        "ComplexFloat": "complex64",
        "ComplexDouble": "complex128",
    }.items()
}

_NEWER = "uint16 uint32 uint64 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu"
TORCH_TYPES = {
    **{f"torch.{type}": type for type in STORAGE_TYPES.values()},
    **{f"torch.{name}": DTYPES[name] for name in _NEWER.split()},
    "torch.float4_e2m1fn_x2": PACKED_FLOAT4,
}
