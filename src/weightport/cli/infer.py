"""`weightport infer`."""

from typing import Any

import click

from weightport.cli.options import ADDRESS, source_options
from weightport.cli.printing import counted
from weightport.core.errors import StorageError
from weightport.core.names import printable
from weightport.inference.infer import infer
from weightport.storage.locations import local_path


@click.command()
@click.argument("source", type=ADDRESS)
@click.argument("target", type=ADDRESS)
@click.option("-o", "--output", type=click.Path(dir_okay=False), help="Write the recipe to this file, not the screen.")
@click.option(
    "--hints",
    metavar="RECIPE",
    type=ADDRESS,
    help="Take its rules as given, except the guessed ones.",
)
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
    summary = f"{counted(len(recipe.rules), 'rule')}, {len(recipe.guessed)} of them guessed."
    if recipe.guessed:
        summary += " Check those, then edit them or convert with --accept-guesses."
    click.echo(printable(f"{output}: {summary}" if output else summary), err=True)
