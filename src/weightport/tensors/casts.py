"""Changes of dtype that refuse to lose values. Rounding is to nearest even, as in torch."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, Literal

import numpy as np

from weightport.core.dtypes import DTYPES, DType, dtype_of
from weightport.core.errors import CastError, WeightportError
from weightport.core.scratch import scratch
from weightport.tensors import blocks, floats, kernels
from weightport.tensors.reading import read_whole
from weightport.tensors.regions import Region, Shape
from weightport.tensors.tensor import Targets, Tensor
from weightport.tensors.views import Derived

Overflow = Literal["error", "saturate"]

_PIECE = 1 << 19  # Elements converted at once, so that the temporaries stay in the cache.
_RANK = {"bool": 0, "int": 1, "float": 2, "complex": 3}
_QUANTIZED_LEAF = re.compile("weight|kernel|embedding|qvalue")
_SCALE_LEAF = re.compile("scale|max|zero|quant_map|biases|SCB")  # MLX's `biases` are offsets; its bias is `bias`.


def cast(tensor: Tensor, dtype: Any, name: str, overflow: Overflow = "error") -> Tensor:
    """`tensor` as `dtype`. Reading it raises a CastError that cites `name` if a value does not fit."""
    target = dtype_of(dtype)
    saturate = _saturates(overflow)
    if target == tensor.type:
        return tensor
    if tensor.type.kind == "packed":
        raise CastError(f"{name!r} is packed as {tensor.type}. Open the file with dequantize=True (--dequantize).")
    if _RANK[target.kind] < _RANK[tensor.type.kind] and tensor.type.kind != "int":
        raise CastError(f"{name!r} is {tensor.type}, and {target} would lose part of its values. Keep its dtype.")
    return Cast(tensor, target, name, saturate)


def cast_weights(tensors: Mapping[str, Tensor], dtype: Any, overflow: Overflow = "error") -> dict[str, Tensor]:
    """What `dtype=` does: the casts of all floats except float8 ones and the scales of quantized weights."""
    target = dtype_of(dtype)
    saturate = _saturates(overflow)
    if target.kind != "float":
        raise CastError(f"dtype= changes the precision of floats, so it cannot be {target}. Try bfloat16 or float16.")
    modules = {name.rpartition(".")[0] for name, tensor in tensors.items() if _is_quantized(name, tensor)}
    return {
        name: Cast(tensor, target, name, saturate)
        for name, tensor in tensors.items()
        if tensor.type.kind == "float"
        and tensor.type.itemsize > 1
        and tensor.type != target
        and not (modules and _is_scale(name, modules))
    }


def _is_quantized(name: str, tensor: Tensor) -> bool:
    if tensor.type.kind == "int":  # Counters and indices are integers too.
        return tensor.ndim > 1 and bool(_QUANTIZED_LEAF.search(name.rpartition(".")[2]))
    return tensor.type.kind == "packed" or (tensor.type.kind == "float" and tensor.type.itemsize == 1)


def _is_scale(name: str, quantized_modules: set[str]) -> bool:
    """Whether a tensor says how to decode the quantized weight of its module."""
    module, _, leaf = name.rpartition(".")
    parent, _, last = module.rpartition(".")
    # `weight.absmax` and `input_quantizer.scale` hang one level below the module that they belong to.
    is_below = parent in quantized_modules and ("weight" in last or "quant" in last)
    return (is_below or module in quantized_modules) and bool(_SCALE_LEAF.search(leaf))


def _saturates(overflow: Overflow) -> bool:
    if overflow not in ("error", "saturate"):
        raise WeightportError(f'overflow must be "error" or "saturate", not {overflow!r}.')
    return overflow == "saturate"


class Cast(Derived):
    """`base` in another type. Made by `cast`."""

    __slots__ = ("name", "saturate")

    def __init__(self, base: Tensor, type: DType, name: str, saturate: bool) -> None:
        self.shape, self.type = base.shape, type
        self.base, self.name, self.saturate = base, name, saturate

    @property
    def grain(self) -> Shape:
        return self.base.grain

    @property
    def fallible(self) -> bool:
        return self.base.fallible or not (self.saturate or _always_fits(self.base.type, self.type))

    def _view(self, region: Region, axes: Shape) -> Tensor:
        return Cast(self.base._view(region, axes), self.type, self.name, self.saturate)

    def _reshape(self, shape: Shape) -> Tensor:
        return Cast(self.base.reshape(shape), self.type, self.name, self.saturate)

    def read(self, region: Region, out: np.ndarray) -> None:
        with self.base.borrow(region) as values:
            if out.flags.c_contiguous:
                self._convert(values.reshape(-1), out.reshape(-1))
                return
            with scratch(out.shape, out.dtype) as converted:
                self._convert(values.reshape(-1), converted.reshape(-1))
                kernels.copy(out, converted)

    @classmethod
    def read_many(cls, targets: Targets) -> None:
        groups: dict[tuple[DType, DType, bool], list[tuple[Cast, memoryview]]] = {}
        for tensor, buffer in targets:
            groups.setdefault((tensor.base.type, tensor.type, tensor.saturate), []).append((tensor, buffer))
        for group in groups.values():
            try:
                cls._read_alike(group)
            except CastError:
                super().read_many(group)  # One by one, so that the error names the right tensor.

    @staticmethod
    def _read_alike(group: Sequence[tuple["Cast", memoryview]]) -> None:
        """Lay the sources end to end, and convert them as one."""
        first = group[0][0]
        source, target = first.base.type, first.type
        counts = [len(buffer) // target.itemsize for _, buffer in group]
        with scratch((sum(counts),), source.carrier) as values, scratch(values.shape, target.carrier) as results:
            read_whole(list(zip([tensor.base for tensor, _ in group], kernels.parts(values, counts), strict=True)))
            first._convert(values, results)
            for (_, buffer), result in zip(group, kernels.parts(results, counts), strict=True):
                buffer[:] = result

    def _convert(self, values: np.ndarray, out: np.ndarray) -> None:
        source, target = self.base.type, self.type
        with np.errstate(all="ignore"):
            for start in range(0, values.size, _PIECE):
                piece, result = values[start : start + _PIECE], out[start : start + _PIECE]
                if target.kind in ("int", "bool"):
                    self._to_integers(floats.widen(piece, source), result)
                    continue
                doubtful = floats.convert(piece, source, result, target)
                if doubtful.size and not _always_fits(source, target) and floats.any_special(doubtful, target):
                    self._mend_floats(floats.widen(piece, source), result)

    def _to_integers(self, values: np.ndarray, out: np.ndarray) -> None:
        low, high = _integer_range(self.type)
        if int(values.min()) < low or int(values.max()) > high:
            if not self.saturate:
                raise self._overflow()
            own_low, own_high = _integer_range(self.base.type)
            values = values.clip(max(low, own_low), min(high, own_high))
        out.view(self.dtype)[...] = values

    def _mend_floats(self, values: np.ndarray, out: np.ndarray) -> None:
        """Tell the infinities and NaNs that the cast made from those that were there before."""
        result = floats.widen(out, self.type)
        lost = np.isfinite(values) & ~np.isfinite(result)
        if self.type.itemsize == 1:  # Most of these have no infinity, and would turn a mask into NaN.
            lost |= np.isinf(values) & np.isnan(result)
        if not lost.any():
            return
        if not self.saturate or self.type.kind == "complex":
            raise self._overflow()
        low, high = floats.finite_range(self.type)
        clamped = np.empty(np.count_nonzero(lost), out.dtype)
        floats.convert(values[lost].astype(np.float64).clip(low, high), DTYPES["float64"], clamped, self.type)
        out[lost] = clamped

    def _overflow(self) -> CastError:
        largest = 0.0
        for region in blocks.blocks(self.base):
            with self.base.borrow(region) as values:
                wide = floats.widen(values, self.base.type)
                magnitudes = np.abs(wide.astype(np.float64) if wide.dtype.kind in "iu" else wide)
            largest = max(largest, float(magnitudes.max(initial=0, where=np.isfinite(magnitudes))))
        return CastError(
            f"{self.name!r} does not fit {self.type}: its largest finite magnitude is {largest:.10g}. "
            'Choose a wider dtype, or clamp with overflow="saturate" (--overflow saturate).'
        )


def _integer_range(type: DType) -> tuple[int, int]:
    if type.kind == "bool":
        return 0, 1
    bits = int(type.name.lstrip("uint"))
    return (0, 2**bits - 1) if type.name.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


@cache
def _always_fits(source: DType, target: DType) -> bool:
    if target.kind in ("int", "bool"):
        (low, high), (own_low, own_high) = _integer_range(target), _integer_range(source)
        return low <= own_low and own_high <= high
    if target.itemsize == 1:
        return False
    largest = _integer_range(source)[1] if source.kind in ("int", "bool") else floats.finite_range(source)[1]
    return largest <= floats.finite_range(target)[1]
