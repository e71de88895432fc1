"""GGUF: typed key-values and a list of tensors, then their aligned data. Large models are split over several files."""

import re
from contextlib import ExitStack
from functools import cache
from struct import Struct
from types import ModuleType
from typing import Any

import numpy as np

from weightport.core.dtypes import DTYPES, DType
from weightport.core.errors import FormatError
from weightport.core.limits import MAX_DEPTH, MAX_RANK, MAX_TENSORS, check_limit
from weightport.core.optional import require
from weightport.formats.binary.cursor import Cursor
from weightport.formats.common import open_named
from weightport.formats.request import Request
from weightport.storage.files import File
from weightport.storage.locations import Location
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.derived import Packed
from weightport.tensors.extras import Extras
from weightport.tensors.regions import Region, Shape, as_slice
from weightport.tensors.strided import check_shape, stored
from weightport.tensors.tensor import Tensor

_MAGIC = b"GGUF"
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_MAX_VALUES = 10_000_000  # The largest vocabularies, with their merges and scores, bring over a million.
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.\w+)", re.IGNORECASE)

_TEXT, _LIST = 8, 9
_NUMBER_CODES = {**dict(enumerate("BbHhIif?")), 10: "Q", 11: "q", 12: "d"}
_PLAIN_TYPES = {0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64"}
_PLAIN_TYPES |= {30: "bfloat16"}


def read(file: File, request: Request) -> Checkpoint:
    values, tensors = _Header(file).parse()
    count = values.get("split.count", 1)
    with ExitStack() as opened:
        if isinstance(count, int) and count > 1:
            values, tensors = _read_parts(request.location, count, opened)
        values = {key: value for key, value in values.items() if not key.startswith("split.") and key not in tensors}
        metadata = {key: str(value) for key, value in values.items() if not isinstance(value, list)}
        return Checkpoint(tensors, "gguf", metadata, Extras(values), closers=(opened.pop_all().close,))


def _read_parts(part: Location, count: int, opened: ExitStack) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The whole of a split model, from any of its parts."""
    match = _PART.fullmatch(part.name)
    if match is None or int(match[2]) != count:
        raise FormatError(f"{part} is one of {count} parts. Name them NAME-00001-of-{count:05}.gguf and so on.")
    values: dict[str, Any] = {}
    tensors: dict[str, Tensor] = {}
    for number in range(count):
        file = open_named(part.parent, part, opened, f"{match[1]}-{number + 1:05}-of-{count:05}{match[3]}")
        own_values, own_tensors = _Header(file).parse()
        if own_values.get("split.no") != number or not tensors.keys().isdisjoint(own_tensors):
            raise FormatError(f"{file.name} is not part {number + 1} of this model. Fetch every part again.")
        values = values or own_values
        tensors |= own_tensors
    if values.get("split.tensors.count", len(tensors)) != len(tensors):
        raise FormatError(f"The parts of {part} hold {len(tensors):,} tensors, not as many as the first one says.")
    return values, tensors


class _Header(Cursor):
    def __init__(self, file: File) -> None:
        super().__init__(file, max_values=_MAX_VALUES)
        magic, version = self.take(4), self.take(4)
        self._big_endian = version.startswith(b"\0\0")
        order = ">" if self._big_endian else "<"
        self._numbers = {kind: Struct(order + code) for kind, code in _NUMBER_CODES.items()}
        self._u32, self._u64 = Struct(order + "I"), Struct(order + "Q")
        if magic != _MAGIC:
            raise self.damaged("it does not start as GGUF does")
        if (found := self._u32.unpack(version)[0]) not in _VERSIONS:
            raise FormatError(f"{file.name} is GGUF version {found}, and we read 2 and 3. Convert it with llama.cpp.")

    def parse(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensor_count, value_count = self.number(self._u64), self.number(self._u64)
        check_limit(tensor_count, MAX_TENSORS, "tensors", self.file.name)
        check_limit(value_count, MAX_TENSORS, "keys", self.file.name)
        values = {self._text(): self._value(self.number(self._u32), 0) for _ in self.expect(value_count)}
        entries = [self._entry() for _ in self.expect(tensor_count)]
        alignment = values.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise self.damaged(f"its alignment is {alignment!r:.40}")
        start = self.position + -self.position % alignment
        tensors: dict[str, Tensor] = {}
        for name, shape, code, offset in entries:
            if name in tensors:
                raise self.damaged(f"two tensors have the name {name!r}")
            tensors[name] = self._tensor(name, shape, code, start + offset)
        return values, tensors

    def _text(self) -> str:
        # Byte-level vocabularies may hold tokens that are not UTF-8.
        return self.take(self.number(self._u64)).decode(errors="backslashreplace")

    def _value(self, kind: int, depth: int) -> Any:
        if kind == _TEXT:
            return self._text()
        if kind in self._numbers:
            return self.number(self._numbers[kind])
        if kind != _LIST:
            raise self.damaged(f"a value has the unknown type {kind}")
        check_limit(depth, MAX_DEPTH, "levels of nesting", self.file.name)
        kind, items = self.number(self._u32), self.expect(self.number(self._u64))
        if layout := self._numbers.get(kind):
            return np.frombuffer(self.take(len(items) * layout.size), layout.format).tolist()
        return [self._value(kind, depth + 1) for _ in items]

    def _entry(self) -> tuple[str, Shape, int, int]:
        name, rank = self._text(), self.number(self._u32)
        check_limit(rank, MAX_RANK, f"axes of {name!r}", self.file.name)
        shape = tuple(self.number(self._u64) for _ in range(rank))[::-1]
        return name, shape, self.number(self._u32), self.number(self._u64)

    def _tensor(self, name: str, shape: Shape, code: int, offset: int) -> Tensor:
        if code in _PLAIN_TYPES:
            return stored(self.file, name, offset, shape, DTYPES[_PLAIN_TYPES[code]], big_endian=self._big_endian)
        type = _quantized_types().get(code)
        if type is None:
            raise FormatError(f"{self.file.name}: tensor {name!r} has the unknown type {code}. Upgrade `gguf`.")
        check_shape(shape, self.file.name, name)
        if not shape or shape[-1] % type.block:
            raise self.damaged(f"the rows of tensor {name!r} are not whole {type} blocks")
        raw = stored(self.file, name, offset, (*shape[:-1], shape[-1] // type.block * type.itemsize), DTYPES["uint8"])
        # The library reads the scales inside a block as little-endian.
        decodable = not self._big_endian and _has_decoder(code)
        return Packed(raw, shape, type, _Dequantized(raw, shape, code) if decodable else None)


def _library() -> ModuleType:
    return require("gguf", extra="gguf", purpose="A quantized GGUF file")


@cache
def _quantized_types() -> dict[int, DType]:
    sizes = _library().GGML_QUANT_SIZES
    return {code.value: DType(code.name, "packed", itemsize, block) for code, (block, itemsize) in sizes.items()}


@cache
def _has_decoder(code: int) -> bool:
    """Trying one also builds its tables, before any threads share them."""
    try:
        _decode(np.zeros(_quantized_types()[code].itemsize, np.uint8), code)
    except NotImplementedError:
        return False
    return True


def _decode(blocks: np.ndarray, code: int) -> np.ndarray:
    gguf = _library()
    # As one row: the library loops over rows in Python.
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks.reshape(1, -1), gguf.GGMLQuantizationType(code))


class _Dequantized(Tensor):
    """A quantized tensor as float32. A region decodes only the blocks that it touches."""

    __slots__ = ("_code", "_raw")

    def __init__(self, raw: Tensor, shape: Shape, code: int) -> None:
        super().__init__(shape, DTYPES["float32"])
        self._raw, self._code = raw, code

    @property
    def inputs(self) -> tuple[Tensor]:
        return (self._raw,)

    def read(self, region: Region, out: np.ndarray) -> None:
        type, columns = _quantized_types()[self._code], region[-1]
        first, stop = columns[0] // type.block, columns[-1] // type.block + 1
        blocks = np.empty((*out.shape[:-1], (stop - first) * type.itemsize), np.uint8)
        self._raw.read((*region[:-1], range(first * type.itemsize, stop * type.itemsize)), blocks)
        values = _decode(blocks, self._code).reshape(*out.shape[:-1], -1)
        passed = first * type.block
        out[...] = values[..., as_slice(range(columns.start - passed, columns.stop - passed, columns.step))]
