"""`weightport inspect`."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import click

from weightport.cli.options import ADDRESS, json_option, source_options
from weightport.cli.printing import counted, json_safe, names_by_kind, print_json, tensor_table
from weightport.core.names import printable
from weightport.core.sizes import format_size
from weightport.sources.open import open
from weightport.tensors.checkpoint import Checkpoint

_VALUE_WIDTH = 80
_VALUES_SHOWN = 30


@click.command()
@click.argument("source", type=ADDRESS)
@click.option("--all", "unfolded", is_flag=True, help="One line a tensor, with repeated layers not folded.")
@json_option
@source_options
def command(source: str, unfolded: bool, as_json: bool, **options: Any) -> None:
    """List the tensors of SOURCE, reading only its header."""
    with open(source, stream=not options["force_download"], **options) as checkpoint:
        if as_json:
            print_json(_as_data(checkpoint))
        else:
            click.echo("\n".join(_as_text(checkpoint, unfolded)))


def _totals(checkpoint: Checkpoint) -> dict[str, Counter[str]]:
    totals: dict[str, Counter[str]] = {}
    for (_, type), names in names_by_kind(checkpoint).items():
        tensor, count = checkpoint[names[0]], len(names)
        total = totals.setdefault(type, Counter())
        total.update(tensors=count, values=count * tensor.size, bytes=count * tensor.nbytes)
    return totals


def _as_data(checkpoint: Checkpoint) -> dict[str, Any]:
    return {
        "source": checkpoint.origin,
        "format": checkpoint.format,
        "tensors": [{"name": name, "shape": t.shape, "dtype": t.type.name} for name, t in checkpoint.items()],
        "totals": _totals(checkpoint),
        "metadata": dict(checkpoint.metadata),
        "extras": json_safe(checkpoint.extras),
    }


def _as_text(checkpoint: Checkpoint, unfolded: bool) -> Iterator[str]:
    totals = _totals(checkpoint)
    size = format_size(sum(total["bytes"] for total in totals.values()))
    yield f"{printable(checkpoint.origin)}: {checkpoint.format}, {counted(len(checkpoint), 'tensor')}, {size}"
    yield from ("", *tensor_table(checkpoint, unfolded), "")
    for type, total in totals.items():
        counts = f"{counted(total['tensors'], 'tensor')}, {counted(total['values'], 'value')}"
        yield f"{type}: {counts}, {format_size(total['bytes'])}"
    for title, values in (("metadata", checkpoint.metadata), ("extra", checkpoint.extras)):
        for name, value in list(values.items())[:_VALUES_SHOWN]:
            text = repr(value)
            yield printable(f"{title} {name}: {text[:_VALUE_WIDTH]}") + "..." * (len(text) > _VALUE_WIDTH)
        if len(values) > _VALUES_SHOWN:
            yield f"and {len(values) - _VALUES_SHOWN:,} more; --json prints all"
