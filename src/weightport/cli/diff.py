"""`weightport diff`."""

from typing import Any

import click

from weightport.cli.options import ADDRESS, json_option, recipe_options, source_options
from weightport.cli.printing import json_safe, print_json
from weightport.transfer.diff import Difference, diff


@click.command()
@click.argument("a", type=ADDRESS)
@click.argument("b", type=ADDRESS)
@recipe_options
@click.option("--atol", type=float, help="The absolute error to allow; dtypes may then differ.")
@click.option("--rtol", type=float, help="The relative error to allow; dtypes may then differ.")
@json_option
@source_options
def command(a: str, b: str, recipe: Any, inverse: bool, as_json: bool, **options: Any) -> None:
    """Compare A, after the recipe if one is given, with B. Exit status 1 if they differ."""
    if inverse:
        from weightport.recipes import as_recipe

        if recipe is None:
            raise click.UsageError("--inverse needs a --recipe.")
        recipe = as_recipe(recipe).inverse()
    result = diff(a, b, recipe, **options)
    if as_json:
        differences = list(map(_as_data, result.differences.values()))
        print_json({"ok": result.ok, "compared": result.compared, "differences": differences})
    else:
        click.echo(str(result))
    click.get_current_context().exit(0 if result.ok else 1)


def _as_data(difference: Difference) -> dict[str, Any]:
    a, b = (side and {"shape": side.shape, "dtype": side.type.name} for side in (difference.a, difference.b))
    errors = {"count": difference.count, "max_error": json_safe(difference.max_error)}
    return {"name": difference.name, "kind": difference.kind, "a": a, "b": b, **errors}
