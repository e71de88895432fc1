"""Configs as plain data, and as JSON, YAML and TOML text."""

import dataclasses
import datetime
import enum
import io
import json
import os
import re
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any

from weightport.core.dtypes import DTYPES, dtype_of
from weightport.core.errors import ConfigError
from weightport.core.limits import MAX_DEPTH
from weightport.core.yaml import MAX_NODES, read_documents, write_document

MAX_CONFIG_BYTES = 10_000_000
MAX_CONFIG_VALUES = MAX_NODES

# Each gives the built-in type for a subclass of it, which writers refuse.
_SCALARS: dict[type, Callable[[Any], Any]] = {int: int, float: float, str: str.__str__}

SYNTAX_OF_SUFFIX = {".json": "JSON", ".yaml": "YAML", ".yml": "YAML", ".toml": "TOML"}
_KEY = r"""(?:[\w.-]+|"[^"]*"|'[^']*')"""
_SYNTAX_OF_OPENING = {r"\{": "JSON", rf"{_KEY}\s*=|\[\[?{_KEY}\]": "TOML", rf"{_KEY}\s*:(\s|$)|---": "YAML"}


def plain_config(config: Any, where: str = "the config") -> Any:
    """A copy made of dicts, lists, tuples and scalars. Dataclasses, paths, enums and arrays become those."""
    count = 0

    def visit(value: Any, path: tuple[Any, ...]) -> Any:
        nonlocal count
        count += 1
        if count > MAX_CONFIG_VALUES or len(path) > MAX_DEPTH:
            raise ConfigError(f"{where} has over {MAX_CONFIG_VALUES:,} values or {MAX_DEPTH} levels, or holds itself.")
        value = _unwrapped(value)
        if value is None or isinstance(value, bool):
            return value
        for kind, plain in _SCALARS.items():
            if isinstance(value, kind):
                return plain(value)
        if isinstance(value, Mapping):
            return {visit(key, path): visit(child, (*path, key)) for key, child in value.items()}
        if isinstance(value, Sequence) and not isinstance(value, bytes):
            items = [visit(child, (*path, index)) for index, child in enumerate(value)]
            return tuple(items) if isinstance(value, tuple) else items
        raise ConfigError(
            f"{where}: {'.'.join(map(str, path))!r} is a {type(value).__name__}, which a config cannot hold. "
            "Write it as text, a number, a list or a mapping."
        )

    return visit(config, ())


def _unwrapped(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return _unwrapped(value.value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if any(kind.__name__ in ("Namespace", "SimpleNamespace") for kind in type(value).__mro__):
        return vars(value)
    if isinstance(value, Set):
        return sorted(value, key=repr)
    if _is_dtype(value):
        return dtype_of(value).name
    if isinstance(value, type):
        return value
    # Arrays; ml_collections and transformers; pydantic.
    for method in ("tolist", "to_dict", "model_dump"):
        if hasattr(type(value), method):
            return getattr(value, method)()
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value


def _is_dtype(value: Any) -> bool:
    is_scalar_type = isinstance(value, type) and hasattr(value, "dtype") and value.__name__ in DTYPES
    return is_scalar_type or type(value).__name__.lower().endswith("dtype")


def key_text(key: Any) -> str:
    """A key as JSON and TOML spell it: they have only text."""
    return key if isinstance(key, str) else json.dumps(key)


def parse_config(text: str, suffix: str, where: str) -> dict[Any, Any]:
    if not text.strip():
        raise ConfigError(f"{where} is empty. Write or copy it again.")
    text = io.StringIO(text, newline=None).read()
    syntax = _syntax(text, SYNTAX_OF_SUFFIX.get(suffix.lower()))
    try:
        config = _PARSERS[syntax](text)
    except (ValueError, TypeError, RecursionError) as error:
        raise ConfigError(f"{where} is not valid {syntax}: {_with_line(error, text)}.") from error
    if not isinstance(config, dict):
        raise ConfigError(f"{where} holds a {type(config).__name__}, but a config maps names to values.")
    return plain_config(config, where)


def _syntax(text: str, by_suffix: str | None) -> str:
    """The syntax that the first line shows. Trying parsers in turn would let YAML accept broken JSON."""
    first = next((line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")), "")
    found = next((syntax for opening, syntax in _SYNTAX_OF_OPENING.items() if re.match(opening, first)), by_suffix)
    return "YAML" if found is None or (found, by_suffix) == ("JSON", "YAML") else found


def _with_line(error: Exception, text: str) -> str:
    return str(error).replace("at end of document", f"at line {len(text.splitlines())}, the end of the file")


def _parse_json(text: str) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise ValueError(f"the key {key!r} appears twice in one object")
            mapping[key] = value
        return mapping

    return json.loads(text, object_pairs_hook=unique)


def _parse_yaml(text: str) -> Any:
    documents = read_documents(text)
    if documents[1:]:
        raise ValueError(f"a config is one document, and a second starts at line {documents[1][1].start_mark.line + 1}")
    return documents[0][0] if documents else {}


def _parse_toml(text: str) -> Any:
    import tomllib

    return tomllib.loads(text)


_PARSERS: dict[str, Callable[[str], Any]] = {"JSON": _parse_json, "YAML": _parse_yaml, "TOML": _parse_toml}


def format_config(config: Any, syntax: str, where: str) -> str:
    plain = plain_config(config, where)
    if not isinstance(plain, dict):
        raise ConfigError(f"{where}: a config maps names to values, but this is a {type(config).__name__}.")
    fitted = _fitted(plain, syntax, where, "")
    try:
        return _WRITERS[syntax](fitted).encode().decode()
    except ValueError as error:  # Broken Unicode, or a number of thousands of digits.
        raise ConfigError(f"{where}: the config cannot be written as {syntax}: {error}.") from error


def _fitted(value: Any, syntax: str, where: str, name: str) -> Any:
    """`value` with only what the syntax has."""
    if isinstance(value, list | tuple):
        return [_fitted(child, syntax, where, f"{name}.{index}") for index, child in enumerate(value)]
    if value is None and syntax == "TOML":
        raise ConfigError(f"{where}: {name[1:]!r} is None, which TOML lacks. Leave it out, or write YAML or JSON.")
    if not isinstance(value, dict):
        return value
    fitted = {}
    for key, child in value.items():
        spelt = key if syntax == "YAML" else key_text(key)
        if spelt in fitted:
            raise ConfigError(f"{where}: two keys are both {f'{name}.{spelt}'[1:]!r} in {syntax}. Rename one.")
        fitted[spelt] = _fitted(child, syntax, where, f"{name}.{key}")
    return fitted


def _write_json(config: dict[str, Any]) -> str:
    # JSON has no Infinity, but it has numbers that are too large for a float.
    strings_or_infinity = r'("(?:\\.|[^"\\])*")|Infinity'
    return re.sub(strings_or_infinity, lambda match: match[1] or "1e999", json.dumps(config, indent=2)) + "\n"


def _write_toml(config: dict[str, Any]) -> str:
    import tomli_w

    return tomli_w.dumps(config) or "# Nothing is set.\n"


_WRITERS: dict[str, Callable[[Any], str]] = {"JSON": _write_json, "YAML": write_document, "TOML": _write_toml}
