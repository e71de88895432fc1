"""`weightport diff`."""

from typing import Any

import click

from weightport.cli.options import recipe_options, source_options
from weightport.transfer.diff import diff


@click.command()
@click.argument("a")
@click.argument("b")
@recipe_options
@click.option("--atol", type=float, help="The absolute error to allow; dtypes may then differ.")
@click.option("--rtol", type=float, help="The relative error to allow; dtypes may then differ.")
@source_options
def command(a: str, b: str, **options: Any) -> None:
    """Compare A, after the recipe if one is given, with B. Exit status 1 if they differ."""
    result = diff(a, b, **options)
    click.echo(str(result))
    click.get_current_context().exit(0 if result.ok else 1)
