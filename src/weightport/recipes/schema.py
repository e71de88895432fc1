"""The JSON Schema of recipe files, for editors."""

from typing import Any

import msgspec

from weightport.recipes.ops import LONE, OPS, SYNONYMS
from weightport.recipes.spec import RecipeSpec


def recipe_schema() -> dict[str, Any]:
    (root, *_), definitions = msgspec.json.schema_components([RecipeSpec, *OPS.values()])
    arguments = {name: definitions.pop(kind.__name__) for name, kind in OPS.items()}
    bare = [name for name in OPS if not arguments[name].get("required")]
    forms = {name: {"anyOf": _forms(name, arguments[name])} for name in OPS}
    one_key = {"type": "object", "properties": forms, "additionalProperties": False, "maxProperties": 1}
    definitions["Op"] = {"anyOf": [{"enum": bare}, one_key]}
    op = {"$ref": "#/$defs/Op"}
    for key in ("ops", "inverse"):
        definitions["RuleSpec"]["properties"][key] = {"anyOf": [op, {"type": "array", "items": op}]}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": definitions}


def _forms(name: str, arguments: dict[str, Any]) -> list[dict[str, Any]]:
    """What may follow an op's name: a lone argument, or a mapping of them."""
    own = arguments["properties"]
    lone = [*own][:1] + [key for (op, _), key in LONE.items() if op == name]
    synonyms = {synonym: own[key] for key in own for synonym in SYNONYMS.get(key, ())}
    mapping = arguments | {
        "properties": synonyms | own | {"only": msgspec.json.schema(int | list[int])},
        "required": [key for key in arguments.get("required", ()) if key not in SYNONYMS],
        "additionalProperties": False,
    }
    return [*(own[key] for key in lone), mapping]
