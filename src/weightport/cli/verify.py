"""`weightport verify`."""

from typing import Any

import click

from weightport.cli.options import source_options
from weightport.transfer.verify import verify


@click.command()
@click.argument("source")
@source_options
def command(source: str, **options: Any) -> None:
    """Read all of SOURCE. Exit status 1 if it holds NaN or infinity, 2 if it is damaged."""
    result = verify(source, **options)
    click.echo(str(result))
    click.get_current_context().exit(0 if result.ok else 1)
