"""Protocol Buffers, field by field. The library would copy every tensor of a message into memory."""

from collections.abc import Iterator
from typing import NamedTuple

from weightport.formats.cursor import Cursor

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class Field(NamedTuple):
    number: int
    value: int
    """An unsigned integer; for a delimited field, its length."""
    end: int | None
    """Where a delimited field ends."""


def fields(cursor: Cursor, end: int) -> Iterator[Field]:
    """The fields of the message that runs to `end`. The cursor waits at a delimited one, to be read or left."""
    while cursor.position < end:
        number, wire_type = divmod(cursor.varint(), 8)
        if wire_type == _DELIMITED:
            size = cursor.varint()
            stop = cursor.position + size
            if stop > end:
                cursor.file.require(cursor.position, size, "its header says that it")
                raise cursor.damaged("a field runs past the end of its message")
            yield Field(number, size, stop)
            cursor.position = stop
        elif wire_type == _VARINT:
            yield Field(number, cursor.varint(), None)
        elif wire_type in _FIXED_BYTES:
            yield Field(number, int.from_bytes(cursor.take(_FIXED_BYTES[wire_type]), "little"), None)
        else:
            raise cursor.damaged("a field has an unknown encoding")
        if not number or cursor.position > end:
            raise cursor.damaged("a field is malformed")


def children(cursor: Cursor, parent: Field) -> Iterator[Field]:
    """The fields of the message that `parent` holds."""
    return fields(cursor, _end(cursor, parent))


def text(cursor: Cursor, field: Field) -> str:
    return cursor.text(_end(cursor, field) - cursor.position)


def integers(cursor: Cursor, field: Field) -> Iterator[int]:
    """What one occurrence of a repeated integer field holds, packed or not."""
    if field.end is None:
        yield field.value
        return
    cursor.expect(field.value)
    while cursor.position < field.end:
        yield cursor.varint()


def _end(cursor: Cursor, field: Field) -> int:
    if field.end is None:
        raise cursor.damaged(f"field {field.number} is a number, and should not be")
    return field.end
