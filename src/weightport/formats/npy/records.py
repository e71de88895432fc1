"""The npy record: a Python dict literal that describes an array, then its bytes."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from math import prod
from typing import Any

import numpy as np

from weightport.core.dtypes import DTYPES, DType
from weightport.core.errors import FormatError
from weightport.core.limits import MAX_HEADER_BYTES, check_limit
from weightport.storage.checksums import Checksum
from weightport.storage.files import File
from weightport.tensors.regions import Shape, row_major_strides
from weightport.tensors.strided import Stored, check_shape

MAGIC = b"\x93NUMPY"

_ALIGNMENT = 64
_USUAL_HEADER_BYTES = 128
_MAX_HEADER_BYTES = 1 << 16
_MAX_STRINGS = 1_000_000
_CODES = {type.name: type.carrier.str[1:] for type in DTYPES.values() if type.is_native}
# What ml_dtypes' types turn into. All its others become "V1", which therefore says nothing.
_CODES["bfloat16"] = "V2"
_TYPES = {code: DTYPES[name] for name, code in _CODES.items()} | {"f1": DTYPES["float8_e5m2"]}
_OTHER_CODES = ("", "O", "O4", "O8", "M8", "m8")  # Structures, objects, dates and durations.

# A duration must have its unit, or one flipped bit would turn "i8" into "m8", which is never read or checked.
_CODE = rb"[Mm]8(?=\[)|(?![Mm])[A-Za-z][0-9]{0,9}"
_DESCR = re.compile(rb"""["']descr["']\s*:\s*(?:\[|["']([<>|=]?)(%b)(?:\[\w+\])?["'])""" % _CODE)
_ORDER = re.compile(rb"""["']fortran_order["']\s*:\s*(True|False)""")
_SHAPE = re.compile(rb"""["']shape["']\s*:\s*\(((?:\s*+[0-9]{1,19}+L?\s*+(?:,|(?=\))))*+)\s*\)""")
_TRUE_TYPE = re.compile(rb"\} # (\w+)")


@dataclass(frozen=True)
class Description:
    """An array as NumPy describes it. `code` is a dtype's letter and size, such as "f4"; "" for a structured one."""

    shape: Shape
    code: str
    big_endian: bool = False
    fortran_order: bool = False
    true_type: str = ""
    """The name of an ml_dtypes type for which `code` only stands in."""

    @cached_property
    def type(self) -> DType | None:
        """None unless the array is a tensor."""
        return DTYPES.get(self.true_type) or _TYPES.get(self.code)

    @property
    def is_text(self) -> bool:
        return self.code[:1] in ("U", "S")

    @property
    def is_pickled(self) -> bool:
        return self.code.startswith("O")

    @cached_property
    def nbytes(self) -> int:
        """The size of a tensor or of text."""
        itemsize = self.type.itemsize if self.type else int(self.code[1:] or 0) * (4 if self.code[0] == "U" else 1)
        return prod(self.shape) * itemsize

    def check(self, where: str, name: str) -> None:
        """Refuse an impossible shape, and numbers of a type that we cannot tell or do not have."""
        check_shape(self.shape, where, name)
        if self.type is None and not self.is_text and self.code not in _OTHER_CODES:
            raise FormatError(
                f"{where}: tensor {name!r} has the dtype {self.code!r}, which names no tensor type for certain. "
                "Save it as safetensors, or cast it to float32 first."
            )

    def tensor(self, file: File, offset: int, checksum: Checksum | None = None) -> Stored:
        """The tensor whose `nbytes` are at `offset`."""
        assert self.type is not None
        strides = None
        if self.fortran_order and len(self.shape) > 1 and self.nbytes:
            strides = row_major_strides(self.shape[::-1], self.type.itemsize)[::-1]
        return Stored(file, offset, self.shape, self.type, strides, checksum, self.big_endian)

    def text(self, data: bytes | bytearray, where: str, name: str) -> Any:
        """Text as a string, or as nested lists of them."""
        check_limit(prod(filter(None, self.shape)), _MAX_STRINGS, f"strings in {name!r}", where)
        if not self.nbytes:
            return np.zeros(self.shape, self.code[0]).tolist()
        order = ">" if self.big_endian else "<"
        if self.code[0] == "U" and np.frombuffer(data, f"{order}u4").max() > 0x10FFFF:
            raise FormatError(f"{where} is damaged: {name!r} is not valid text.")
        values = np.frombuffer(data, order + self.code)
        return values.reshape(self.shape, order="F" if self.fortran_order else "C").tolist()


class TextBudget:
    """Text is read on opening, so a file may hold only so much of it."""

    def __init__(self, where: str) -> None:
        self._where, self._spent = where, 0

    def spend(self, description: Description) -> None:
        self.spend_bytes(description.nbytes + 64 * prod(filter(None, description.shape)))

    def spend_bytes(self, count: int) -> None:
        self._spent += count
        check_limit(self._spent, MAX_HEADER_BYTES, "bytes of text", self._where)


def read_header(peek: Callable[[int], bytes], where: str, name: str) -> tuple[bytes, Description]:
    """A record's header and what it says. `peek(count)` gives the record's first bytes, or all if it is shorter."""
    header = peek(_USUAL_HEADER_BYTES)
    start = 10 if header[6:7] == b"\1" else 12
    length = start + int.from_bytes(header[8:start], "little")
    if header.startswith(MAGIC) and length != len(header):
        check_limit(length, _MAX_HEADER_BYTES, f"bytes of header for {name!r}", where)
        header = peek(length)
        if len(header) < length:
            raise FormatError(f"{where} is truncated: it stops in the header of {name!r}. Download or copy it again.")
    description = _parse(header)
    if description is None:
        raise FormatError(f"{where} is damaged: {name!r} has a malformed npy header. Get a fresh copy.")
    description.check(where, name)
    return header, description


@lru_cache(256)
def _parse(header: bytes) -> Description | None:
    descr, order, shape = _DESCR.search(header), _ORDER.search(header), _SHAPE.search(header)
    if not (header.startswith(MAGIC) and descr and order and shape):
        return None
    true_type = _TRUE_TYPE.search(header) if descr[2] == b"u1" else None
    return Description(
        shape=tuple(map(int, re.findall(rb"[0-9]+", shape[1]))),
        code=(descr[2] or b"").decode(),
        big_endian=descr[1] == b">",
        fortran_order=order[1] == b"True",
        true_type=true_type[1].decode() if true_type else "",
    )


@lru_cache(256)
def encode_header(shape: Shape, type_name: str) -> bytes:
    """The header of a row-major array, spelt exactly as NumPy does: MLX finds the fields by position.

    npy has no float8 or int4. They go as uint8, which every reader takes, and a comment gives their true type.
    """
    code = _CODES.get(type_name, "u1")
    order = "|" if code[1:] == "1" else "<"
    text = f"{{'descr': '{order}{code}', 'fortran_order': False, 'shape': {tuple(map(int, shape))}, }}"
    if type_name not in _CODES:
        text += f" # {type_name}"
    text += " " * (-(len(MAGIC) + 4 + len(text) + 1) % _ALIGNMENT) + "\n"
    return MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text.encode()
