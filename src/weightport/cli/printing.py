"""What the commands' output has in common."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import click

from weightport.core.names import fold, natural_key, printable

if TYPE_CHECKING:
    from weightport.tensors.checkpoint import Checkpoint

_NAME_WIDTH = 90


def printable_lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def names_by_kind(checkpoint: "Checkpoint") -> dict[tuple[tuple[int, ...], str], list[str]]:
    """The names of the tensors of each shape and dtype."""
    kinds: dict[tuple[tuple[int, ...], str], list[str]] = {}
    for name, tensor in checkpoint.items():
        kinds.setdefault((tensor.shape, tensor.type.name), []).append(name)
    return kinds


def tensor_table(checkpoint: "Checkpoint", unfolded: bool = False) -> list[str]:
    """A line for each tensor, or for each set of tensors that differ only in the numbers in their names."""
    rows = [
        (natural_key(members[0]), printable(label) or '""', type, str(list(shape)), len(members))
        for (shape, type), names in names_by_kind(checkpoint).items()
        for label, members in ({name: [name] for name in names} if unfolded else fold(names)).items()
    ]
    width = min(max((len(row[1]) for row in rows), default=0), _NAME_WIDTH)
    return [
        f"{label:{width}}  {type:9} {shape}" + (f" x{count:,}" if count > 1 else "")
        for _, label, type, shape, count in sorted(rows)
    ]


def print_json(value: Any) -> None:
    import json

    click.echo(json.dumps(value, allow_nan=False))


def json_safe(value: Any) -> Any:
    """What JSON has no form for becomes text."""
    if isinstance(value, Mapping):
        return {str(key): json_safe(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return list(map(json_safe, value))
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number or value is None else str(value)
