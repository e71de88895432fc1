"""`weightport.load_config` and `weightport.save_config`."""

import json
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from weightport.core import trees
from weightport.core.arguments import as_patterns
from weightport.core.configs import MAX_CONFIG_BYTES, SYNTAX_OF_SUFFIX, format_config, parse_config
from weightport.core.errors import ConfigError, WeightportError
from weightport.storage.addresses import Address
from weightport.storage.files import explained
from weightport.storage.locations import local_path
from weightport.storage.publish import publish_bytes


def load_config(path: Address, *, paths: str | Iterable[str] = (), root: Address | None = None) -> dict[Any, Any]:
    """Read a JSON, YAML or TOML file as plain data.

    `paths` are `fnmatch` patterns of dotted keys, such as `data.*_dir`. Their values become absolute paths, with
    relative ones taken from `root` (by default the config's own folder).
    """
    file = local_path(path)
    config = parse_config(read_text(file, MAX_CONFIG_BYTES, "config", ConfigError), file.suffix, str(file))
    patterns = as_patterns(paths, "paths", ConfigError)
    if root is not None and not patterns:
        raise ConfigError('`root` needs `paths`, the keys to resolve against it, such as paths=["data.*_dir"].')
    for pattern in patterns:
        _resolve_matching(config, pattern, file.parent if root is None else root, str(file))
    return config


def read_text(file: Path, limit: int, what: str, error: type[WeightportError]) -> str:
    """A small file that a person wrote, in any Unicode encoding."""
    with explained("read", file), open(file, "rb") as stream:
        data = stream.read(limit + 1)
    if len(data) > limit:
        raise error(f"{file} is not a {what}: it is larger than {limit:,} bytes.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as cause:
        line = data.count(b"\n", 0, cause.start) + 1
        raise error(f"{file}: line {line} is not UTF-8 text. If it is a {what}, save it as UTF-8.") from cause


def _resolve_matching(config: dict[Any, Any], pattern: str, root: Address, where: str) -> None:
    leaves = trees.flatten(config, where=where)
    names = [name for name in leaves if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")]
    if not names:
        raise ConfigError(f"{where} has no key that matches {pattern!r}. Correct `paths`, or add the key.")
    for name in names:
        path, value = leaves[name]
        if isinstance(value, str):
            holder: Any = config
            for key in path[:-1]:
                holder = holder[key]
            holder[path[-1]] = resolve_path(value, root)
        elif value not in (None, [], {}):
            raise ConfigError(f"{where}: {name!r} should be a path, but it is {value!r}. Put it in quotes.")


def resolve_path(path: Address, root: Address) -> str:
    """`path` made absolute: `~` is the home folder, and a relative path starts at `root`. A URL stays as it is."""
    if re.match(r"[A-Za-z][\w+.-]+://", os.fspath(path)):
        return os.fspath(path)
    return os.path.abspath(local_path(root) / local_path(path))


def save_config(config: Any, path: Address) -> None:
    """Write a config atomically, as JSON, YAML or TOML according to the suffix."""
    file = local_path(path)
    if (syntax := SYNTAX_OF_SUFFIX.get(file.suffix.lower())) is None:
        raise ConfigError(f"{file}: end the name with one of {', '.join(SYNTAX_OF_SUFFIX)} to choose the syntax.")
    publish_bytes(file, format_config(config, syntax, str(file)).encode())
