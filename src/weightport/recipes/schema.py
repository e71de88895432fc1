"""The JSON Schema of recipe files, for editors."""

from dataclasses import MISSING, fields
from typing import Any

import msgspec

from weightport.recipes.ops import OPS
from weightport.recipes.spec import RecipeSpec


def recipe_schema() -> dict[str, Any]:
    (root, *_), definitions = msgspec.json.schema_components([RecipeSpec, *OPS.values()])
    bare, forms = [], {}
    for name, kind in OPS.items():
        arguments = definitions.pop(kind.__name__)
        first = next(iter(arguments["properties"].values()), {"type": "null"})
        arguments["properties"]["only"] = msgspec.json.schema(int | list[int])
        forms[name] = {"anyOf": [first, {**arguments, "additionalProperties": False}]}
        if all(one.default is not MISSING for one in fields(kind)):  # type: ignore[arg-type]
            bare.append(name)
    one_key = {"type": "object", "properties": forms, "additionalProperties": False, "maxProperties": 1}
    definitions["Op"] = {"anyOf": [{"enum": bare}, one_key]}
    for key in ("ops", "inverse"):
        definitions["RuleSpec"]["properties"][key] = {"type": "array", "items": {"$ref": "#/$defs/Op"}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **root, "$defs": definitions}
