"""From a pickle's graph to a tree of plain values and Tensors."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

from weightport.core import trees
from weightport.core.errors import FormatError, WeightportError
from weightport.core.limits import MAX_DEPTH, MAX_HEADER_BYTES, check_limit
from weightport.formats.npy.records import TextBudget
from weightport.formats.pickles.graph import MALFORMED, Blob, Global, Node, Pickled, state_dicts
from weightport.storage.files import MemoryFile
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.extras import Opaque
from weightport.tensors.tensor import Tensor

Reader = Callable[[Any, Node, str], Any]
"""`reader(unfolder, node, dotted name)` gives the value of one kind of Node, or raises one of MALFORMED."""

_Result = TypeVar("_Result")
_SCALARS = frozenset({type(None), bool, int, float})
_SHORT = 64  # Bytes of text that count as one value.
# A pickle may mention an object many times, and a tree has to repeat it: 300 bytes can unfold to a billion values.
_MAX_REPEATED, _REPEATED_A_TENSOR = 1_000_000, 100
_CONTAINER_COST = 12
_NAME_BYTES_A_TENSOR = 1000


class Unfolder:
    """Kinds in `readers` are read by them. Any other object stands for its attributes, entries and items."""

    def __init__(self, pickled: Pickled, readers: Mapping[str, Reader]) -> None:
        self.where = pickled.where
        self.text_budget = TextBudget(self.where)
        self._root, self._readers = pickled.root, readers
        self._max_repeated = _MAX_REPEATED + _REPEATED_A_TENSOR * pickled.tensor_count
        self._max_name_bytes = MAX_HEADER_BYTES + _NAME_BYTES_A_TENSOR * pickled.tensor_count
        self._repeated = self._name_bytes = self._tensors_met = 0
        # All by id(): the first three of values in the graph, the last of results.
        self._seen: set[int] = set()
        self._ancestors: set[int] = set()
        self._tensors: dict[int, Tensor] = {}
        self._with_tensors: dict[int, Any] = {}

    def tree(self) -> Any:
        return self.unfold(self._root, "")

    def checkpoint(self, **details: Any) -> Checkpoint:
        tree = self.tree()

        def children(node: Any) -> Any:
            return trees.plain_children(node) if id(node) in self._with_tensors or node is tree else None

        return Checkpoint.from_tree(tree, self.where, children, **details)

    def unfold(self, value: Any, name: str) -> Any:
        """The plain form of a value in the graph."""
        kind, identity = type(value), id(value)
        if kind in _SCALARS or (kind in (str, bytes) and len(value) <= _SHORT):
            return value
        if kind is Global:
            return Opaque(value.name)
        if identity in self._ancestors:
            return Opaque("reference to a parent")
        self._admit(value, name)
        if kind in (str, bytes, Blob):
            return value.read() if kind is Blob else value
        before = self._tensors_met
        result = self._tensors.get(identity) or self._unfold_container(value, name)
        if isinstance(result, Tensor):
            self._tensors[identity] = result
            self._tensors_met += 1
            return result
        return self._noted(result, before)

    def _unfold_container(self, value: Any, name: str) -> Any:
        self._ancestors.add(id(value))
        try:
            return self.read(value, name) if type(value) is Node else type(value)(self.sequence(value, name))
        except WeightportError:
            raise
        except MALFORMED as error:
            raise FormatError(
                f"{self.where} is damaged: in its pickle, {name[:200]!r} is malformed: {error}. Get a fresh copy."
            ) from error
        finally:
            self._ancestors.remove(id(value))

    def read(self, node: Node, name: str) -> Any:
        reader = self._readers.get(node.kind)
        if reader:
            return reader(self, node, name)
        attributes = {key: value for state in state_dicts(node) for key, value in self.fields(state).items()}
        return self.read_unknown(node, attributes, name)

    def read_unknown(self, node: Node, attributes: dict[str, Any], name: str) -> Any:
        """An object of a class that we do not know: what it holds, or else an Opaque."""
        parts: dict[str, Any] = {}
        if attributes or node.entries:
            parts["named"] = self.mapping([*attributes.items(), *node.pairs()], name)
        if node.items:
            parts["items"] = self.sequence(node.items, name)
        if node.state is not None and not state_dicts(node):
            parts["state"] = self.unfold(node.state, name)
        args: Any = self.unfold(node.args, name) if node.args else ()
        # A call's arguments are no state, but tensors among them must not be lost.
        if self.holds_tensors(args) or (args and node.is_instance and not parts):
            is_named_tuple = node.is_instance and self.holds_tensors(args)
            parts["args"] = args[0] if len(args) == 1 and not is_named_tuple else args
        if len(parts) <= 1:
            return next(iter(parts.values()), Opaque(node.kind))
        return parts.pop("named", {}) | {f"__{key}__": value for key, value in parts.items()}

    def sequence(self, items: Iterable[Any], name: str) -> list[Any]:
        prefix, before = f"{name}." if name else "", self._tensors_met
        result = [item if type(item) in _SCALARS else self.unfold(item, f"{prefix}{i}") for i, item in enumerate(items)]
        return self._noted(result, before)

    def mapping(self, pairs: Iterable[tuple[Any, Any]], name: str) -> dict[Any, Any]:
        prefix, before = f"{name}." if name else "", self._tensors_met
        result = {}
        for position, (key, value) in enumerate(pairs):
            if type(key) is not str or len(key) > _SHORT or not key.isascii():
                key = self._key(key, position, name)
            is_short = type(value) in _SCALARS or (type(value) is str and len(value) <= _SHORT)
            result[key] = value if is_short else self.unfold(value, f"{prefix}{key}")
        return self._noted(result, before)

    def _key(self, key: Any, position: int, name: str) -> Any:
        """Keys that are classes or objects get text in their place."""
        plain = self.unfold(key, name)
        if type(plain) is str:  # A lone surrogate in a name could be neither printed nor stored.
            return plain.encode(errors="backslashreplace").decode()
        if is_key(plain):
            return plain
        if type(key) is Global:
            return key.name
        if type(key) is Node and len(key.args) == 1 and type(key.args[0]) in (str, int):  # A member of an Enum.
            return f"{key.kind.rpartition('.')[2]}({self.unfold(key.args[0], name)})"
        return f"#{position}"

    def place_of(self, content: Any, name: str) -> Blob:
        """Where the bytes are that a value in the graph stands for, without reading long ones."""
        if type(content) is Blob:
            self.count_use(content)
            return content
        data = self.unfold(content, name)
        if type(data) is str:  # Bytes from Python 2 that happened to be valid text.
            data = data.encode()
        if type(data) is not bytes:
            raise TypeError("expected bytes")
        return Blob(MemoryFile(data, self.where), 0, len(data))

    def fields(self, mapping: Any) -> dict[str, Any]:
        """The entries with text keys of a dict in the graph, not unfolded; nothing for any other value."""
        if type(mapping) is not Node:
            return {}
        self.count_use(mapping)
        return {key: value for key, value in mapping.pairs() if type(key) is str}

    def holds_tensors(self, result: Any) -> bool:
        return isinstance(result, Tensor) or id(result) in self._with_tensors

    def _noted(self, result: _Result, tensors_before: int) -> _Result:
        if self._tensors_met > tensors_before:
            self._with_tensors[id(result)] = result
        return result

    def _admit(self, value: Any, name: str) -> None:
        self._name_bytes += len(name)
        if len(self._ancestors) > MAX_DEPTH or self._name_bytes > self._max_name_bytes:
            check_limit(len(self._ancestors), MAX_DEPTH, "levels of nesting", self.where)
            check_limit(self._name_bytes, self._max_name_bytes, "bytes of names", self.where)
        self.count_use(value)

    def count_use(self, value: Any) -> None:
        """Any use but the first of a container or a string in the graph draws on a budget."""
        if id(value) not in self._seen:
            self._seen.add(id(value))
            return
        if type(value) is Node:
            self._repeated += _CONTAINER_COST + len(value.items) + len(value.entries)
        elif type(value) is Blob:
            self._repeated += value.size // _SHORT
        elif value:
            self._repeated += len(value) // _SHORT if type(value) in (str, bytes) else _CONTAINER_COST + len(value)
        check_limit(self._repeated, self._max_repeated, "repeated values in a pickle", self.where)


def is_key(value: Any) -> bool:
    """Whether a plain value is quick to hash, and spells the same name each time."""
    if type(value) is tuple:
        return all(map(is_key, value))
    if type(value) is int:
        return value.bit_length() <= 64  # Any number of longer ones can be made to have one hash.
    return value is None or type(value) in (str, bytes, bool, float)
