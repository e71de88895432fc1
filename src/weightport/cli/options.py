"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

Decorator = Callable[[Any], Any]

ADDRESS = click.Path(readable=False)  # Checks nothing, since it may be a URL, but has the shell complete file names.


def _together(*decorators: Decorator) -> Decorator:
    def apply(function: Any) -> Any:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _parse_params(ctx: click.Context, option: click.Parameter, settings: tuple[str, ...]) -> dict[str, str]:
    if bad := [setting for setting in settings if "=" not in setting]:
        raise click.BadParameter(f"{bad[0]!r} is not KEY=VALUE.")
    return {key.strip(): value for key, _, value in (setting.partition("=") for setting in settings)}


def complete_recipe(ctx: click.Context, parameter: click.Parameter, typed: str) -> list[Any]:
    """The built-in recipes that start so, or else files."""
    from weightport.recipes.recipe import builtin_recipes

    names = [name for name in builtin_recipes() if name.startswith(typed)]
    return names or ADDRESS.shell_complete(ctx, parameter, typed)


source_options = _together(
    click.option("--revision", metavar="REV", help="The branch, tag or commit of an hf:// source."),
    click.option("--cache-dir", type=ADDRESS, metavar="FOLDER", help="Where hub files are kept."),
    click.option("--offline", is_flag=True, help="Use only hub files that are cached."),
    click.option("--force-download", is_flag=True, help="Fetch hub files even if they are cached."),
    click.option("--dequantize", is_flag=True, help="Read quantized tensors as float32."),
    click.option("--from-nodes", is_flag=True, help="Read the weights in ONNX subgraphs and constants too."),
    click.option("--no-verify", "verify", is_flag=True, flag_value=False, default=True, help="Skip checksums."),
)

recipe_options = _together(
    click.option(
        "--recipe",
        multiple=True,
        callback=lambda ctx, option, names: list(names) or None,
        metavar="RECIPE",
        shell_complete=complete_recipe,
        help="A built-in recipe or a YAML file. Repeat it to chain several.",
    ),
    click.option(
        "--set",
        "params",
        multiple=True,
        callback=_parse_params,
        metavar="KEY=VALUE",
        help="Set a param of the recipe. Repeat it for several.",
    ),
    click.option("--config", type=ADDRESS, metavar="FILE", help="Read params from this file, not the source's config."),
    click.option("--inverse", is_flag=True, help="Run the recipe backwards."),
)

json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
