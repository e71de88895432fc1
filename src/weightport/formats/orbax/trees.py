"""One saved tree: its structure from `_METADATA` or, in old checkpoints and in T5X's, from a msgpack file."""

from contextlib import ExitStack
from functools import cached_property
from typing import Any

import msgspec

from weightport.core import trees
from weightport.core.errors import FormatError
from weightport.core.limits import MAX_DEPTH, check_limit
from weightport.formats import flax
from weightport.formats.orbax import ocdbt
from weightport.formats.orbax.chunks import release_streams
from weightport.formats.orbax.stores import Store
from weightport.formats.orbax.zarr import Arrays
from weightport.storage.locations import Location

METADATA, AGGREGATE = "_METADATA", flax.TREE_FILE
_STRINGS = "_strings.json"
_SEQUENCE_KEY = 1
_EMPTY_VALUES: dict[str, Any] = {"None": type(None), "Dict": dict, "List": list, "Tuple": tuple, "NamedTuple": tuple}


class _Key(msgspec.Struct):
    key: str | int
    key_type: int


class _Value(msgspec.Struct):
    value_type: str
    skip_deserialize: bool = False


class _Leaf(msgspec.Struct):
    key_metadata: list[_Key]
    value_metadata: _Value


class _Metadata(msgspec.Struct):
    tree_metadata: dict[str, _Leaf]
    use_ocdbt: bool | None = None
    store_array_data_equal_to_fill_value: bool = False


def read_tree(folder: Location, opened: ExitStack, verify: bool) -> Any:
    """The tree in `folder`, with lazy tensors for arrays. What must be closed is left in `opened`."""
    return _Tree(folder, opened, verify).read()


class _Tree:
    def __init__(self, folder: Location, opened: ExitStack, verify: bool) -> None:
        self._folder, self._opened = folder, opened
        self._metadata = self._json(METADATA, _Metadata) if folder.child(METADATA).is_file() else None
        store = Store(folder)
        opened.callback(store.close)
        opened.callback(release_streams)
        if (self._metadata and self._metadata.use_ocdbt) or ocdbt.MANIFEST in store:
            store.index = ocdbt.read_index(store)
        stores_zeros = bool(self._metadata and self._metadata.store_array_data_equal_to_fill_value)
        self._arrays = Arrays(store, stores_zeros, verify)

    def read(self) -> Any:
        if self._metadata is None:
            return trees.unflatten((path, self._resolved(leaf)) for path, leaf in self._aggregate.values())
        leaves = {self._path(leaf): leaf.value_metadata for leaf in self._metadata.tree_metadata.values()}
        if any(path[:depth] in leaves for path in leaves for depth in range(len(path))):
            raise FormatError(f"{self._folder.child(METADATA)} is damaged: one path is both a leaf and a branch.")
        return trees.unflatten((path, self._value(trees.name_of(path), value)) for path, value in leaves.items())

    def _path(self, leaf: _Leaf) -> trees.TreePath:
        check_limit(len(leaf.key_metadata), MAX_DEPTH, "levels of nesting", str(self._folder))
        return tuple(
            trees.ListIndex(key) if kind == _SEQUENCE_KEY and _is_position(key) else str(key)
            for key, kind in map(msgspec.structs.astuple, leaf.key_metadata)
        )

    def _value(self, name: str, value: _Value) -> Any:
        if value.value_type in _EMPTY_VALUES:
            return _EMPTY_VALUES[value.value_type]()
        if value.skip_deserialize:
            return self._resolved(self._entry(self._aggregate, name, AGGREGATE)[1])
        if value.value_type == "string":
            return self._entry(self._strings, name, _STRINGS)
        tensor = self._arrays.tensor(name)
        return tensor.numpy().item() if value.value_type == "scalar" and not tensor.shape else tensor

    def _resolved(self, leaf: Any) -> Any:
        if (name := flax.reference(leaf)) is None:
            return leaf
        return self._strings[name] if name in self._strings else self._arrays.tensor(name)

    def _entry(self, entries: dict[str, Any], name: str, file: str) -> Any:
        if name not in entries:
            raise FormatError(f"{self._folder.child(file)} is missing or lacks {name!r}. Copy the whole folder again.")
        return entries[name]

    @cached_property
    def _aggregate(self) -> dict[str, tuple[trees.TreePath, Any]]:
        file = self._folder.child(AGGREGATE).open()
        self._opened.callback(file.close)
        return flax.leaves(flax.TreeUnpacker(file).document(), file.name)

    @cached_property
    def _strings(self) -> dict[str, str]:
        return self._json(_STRINGS, dict[str, str]) if self._folder.child(_STRINGS).is_file() else {}

    def _json(self, name: str, schema: Any) -> Any:
        try:
            return msgspec.convert(self._folder.child(name).read_json(), schema)
        except msgspec.ValidationError as error:
            raise FormatError(f"{self._folder.child(name)} is damaged: {error}.") from error


def _is_position(key: str | int) -> bool:
    return str(key).isdecimal() and len(str(key)) < 10
