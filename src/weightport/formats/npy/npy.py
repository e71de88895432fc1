"""npy files. Several records in a row are what Equinox's `tree_serialise_leaves` writes: leaves with no names."""

import json
from dataclasses import replace
from functools import partial
from typing import Any, BinaryIO

from weightport.core.errors import FormatError
from weightport.core.limits import MAX_TENSORS, check_limit
from weightport.formats.npy.records import MAGIC, TextBudget, read_header
from weightport.formats.pickles import plain
from weightport.formats.request import Request
from weightport.storage.files import File, Window
from weightport.tensors.checkpoint import Checkpoint

_MAX_PREAMBLE_BYTES = 1 << 16


def sniff(head: bytes, file: File) -> bool:
    return head.startswith(MAGIC) or (head.startswith(b"{") and bool(_preamble(file)))


def _preamble(file: File) -> bytes:
    """The line of JSON that Equinox's manual puts before the records, if the file has one."""
    stream = file.stream()
    line = stream.readline(_MAX_PREAMBLE_BYTES)
    return line if line.startswith(b"{") and stream.read(len(MAGIC)) == MAGIC else b""


def read(file: File, request: Request) -> Checkpoint:
    preamble = _preamble(file)
    header, description = read_header(partial(_peek, file.stream(), len(preamble)), file.name, "0")
    if description.is_pickled and not preamble:  # What `np.save` makes of a dict of arrays.
        pickle = Window(file, len(header), file.size - len(header), file.name)
        return replace(plain.read(pickle, request), format="npy")
    values = _read_records(file, len(preamble))
    if not preamble:
        tree, format = (values[0], "npy") if len(values) == 1 else (values, "npy-sequence")
        return Checkpoint.from_tree(tree, file.name, format=format)
    try:
        named: dict[Any, Any] = {"hyperparameters": json.loads(preamble), **dict(enumerate(values))}
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{file.name} is damaged: its first line is not valid JSON: {error}.") from error
    return Checkpoint.from_tree(named, file.name, format="npy-sequence")


def _read_records(file: File, offset: int) -> list[Any]:
    values: list[Any] = []
    stream, budget = file.stream(), TextBudget(file.name)
    while offset < file.size:
        name = str(len(values))
        check_limit(len(values) + 1, MAX_TENSORS, "tensors", file.name)
        header, description = read_header(partial(_peek, stream, offset), file.name, name)
        if description.type is None and not description.is_text:
            raise FormatError(
                f"{file.name}: array {name} holds objects, dates or structures, which are no tensors. "
                "Save plain arrays with np.savez."
            )
        offset += len(header)
        file.require(offset, description.nbytes, f"array {name}")
        if description.type is None:
            budget.spend(description)
            values.append(description.text(file.read(offset, description.nbytes), file.name, name))
        else:
            values.append(description.tensor(file, offset))
        offset += description.nbytes
    return values


def _peek(stream: BinaryIO, offset: int, count: int) -> bytes:
    stream.seek(offset)
    return stream.read(count)
