"""`weightport convert`."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import click

from weightport.cli.options import recipe_options, source_options
from weightport.core.names import listing, printable
from weightport.core.sizes import format_size
from weightport.sources.open import OpenOptions, open
from weightport.transfer import destinations
from weightport.transfer.convert import convert
from weightport.transfer.preparing import prepare

_PLANNING = ("recipe", "params", "config", "subtree", "inverse", "dtype", "overflow")


@click.command()
@click.argument("source")
@click.argument("destination")
@recipe_options
@click.option("--inverse", is_flag=True, help="Run the recipe backwards.")
@click.option("--accept-guesses", is_flag=True, help="Run rules that inference marked as guessed.")
@click.option("--subtree", default="", metavar="PREFIX", help="Take only the tensors under this prefix.")
@click.option("--dtype", help="Cast floats to this type, such as bfloat16.")
@click.option("--overflow", type=click.Choice(["error", "saturate"]), default="error", help="If a cast overflows.")
@click.option("--format", help="The output format, where the suffix does not say it.")
@click.option("--max-shard-size", metavar="SIZE", help="Split safetensors into shards, such as 5GB.")
@click.option("--scheduler", metavar="ADDRESS", help="Have the workers of this dask scheduler write the shards.")
@click.option("--dry-run", is_flag=True, help="Print the plan and write nothing.")
@click.option("--force", "overwrite", is_flag=True, help="Replace an existing output.")
@source_options
def command(source: str, destination: str, dry_run: bool, **options: Any) -> None:
    """Write SOURCE to DESTINATION, whose suffix chooses the format (none: a folder of safetensors)."""
    target = destinations.resolve(destination, options["format"], options["max_shard_size"])
    if dry_run:
        with open(source, **{key: options[key] for key in OpenOptions.__annotations__ if key in options}) as opened:
            conversion = prepare(opened, **{key: options[key] for key in _PLANNING})
        report = conversion.report
        click.echo(conversion.plan or listing(report.loaded, limit=len(report.loaded)))
    else:
        with ExitStack() as stack:
            progress = partial(_progress_bar, stack) if sys.stderr.isatty() else None
            report = convert(source, destination, progress=progress, **options)
        for sentence in report.lossy:
            click.echo(f"Note: {printable(sentence)}", err=True)
    count = len(report.loaded) + len(report.initialized)
    notes = [
        f"{len(names):,} {kind}" for kind in ("initialized", "cast", "dropped") if (names := getattr(report, kind))
    ]
    click.echo(
        f"{'Would write' if dry_run else 'Wrote'} {count:,} tensors, {format_size(report.nbytes)}, "
        f"to {printable(str(target.file))}" + (f" ({', '.join(notes)})." if notes else ".")
    )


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
