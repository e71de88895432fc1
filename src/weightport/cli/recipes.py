"""`weightport recipes`."""

import json

import click

from weightport.cli.options import complete_recipe
from weightport.cli.printing import printable_lines
from weightport.recipes import Recipe
from weightport.recipes.recipe import builtin_recipes
from weightport.recipes.schema import recipe_schema


@click.command()
@click.argument("name", required=False, shell_complete=complete_recipe)
@click.option("--schema", is_flag=True, help="Print the JSON Schema of recipe files.")
def command(name: str | None, schema: bool) -> None:
    """List the built-in recipes, or check and print NAME, which may also be a file."""
    if schema:
        click.echo(json.dumps(recipe_schema(), indent=2))
    elif name is not None:
        click.echo(printable_lines(Recipe.open(name).text.expandtabs()), nl=False)
    else:
        names = builtin_recipes()
        for builtin in names:
            click.echo(f"{builtin:{max(map(len, names))}}  {Recipe.open(builtin).description}")
