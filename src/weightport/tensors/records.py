"""Metadata that speaks of tensors by name, and must be kept true when the names change.

The layers above write and check these records. One that is malformed is passed on as it is, for them to refuse.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

LAYERS_KEY = "weightport.convention.layers"
"""Pairs of a kind of layer and the names of the weights in such layers."""
RECIPE_KEY = "weightport.recipe"
"""The recipes that made the checkpoint. Each step's `undo` says how each name came about."""


def with_layers_renamed(metadata: Mapping[str, str], new_names: Callable[[str], Iterable[str]]) -> Mapping[str, str]:
    """`new_names` gives the names, if any, that now stand for the weight of an old name."""

    def rename(groups: Any) -> Any:
        renamed = [[layer, [new for old in names for new in new_names(old)]] for layer, names in groups]
        return [[layer, names] for layer, names in renamed if names]

    return _edited(metadata, LAYERS_KEY, rename)


def without_undo_notes(metadata: Mapping[str, str]) -> Mapping[str, str]:
    """An inverse then goes by the recipe alone, and says what it has to assume."""

    def forget(record: Any) -> Any:
        for step in record["steps"]:
            step.pop("undo", None)
        return record

    return _edited(metadata, RECIPE_KEY, forget)


def _edited(metadata: Mapping[str, str], key: str, edit: Callable[[Any], Any]) -> Mapping[str, str]:
    if key not in metadata:
        return metadata
    try:
        record = edit(json.loads(metadata[key]))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        return metadata
    return {**metadata, key: json.dumps(record, separators=(",", ":"))}
