"""The ops, and how a recipe names them. A new op is one registered class in one of these modules."""

from dataclasses import fields
from typing import Any

import msgspec

from weightport.core.errors import RecipeError
from weightport.recipes.messages import choices
from weightport.recipes.ops import axes, fresh, groups, layout, values  # noqa: F401  (They register their ops.)
from weightport.recipes.ops.base import OPS, Op

__all__ = ["OPS", "Op", "parse_op"]


def parse_op(written: Any) -> Op:
    """An op from its name, from `{name: first argument}` or from `{name: {argument: value}}`."""
    if isinstance(written, Op):
        return written
    if isinstance(written, str):
        written = {written: None}
    if not isinstance(written, dict) or len(written) != 1:
        raise RecipeError(f"{written!r} is not an op. Write each as its own list item: `- transpose`, `- concat: 0`.")
    ((name, arguments),) = written.items()
    if name not in OPS:
        raise RecipeError(f"there is no op {name!r}. {choices(name, OPS)}")
    known = [field.name for field in fields(OPS[name])]  # type: ignore[arg-type]
    if not isinstance(arguments, dict):
        arguments = {} if arguments is None else {known[0] if known else repr(arguments): arguments}
    for argument in arguments:
        if argument not in (*known, "only"):
            raise RecipeError(f"`{name}` has no argument {argument!r}. {choices(argument, known)}")
    try:
        op = msgspec.convert(arguments, OPS[name])
        only = msgspec.convert(arguments.get("only"), int | list[int] | None)
    except msgspec.ValidationError as error:
        raise RecipeError(f"in `{name}`: {str(error).replace('$.', '').rstrip('.')}.") from error
    return op if only is None else groups.Only(op, [only] if isinstance(only, int) else only)
