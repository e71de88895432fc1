"""A call's plain settings, under the framework's own names and under names common to all frameworks."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from weightport.tracing.traces import Attribute

_LONGEST_TEXT = 200
_LONGEST_SEQUENCE = 16
_DEEPEST_SEQUENCE = 2

_SPELLINGS = {
    "eps": ("epsilon", "variance_epsilon"),
    "stride": ("strides",),
    "dilation": ("kernel_dilation", "dilation_rate"),
    "groups": ("feature_group_count", "num_groups"),
    "heads": ("num_heads", "n_heads", "n_head", "nhead", "num_attention_heads"),
}
# What each switch says about training when it is on.
_MODE_SWITCHES = {
    "training": True,
    "is_training": True,
    "train": True,
    "deterministic": False,
    "inference": False,
    "use_running_average": False,
}


def attributes(settings: Mapping[str, Any], arguments: Mapping[str, Any], kind: str | None) -> dict[str, Attribute]:
    """Merge a module's settings with the arguments of a call, which take precedence."""
    found = _with_common_names(plain_items(settings)) | _with_common_names(plain_items(arguments))
    if kind == "dropout" and "p" in found:
        found["rate"] = found["p"]
    return found


def _with_common_names(found: dict[str, Attribute]) -> dict[str, Attribute]:
    common: dict[str, Attribute] = {}
    for name, spellings in _SPELLINGS.items():
        common.update((name, found[spelling]) for spelling in spellings if spelling in found)
    for switch, meaning in _MODE_SWITCHES.items():
        if isinstance(found.get(switch), bool):
            common["training"] = found[switch] == meaning
    return common | found


def plain_items(values: Mapping[str, Any]) -> dict[str, Attribute]:
    plain = {name: _plain(value) for name, value in values.items() if not name.startswith("_")}
    return {name: value for name, value in plain.items() if value is not None}


def _plain(value: Any, depth: int = 0) -> Attribute:
    """The value in a form that JSON can hold, or None if it has none."""
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    if isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if value.bit_length() < 64 else None
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, str):
        return str(value) if len(value) <= _LONGEST_TEXT else None
    if isinstance(value, tuple | list) and 0 < len(value) <= _LONGEST_SEQUENCE and depth < _DEEPEST_SEQUENCE:
        items = tuple(_plain(item, depth + 1) for item in value)
        return None if None in items else items
    return None
