"""Checks the options of `load` before anything is opened."""

from collections.abc import Iterable, Mapping
from typing import Any

from weightport.core.arguments import as_patterns, require_type
from weightport.core.errors import LoadError
from weightport.frameworks.conventions import CONVENTIONS

_LAYER_TYPES = sorted({form.name for convention in CONVENTIONS.values() for form in convention.forms})


def as_segments(strip: Any) -> list[str]:
    segments = list(strip) if isinstance(strip, Iterable) and not isinstance(strip, str) else [strip]
    for segment in segments:
        require_type(segment, str, "strip", 'a segment such as "module", or a list of them', LoadError)
    return segments


def check_layout_options(convention: Any, layers: Any) -> None:
    if convention is not None and convention not in list(CONVENTIONS):
        raise LoadError(f"There is no convention {convention!r}. Choose from: {', '.join(CONVENTIONS)}.")
    require_type(layers, Mapping, "layers", "a dict of layer types by pattern, such as {'up*': 'conv'}", LoadError)
    as_patterns(list(layers), "each key of layers", LoadError)
    if unknown := [form for form in layers.values() if form not in _LAYER_TYPES]:
        choices = ", ".join(_LAYER_TYPES)
        raise LoadError(f"`layers` names {unknown[0]!r}, which is no layer type. Choose from: {choices}.")
