"""`weightport convert`."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import click
from msgspec.structs import replace

from weightport.cli.options import ADDRESS, recipe_options, source_options
from weightport.cli.printing import counted, tensor_table
from weightport.core.names import printable
from weightport.core.sizes import format_size
from weightport.formats import WRITTEN_FORMATS
from weightport.sources.open import OpenOptions, open
from weightport.tensors.report import Report
from weightport.transfer import destinations
from weightport.transfer.convert import convert
from weightport.transfer.preparing import prepare

_PLANNING = ("recipe", "params", "config", "subtree", "inverse", "dtype", "overflow")
_NOTEWORTHY = ("initialized", "cast", "dropped")
_EXAMPLES = """\b
Examples:
  weightport convert model.pth model.safetensors --dtype bfloat16
  weightport convert hf://openai/whisper-tiny weights.npz --recipe whisper-mlx
  weightport convert model.safetensors out.npz --recipe mine.yaml --set heads=12 --dry-run
"""


@click.command(epilog=_EXAMPLES)
@click.argument("source", type=ADDRESS)
@click.argument("destination", type=ADDRESS)
@recipe_options
@click.option("--accept-guesses", is_flag=True, help="Run rules that `infer` marked as guessed.")
@click.option("--subtree", default="", metavar="PREFIX", help="Take only the tensors under this prefix.")
@click.option("--dtype", metavar="DTYPE", help="Cast floats to this type, such as bfloat16.")
@click.option(
    "--overflow",
    type=click.Choice(["error", "saturate"], case_sensitive=False),
    default="error",
    help="Whether a value that a cast cannot hold is an error (the default) or is clamped.",
)
@click.option("--format", metavar="FORMAT", help=f"In place of the suffix: {', '.join(WRITTEN_FORMATS)}.")
@click.option("--max-shard-size", metavar="SIZE", help="Split safetensors into shards, such as 5GB.")
@click.option("--scheduler", metavar="ADDRESS", help="Have the workers of this dask scheduler write the shards.")
@click.option("--dry-run", is_flag=True, help="Print the plan and write nothing.")
@click.option("--force", "overwrite", is_flag=True, help="Replace an existing output.")
@source_options
def command(source: str, destination: str, dry_run: bool, **options: Any) -> None:
    """Write SOURCE to DESTINATION, whose suffix chooses the format (none: a folder of safetensors)."""
    if destination == "-":
        raise click.UsageError("A checkpoint cannot be written to standard output. Name a file or a folder.")
    target = destinations.resolve(destination, options["format"], options["max_shard_size"])
    report = _print_plan(source, options) if dry_run else _convert(source, destination, options)
    tensors = counted(len(report.loaded) + len(report.initialized), "tensor")
    summary = f"{'Would write' if dry_run else 'Wrote'} {tensors}, {format_size(report.nbytes)}, to {target.file}"
    notes = [f"{len(getattr(report, kind)):,} {kind}" for kind in _NOTEWORTHY if getattr(report, kind)]
    click.echo(printable(f"{summary} ({', '.join(notes)})." if notes else f"{summary}."))


def _print_plan(source: str, options: dict[str, Any]) -> Report:
    opening = {key: options[key] for key in OpenOptions.__annotations__ if key in options}
    with open(source, stream=not options["force_download"], **opening) as opened:
        conversion = prepare(opened, **{key: options[key] for key in _PLANNING})
    if conversion.plan is None:
        click.echo("\n".join(tensor_table(conversion.checkpoint)))
    else:
        click.echo(replace(conversion.plan, checkpoint=conversion.checkpoint, report=conversion.report))
    return conversion.report


def _convert(source: str, destination: str, options: dict[str, Any]) -> Report:
    with ExitStack() as stack:
        progress = partial(_progress_bar, stack) if sys.stderr.isatty() else None
        report = convert(source, destination, progress=progress, **options)
    for sentence in report.lossy:
        click.echo(f"Note: {printable(sentence)}", err=True)
    return report


def _progress_bar(stack: ExitStack, total: int) -> Callable[[int], None]:
    from rich import console, progress

    columns = (
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
    )
    bar = stack.enter_context(progress.Progress(*columns, console=console.Console(stderr=True), transient=True))
    return partial(bar.advance, bar.add_task("", total=total))
