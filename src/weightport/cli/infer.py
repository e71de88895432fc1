"""`weightport infer`."""

from typing import Any

import click

from weightport.cli.options import source_options
from weightport.core.errors import StorageError
from weightport.core.names import printable
from weightport.inference.infer import infer
from weightport.storage.locations import local_path


@click.command()
@click.argument("source")
@click.argument("target")
@click.option("-o", "--output", type=click.Path(), help="Write the recipe to this file, not to standard output.")
@click.option("--hints", metavar="R", help="A recipe whose rules are taken as given, except those marked as guessed.")
@click.option("--force", is_flag=True, help="Replace an existing output.")
@source_options
def command(source: str, target: str, output: str | None, force: bool, **options: Any) -> None:
    """Work out the recipe that turns SOURCE into TARGET, a checkpoint of the freshly initialized port.

    Nothing is run. Rules that names and shapes cannot settle are marked as guessed.
    """
    if output is not None and local_path(output).exists() and not force:
        raise StorageError(f"{output} exists. Replace it with --force.")
    recipe = infer(source, target, **options)
    if output is None:
        click.echo(recipe.text, nl=False)
    else:
        recipe.save(output)
    summary = f"{len(recipe.rules)} rules, {len(recipe.guessed)} of them guessed."
    if recipe.guessed:
        summary += " Check those, then edit them or convert with --accept-guesses."
    click.echo(printable(f"{output}: {summary}" if output else summary), err=True)
