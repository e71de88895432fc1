"""The ops, and how a recipe names them. A new op is one registered class in one of these modules."""

from typing import Any

import msgspec

from weightport.core.errors import RecipeError
from weightport.recipes.messages import choices
from weightport.recipes.ops import axes, fresh, groups, layout, norms, values  # noqa: F401  (They register their ops.)
from weightport.recipes.ops.base import OPS, Op, defaults_of
from weightport.recipes.spec import listed

__all__ = ["LONE", "OPS", "SYNONYMS", "Op", "parse_op"]

# What NumPy, torch and JAX call the same arguments.
SYNONYMS = {
    "axis": ("dim",),
    "axes": ("axis", "dim", "dims", "perm"),
    "stop": ("end",),
    "by": ("factor", "value"),
    "dtype": ("to",),
    "size": ("to",),
    "epsilon": ("eps",),
}
# What to write for other libraries' functions.
_INSTEAD = {
    "t permute swapaxes moveaxis": "transpose",
    "squeeze": "rearrange: 1 ... -> ...",
    "unsqueeze expand_dims": "rearrange: ... -> 1 ...",
    "view flatten": "reshape",
    "cat concatenate": "concat",
    "chunk": "split",
    "unbind": "unstack",
    "astype to": "cast",
    "mul multiply div divide": "scale",
    "add sub subtract": "shift",
    "tile expand repeat_interleave": "repeat",
    "narrow select": "slice",
}
# A lone value is the first argument, unless its type shows that another is meant.
LONE: dict[tuple[str, type], str] = {("split", list): "sizes", ("stack", str): "over", ("unstack", str): "over"}


def parse_op(written: Any) -> Op:
    """An op from its name, from `{name: first argument}` or from `{name: {argument: value}}`."""
    if isinstance(written, Op):
        return written
    if isinstance(written, str):
        written = {written: None}
    if not isinstance(written, dict) or len(written) != 1:
        raise RecipeError(
            f"{written!r} is not an op. Write each as its own list item, with its arguments indented or in braces: "
            "`- transpose`, `- slice: {axis: 1, start: 2}`."
        )
    ((name, arguments),) = written.items()
    if name not in OPS:
        instead = next((f"Write `{op}`." for names, op in _INSTEAD.items() if str(name).lower() in names.split()), None)
        raise RecipeError(f"there is no op {name!r}. {instead or choices(name, OPS)}")
    arguments = _arguments(name, arguments)
    try:
        op = msgspec.convert(arguments, OPS[name])
    except msgspec.ValidationError as error:
        problem = str(error).replace("$.", "").rstrip(".")
        if not isinstance(error.__cause__, ValueError):
            problem += f". Its arguments are {', '.join(defaults_of(OPS[name]))}"
        raise RecipeError(f"in `{name}`: {problem}.") from error
    if arguments.get("only") is None:
        return op
    if not all(type(member) is int for member in listed(arguments["only"])):
        raise RecipeError(f"in `{name}`: `only` lists positions in the group, such as [0, 2].")
    return groups.Only(op, listed(arguments["only"]))


def _arguments(name: str, written: Any) -> dict[str, Any]:
    """An op's arguments under the names of its fields."""
    known = list(defaults_of(OPS[name]))
    if written is None:
        return {}
    if not isinstance(written, dict):
        if not known:
            raise RecipeError(f"`{name}` takes no argument.")
        return {LONE.get((name, type(written)), known[0]): written}
    meant = {synonym: field for field in known if field not in written for synonym in SYNONYMS.get(field, ())}
    arguments: dict[str, Any] = {}
    for key, value in written.items():
        if (field := key if key in (*known, "only") else meant.get(key)) is None or field in arguments:
            raise RecipeError(f"`{name}` has no argument {key!r}. {choices(key, known)}")
        arguments[field] = value
    return arguments
