"""Checks the options of `load` before anything is opened."""

from collections.abc import Iterable, Mapping
from typing import Any

from weightport.core.errors import LoadError
from weightport.frameworks.conventions import CONVENTIONS

Texts = str | Iterable[str]

_LAYER_TYPES = sorted({form.name for convention in CONVENTIONS.values() for form in convention.forms})


def text_list(value: Any, option: str) -> list[str]:
    """An option that takes one string or several."""
    texts = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(text, str) for text in texts):
        raise LoadError(f"`{option}` takes a string or a list of strings, not {value!r}.")
    return texts


def check_layout_options(convention: Any, layers: Any) -> None:
    if convention is not None and convention not in list(CONVENTIONS):
        raise LoadError(f"There is no convention {convention!r}. Choose from: {', '.join(CONVENTIONS)}.")
    if not (isinstance(layers, Mapping) and all(isinstance(pattern, str) for pattern in layers)):
        raise LoadError(f"`layers` maps path patterns to layer types, as in {{'up*': 'conv'}}, and is not {layers!r}.")
    if unknown := [form for form in layers.values() if form not in _LAYER_TYPES]:
        choices = ", ".join(_LAYER_TYPES)
        raise LoadError(f"`layers` names {unknown[0]!r}, which is no layer type. Choose from: {choices}.")
