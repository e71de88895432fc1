"""The keys of a recipe and their types. Validation and the JSON Schema both come from these definitions."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType, field

VERSION = 1

Scalar = bool | int | float | str | None
Value = Scalar | list[Scalar]
Names = str | Annotated[list[str], Meta(min_length=1)]
Conditions = str | list[str] | dict[str, Value]
Ops = str | dict[str, Any] | Annotated[list[Any], Meta(max_length=32)]


def listed(value: Any) -> list[Any]:
    """Where a recipe takes a list, one item may stand alone."""
    return list(value) if isinstance(value, list | tuple) else [value]


class ParamSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """A value that the recipe needs. It comes from the caller, a config, a formula or a default, in that order."""

    config: Names = []
    formula: str | None = None
    default: Value | UnsetType = UNSET
    type: Literal["int", "float", "bool", "str", "list"] | None = None
    choices: list[Scalar] = []
    must_agree: bool = False
    help: str = ""


class RuleSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """What becomes of the tensors whose names match a pattern."""

    source: Names | UnsetType = field(default=UNSET, name="from")
    read: Names | UnsetType = UNSET
    drop: Names | UnsetType = UNSET
    leave: Names | UnsetType = UNSET
    to: Names | UnsetType = UNSET
    ops: Ops = []
    inverse: Ops | None = None
    when: Conditions = []
    expect: Conditions = []
    same_as: str | None = None
    optional: bool = False
    guessed: bool | str = False
    comment: str = ""


class RecipeSpec(Struct, frozen=True, forbid_unknown_fields=True):
    """How one set of tensor names and layouts becomes another."""

    version: int = VERSION
    description: str = ""
    comment: str = ""
    formerly: str | list[str] = []
    inverse: bool = False
    params: dict[str, ParamSpec | Value] = {}
    strip: str | Annotated[list[str], Meta(max_length=100)] = []
    replace: dict[str, str | None] = {}
    rules: list[RuleSpec] = []
    uniform: str | list[str] = []
    otherwise: Literal["error", "keep", "drop"] = "error"
    convention: str | None = None
    lists: bool = False
    metadata: dict[str, str] = {}
