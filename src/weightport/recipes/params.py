"""Finding the values of a recipe's params. Each is looked for only when a rule needs it."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import cache, cached_property
from typing import Any

import msgspec
import numpy as np

from weightport.core.configs import plain_config
from weightport.core.errors import RecipeError
from weightport.core.names import closest
from weightport.recipes.expressions import parse_expression
from weightport.recipes.messages import choices
from weightport.recipes.spec import ParamSpec, Scalar, Value, listed
from weightport.storage.configs import load_config
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.extras import lookup
from weightport.tensors.tensor import Tensor

Config = Any  # A mapping, the path of a file, a config object such as a dataclass, or None.

_TYPES: dict[str, Any] = {"int": int, "float": float, "bool": bool, "str": str, "list": list[Scalar]}
_WORDS = {"true": True, "false": False, "null": None, "none": None}


class Settings:
    """The places that a param's `config` keys are looked up in."""

    def __init__(self, source: Checkpoint, config: Config) -> None:
        self._source, self._config = source, None if config is None else _as_mapping(config)

    def find(self, keys: list[str]) -> Any:
        found = (lookup(place, key) for place in self._places() for key in keys)
        return next((value for value in found if value is not None), None) if keys else None

    def _places(self) -> Iterator[Any]:
        # What a file says of itself counts for more than a config that happens to lie beside it.
        yield from (self._config, self._source.extras, self._source.metadata)
        if self._config is None:
            yield self._beside

    def nearest(self, key: str) -> str | None:
        return closest(key, [str(name) for place in self._places() if isinstance(place, Mapping) for name in place])

    @cached_property
    def _beside(self) -> Any:
        return self._source.config()


def _as_mapping(config: Config) -> Mapping[str, Any]:
    if isinstance(config, str | os.PathLike):
        return load_config(config)
    if not isinstance(plain := config if isinstance(config, Mapping) else plain_config(config), Mapping):
        raise RecipeError(f"config must be a mapping, a config object or a file's path, not {config!r}.")
    return plain


class Params:
    """The params of one recipe for one source. `recorded` are those of the conversion that is being undone."""

    def __init__(
        self,
        specs: Mapping[str, ParamSpec],
        given: Mapping[str, Any],
        recorded: Mapping[str, Value],
        settings: Settings,
        tensors: Mapping[str, Tensor],
    ) -> None:
        self.declared, self._settings, self._tensors = specs, settings, tensors
        self._functions = {"has": cache(self._has), "shape_of": self._shape_of}
        self._finding: set[str] = set()
        self.known = {name: _checked(name, specs[name], value) for name, value in given.items() if name in specs}
        for name in self.known.keys() - recorded.keys():
            self._check_agreement(name)
        for name, value in recorded.items():
            if self.known.setdefault(name, value) != value:
                raise RecipeError(
                    f"the source was made with {name}={value}, so it cannot be undone with {name}={self.known[name]}. "
                    "Leave the param out."
                )

    def _check_agreement(self, name: str) -> None:
        spec = self.declared[name]
        found = self._settings.find(listed(spec.config)) if spec.must_agree else None
        if found is not None and (stated := _checked(name, spec, found)) != self.known[name]:
            raise RecipeError(
                f"{name}={self.known[name]} contradicts the source's config, which says {stated}, and would scramble "
                "the weights. Leave the param out, or give the right config with --config FILE (config= in Python)."
            )

    def __call__(self, name: str) -> Any:
        """What a name in an expression stands for: a param, or a function that asks about the source."""
        if name not in self.known:
            if name in self._functions:
                return self._functions[name]
            if name not in self.declared:
                raise RecipeError(f"{name!r} is neither a param nor a capture. {choices(name, self.declared)}")
            if name in self._finding:
                raise RecipeError(f"the formula of the param {name!r} depends on itself.")
            self._finding.add(name)
            try:
                self.known[name] = _checked(name, self.declared[name], self._find(name))
            finally:
                self._finding.remove(name)
        return self.known[name]

    def _has(self, pattern: str) -> bool:
        return pattern in self._tensors or any(fnmatchcase(name, pattern) for name in self._tensors)

    def _shape_of(self, name: str) -> list[int]:
        if name not in self._tensors:
            raise RecipeError(f"shape_of({name!r}): the source has no such tensor.")
        return list(self._tensors[name].shape)

    def _find(self, name: str) -> Any:
        spec = self.declared[name]
        keys = listed(spec.config)
        if (found := self._settings.find(keys)) is not None:
            return found
        if spec.formula is not None:
            return parse_expression(spec.formula)(self)
        if spec.default is not msgspec.UNSET:
            return spec.default
        meaning = f" ({spec.help.rstrip('.')})" if spec.help else ""
        other_way = f", or a config that has {keys[-1]!r} (--config FILE)" if keys else ""
        near = keys and self._settings.nearest(keys[-1])
        raise MissingParamError(
            f"the param {name!r}{meaning} has no value. Give --set {name}=VALUE (params= in Python){other_way}."
            + (f" The nearest key in the config is {near!r}." if near else "")
        )


class MissingParamError(RecipeError):
    """A param that nothing gives a value."""


def _checked(name: str, spec: ParamSpec, value: Any) -> Value:
    kind = spec.type or (type(spec.default).__name__ if isinstance(spec.default, bool | str | list) else None)
    try:
        value = _plain(value, kind)
        if value is not None or spec.default is not None:
            value = msgspec.convert(value, _TYPES[kind] if kind else Value, strict=kind in (None, "list"))
    except msgspec.DecodeError as error:
        wanted = f"of type {kind}" if kind else "a number, text or a list of those"
        raise RecipeError(f"the param {name!r} must be {wanted}, not {value!r}.") from error
    if spec.choices and value not in spec.choices:
        raise RecipeError(f"the param {name!r} must be one of {spec.choices}, not {value!r}.")
    return value


def _plain(value: Any, kind: str | None) -> Any:
    """A value from Python, from a config or as text from `--set`, as plain data."""
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping) and kind == "list":
        return [key for key, entry in value.items() if entry is not None]
    if isinstance(value, str) and kind != "str":
        if kind == "list":
            return [_from_text(item.strip(" '\"")) for item in value.strip("[] ").split(",") if item.strip()]
        value = _from_text(value)
    if isinstance(value, bool) and kind == "int":
        return int(value)
    return list(value) if isinstance(value, tuple) else value


def _from_text(text: str) -> Any:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(text, type=int | float | list[Scalar])
    return _WORDS.get(text.lower(), text)
