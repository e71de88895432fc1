"""`weightport inspect`."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import click

from weightport.cli.options import json_option, source_options
from weightport.core.names import fold, natural_key, printable
from weightport.core.sizes import format_size
from weightport.sources.open import open
from weightport.tensors.checkpoint import Checkpoint

_VALUE_WIDTH = 80
_NAME_WIDTH = 90
_VALUES_SHOWN = 30


@click.command()
@click.argument("source")
@click.option("--all", "unfolded", is_flag=True, help="One line a tensor, with repeated layers not folded.")
@json_option
@source_options
def command(source: str, unfolded: bool, as_json: bool, **options: Any) -> None:
    """List the tensors of SOURCE, reading only its header."""
    with open(source, stream=not options["force_download"], **options) as checkpoint:
        click.echo(_as_json(checkpoint) if as_json else "\n".join(_as_text(checkpoint, unfolded)))


def _totals(checkpoint: Checkpoint) -> dict[str, Counter[str]]:
    totals: dict[str, Counter[str]] = {}
    for (_, type), names in _by_kind(checkpoint).items():
        tensor, count = checkpoint[names[0]], len(names)
        totals.setdefault(type, Counter()).update(
            tensors=count, values=count * tensor.size, bytes=count * tensor.nbytes
        )
    return totals


def _by_kind(checkpoint: Checkpoint) -> dict[tuple[tuple[int, ...], str], list[str]]:
    kinds: dict[tuple[tuple[int, ...], str], list[str]] = {}
    for name, tensor in checkpoint.items():
        kinds.setdefault((tensor.shape, tensor.type.name), []).append(name)
    return kinds


def _as_json(checkpoint: Checkpoint) -> str:
    return json.dumps(
        {
            "source": checkpoint.origin,
            "format": checkpoint.format,
            "tensors": [{"name": name, "shape": t.shape, "dtype": t.type.name} for name, t in checkpoint.items()],
            "totals": _totals(checkpoint),
            "metadata": dict(checkpoint.metadata),
            "extras": _plain(checkpoint.extras),
        }
    )


def _plain(value: Any) -> Any:
    """What JSON has no form for becomes text."""
    if isinstance(value, Mapping):
        return {str(key): _plain(child) for key, child in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    return value if is_number or value is None else str(value)


def _as_text(checkpoint: Checkpoint, unfolded: bool) -> Iterator[str]:
    size = format_size(checkpoint.nbytes)
    yield f"{printable(checkpoint.origin)}: {checkpoint.format}, {len(checkpoint):,} tensors, {size}"
    rows = [
        (natural_key(members[0]), printable(label) or '""', type, str(list(shape)), len(members))
        for (shape, type), names in _by_kind(checkpoint).items()
        for label, members in ({name: [name] for name in names} if unfolded else fold(names)).items()
    ]
    width = min(max((len(row[1]) for row in rows), default=0), _NAME_WIDTH)
    yield ""
    for _, label, type, shape, count in sorted(rows):
        yield f"{label:{width}}  {type:9} {shape}" + (f" x{count:,}" if count > 1 else "")
    yield ""
    for type, total in _totals(checkpoint).items():
        yield f"{type}: {total['tensors']:,} tensors, {total['values']:,} values, {format_size(total['bytes'])}"
    for title, values in (("metadata", checkpoint.metadata), ("extra", checkpoint.extras)):
        for name, value in list(values.items())[:_VALUES_SHOWN]:
            text = repr(value)
            yield printable(f"{title} {name}: {text[:_VALUE_WIDTH]}") + "..." * (len(text) > _VALUE_WIDTH)
        if len(values) > _VALUES_SHOWN:
            yield f"and {len(values) - _VALUES_SHOWN:,} more; --json prints all"
