import struct

import gguf
import ml_dtypes
import numpy as np
import pytest

import weightport as wp
from tests.formats.arrays import assert_same, distinct

Type = gguf.GGMLQuantizationType


def write(path, tensors, types=None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    writer.add_block_count(2)
    writer.add_token_list(["a", "é"])
    writer.add_token_scores([0.5, 1.5])
    for name, array in tensors.items():
        writer.add_tensor(name, array, raw_dtype=(types or {}).get(name))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@pytest.mark.parametrize("order", list(gguf.GGUFEndian))
def test_plain_tensors_and_values(tmp_path, order):
    tensors = {name: distinct(2, 3, 5, dtype=name) for name in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")}
    write(tmp_path / "a", {name: array.copy() for name, array in tensors.items()}, endianess=order)
    with wp.open(tmp_path / "a") as checkpoint:
        assert_same(checkpoint.arrays(), tensors)
        assert checkpoint.metadata == {"general.architecture": "llama", "llama.block_count": "2"}
        assert checkpoint.extras["llama.block_count"] == 2
        assert checkpoint.extras["tokenizer.ggml.tokens"] == ["a", "é"]
        assert checkpoint.extras["tokenizer.ggml.scores"] == [0.5, 1.5]


def test_bfloat16(tmp_path):
    array = distinct(3, 4, dtype=ml_dtypes.bfloat16)
    write(tmp_path / "a", {"w": array.view(np.uint8)}, {"w": Type.BF16})
    assert_same(wp.open(tmp_path / "a")["w"].numpy(), array)


@pytest.mark.parametrize("type", [Type.Q4_0, Type.Q8_0, Type.Q4_K, Type.Q6_K, Type.IQ2_XS, Type.MXFP4], ids=str)
def test_quantized_tensors_are_listed_and_dequantized_on_request(tmp_path, type):
    block, size = gguf.GGML_QUANT_SIZES[type]
    raw = np.random.default_rng(0).integers(0, 100, (2, 5, 3 * size), np.uint8)
    write(tmp_path / "a", {"w": raw}, {"w": type})
    packed = wp.open(tmp_path / "a")["w"]
    assert (packed.shape, str(packed.dtype)) == ((2, 5, 3 * block), type.name)
    assert_same(packed.numpy(), raw)
    values, expected = wp.open(tmp_path / "a", dequantize=True)["w"], gguf.dequantize(raw, type)
    assert_same(values.numpy(), expected)
    assert_same(values[1, ::-2, block + 3 : -2 : 5].T.numpy(), expected[1, ::-2, block + 3 : -2 : 5].T)
    for suffix in ("safetensors", "msgpack", "bpk", "mpk"):
        with pytest.raises(wp.WeightportError, match="dequantize=True"):
            wp.convert(tmp_path / "a", tmp_path / f"out.{suffix}")


def test_any_part_or_the_folder_gives_a_split_model(tmp_path):
    tensors = {f"w{seed}": distinct(3, seed=seed) for seed in range(5)}
    write(tmp_path / "a.gguf", tensors, split_max_tensors=2)
    for source in (tmp_path, *tmp_path.iterdir()):
        assert_same(wp.open(source).arrays(), tensors)
    (tmp_path / "a-00001-of-00003.gguf").rename(tmp_path / "alone.gguf")
    with pytest.raises(wp.WeightportError, match="one of 3 parts"):
        wp.open(tmp_path / "alone.gguf")


def test_a_big_endian_file_that_repeats_a_key(corpus):
    big, little = (wp.open(corpus / "gguf" / f"zackshen_test-{order}-v3.gguf") for order in ("be", "le"))
    assert {name: tensor.shape for name, tensor in big.items()} == {name: t.shape for name, t in little.items()}


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (struct.pack("<IQQ", 1, 0, 0), "version 1"),
        (struct.pack("<IQQ", 3, 2**60, 0), "tensors is past the limit"),
        (struct.pack("<IQQQ", 3, 0, 1, 2**60), "bytes of header is past the limit"),
        (struct.pack("<IQQQIIQ", 3, 0, 1, 0, 9, 8, 2**60), "values in the header is past the limit"),
        (struct.pack("<IQQQI", 3, 0, 1, 0, 9) + struct.pack("<IQ", 9, 1) * 2000, "levels of nesting"),
        (struct.pack("<IQQQIQIQ", 3, 1, 0, 0, 1, 32, 999, 0), "unknown type 999"),
        (struct.pack("<IQQQIQIQ", 3, 1, 0, 0, 1, 33, 8, 0), "not whole Q8_0 blocks"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_malformed_files_are_refused(tmp_path, data, message):
    (tmp_path / "bad").write_bytes(b"GGUF" + data)
    with pytest.raises(wp.WeightportError, match=message):
        wp.open(tmp_path / "bad")
