"""Protocol Buffers, field by field. The library would copy every tensor of a message into memory."""

from collections.abc import Iterator
from typing import NamedTuple

from weightport.formats.binary.cursor import Cursor

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class Field(NamedTuple):
    number: int
    value: int
    """An unsigned integer; for a delimited field, its length."""
    end: int | None
    """Where a delimited field ends."""


def next_field(cursor: Cursor, end: int) -> Field:
    """A field of the message that runs to `end`. The cursor stays at the content of a delimited one."""
    number, wire_type = divmod(cursor.varint(), 8)
    if wire_type in _FIXED_BYTES:
        field = Field(number, int.from_bytes(cursor.take(_FIXED_BYTES[wire_type]), "little"), None)
    elif wire_type == _VARINT:
        field = Field(number, cursor.varint(), None)
    elif wire_type == _DELIMITED:
        size = cursor.varint()
        field = Field(number, size, cursor.position + size)
    else:
        raise cursor.damaged("a field has an unknown encoding")
    if not number or (field.end or cursor.position) > end:
        cursor.file.require(0, field.end or 0, "its header says that it")
        raise cursor.damaged("a field is malformed, or runs past the end of its message")
    return field


def fields(cursor: Cursor, end: int) -> Iterator[Field]:
    """The fields of the message that runs to `end`. A delimited one may be read or left."""
    while cursor.position < end:
        yield (field := next_field(cursor, end))
        cursor.seek(field.end or cursor.position)


def children(cursor: Cursor, parent: Field) -> Iterator[Field]:
    """The fields of the message that `parent` holds."""
    return fields(cursor, end_of(cursor, parent))


def text(cursor: Cursor, field: Field) -> str:
    return cursor.text(end_of(cursor, field) - cursor.position)


def integers(cursor: Cursor, field: Field) -> Iterator[int]:
    """What one occurrence of a repeated integer field holds, packed or not."""
    if field.end is None:
        yield field.value
        return
    cursor.expect(field.value)
    while cursor.position < field.end:
        yield cursor.varint()


def end_of(cursor: Cursor, field: Field) -> int:
    """Where a field that must be delimited ends."""
    if field.end is None:
        raise cursor.damaged(f"field {field.number} is a number, and should not be")
    return field.end
