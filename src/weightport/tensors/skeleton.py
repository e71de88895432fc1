"""A checkpoint's tree and extras as JSON, for formats that hold only flat names. See docs/stored-formats.md."""

import base64
import json
import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import PurePath
from typing import Any

import numpy as np

from weightport.core import trees
from weightport.core.errors import FormatError
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.extras import Extras, Opaque
from weightport.tensors.tensor import Tensor

TREE_KEY = "weightport.tree"
_VERSION = 1
_TENSOR = object()


def with_skeleton(checkpoint: Checkpoint) -> dict[str, str]:
    """The metadata to store: the checkpoint's own, and whatever of its tree the names alone do not say."""
    metadata = dict(checkpoint.metadata)
    paths, extras = checkpoint.paths or {}, checkpoint.extras
    record: dict[str, Any] = {}
    if paths and not all(_is_spelt_by_name(path) for path in paths.values()):
        if not extras and all(path == (name,) for name, path in paths.items()):
            record["flat"] = True
        else:
            record["tree"] = encode(checkpoint.tree(lazy=True))
    elif extras:
        record["extras"] = {name: encode(value, name) for name, value in extras.items()}
    if record:
        try:
            metadata[TREE_KEY] = json.dumps({"version": _VERSION, **record}, separators=(",", ":"))
        except ValueError as error:
            raise FormatError(f"{checkpoint.origin} has an integer too long for JSON. Store it as bytes.") from error
    return metadata


def _is_spelt_by_name(path: trees.TreePath) -> bool:
    return path != ("",) and all(type(key) is str and "." not in key for key in path)


def restore_skeleton(checkpoint: Checkpoint) -> Checkpoint:
    """A flat checkpoint as it was before `with_skeleton`."""
    if TREE_KEY not in checkpoint.metadata:
        return checkpoint
    metadata = dict(checkpoint.metadata)
    try:
        record = json.loads(metadata.pop(TREE_KEY))
        if record["version"] != _VERSION:
            raise FormatError(f"{checkpoint.origin} was written by a newer weightport. Upgrade to read it.")
        if "tree" in record:
            leaves = trees.flatten(decode(record["tree"]), where=checkpoint.origin)
            extras, paths = Extras.gather(leaves, {name for name, (_, leaf) in leaves.items() if leaf is _TENSOR})
        else:
            extras = Extras({name: decode(value) for name, value in record.get("extras", {}).items()})
            paths = {name: (name,) for name in checkpoint} if record.get("flat") else {}
    except FormatError:
        raise
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise FormatError(f"{checkpoint.origin} is damaged: its {TREE_KEY} metadata is malformed.") from error
    # Another tool may have added tensors and kept the metadata; the tree is then no longer this file's.
    fits = paths and all(name in paths for name in checkpoint)
    extras = Extras({name: value for name, value in extras.items() if name not in checkpoint})
    return replace(checkpoint, metadata=metadata, extras=extras, paths=paths if fits else None)


def encode(value: Any, name: str = "") -> Any:
    """Plain data as strict JSON. Lists and scalars stand for themselves; everything else is `{kind: content}`."""
    if isinstance(value, Tensor):
        return {}
    if isinstance(value, np.generic | np.ndarray):
        return encode(value.tolist(), name)
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": str(value)}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping):
        below = f"{name}." if name else ""
        return {"dict": [[encode(key, name), encode(child, f"{below}{key}")] for key, child in value.items()]}
    if isinstance(value, list | tuple | set | frozenset):
        items = [encode(child, f"{name}.{i}" if name else str(i)) for i, child in enumerate(value)]
        return items if isinstance(value, list) else {"tuple" if isinstance(value, tuple) else "set": items}
    if isinstance(value, bytes | bytearray):
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, complex):
        return {"complex": str(value)}
    if isinstance(value, PurePath):
        return str(value)
    if isinstance(value, Opaque):
        return {"opaque": value.kind}
    raise FormatError(
        f"{name!r} is a {type(value).__name__}, which cannot be stored without pickling it. "
        "Leave it out, or turn it into arrays, numbers, text and containers of those."
    )


def _hashable(value: Any) -> Any:
    """A set that is a key or a member of another can only have been a frozen one."""
    if isinstance(value, tuple):
        return tuple(map(_hashable, value))
    return frozenset(value) if isinstance(value, set) else value


_DECODERS: dict[str, Any] = {
    "dict": lambda pairs: {_hashable(decode(key)): decode(child) for key, child in pairs},
    "tuple": lambda items: tuple(map(decode, items)),
    "set": lambda items: {_hashable(decode(item)) for item in items},
    "bytes": base64.b64decode,
    "float": float,
    "complex": complex,
    "opaque": Opaque,
}


def decode(value: Any) -> Any:
    """The inverse of `encode`."""
    if isinstance(value, list):
        return [decode(item) for item in value]
    if not isinstance(value, dict):
        return value
    if not value:
        return _TENSOR
    ((kind, content),) = value.items()
    return _DECODERS[kind](content)
