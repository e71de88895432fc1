"""From a pickle's graph to a tree of plain values and Tensors."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from weightport.core import trees
from weightport.core.errors import FormatError, WeightportError
from weightport.core.limits import MAX_DEPTH, MAX_HEADER_BYTES, check_limit
from weightport.formats.npy.records import TextBudget
from weightport.formats.pickles.graph import Global, Node, fields, state_dicts
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.extras import Opaque
from weightport.tensors.tensor import Tensor

Reader = Callable[[Any, Node, str], Any]
"""`reader(unfolder, node, dotted name)` gives the value of one kind of Node, or raises one of MALFORMED."""

MALFORMED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)

_SCALARS = frozenset({type(None), bool, int, float})
_SHORT = 64  # Bytes of text that count as one value.
# A pickle may mention an object many times, and a tree has to repeat it: 300 bytes can unfold to a billion values.
_MAX_REPEATED, _REPEATED_A_TENSOR = 1_000_000, 40
_CONTAINER_COST = 12


class Unfolder:
    """Kinds in `readers` are read by them. Any other object stands for its attributes, entries and items."""

    def __init__(self, where: str, readers: Mapping[str, Reader]) -> None:
        self.where = where
        self.text_budget = TextBudget(where)
        self._readers = readers
        self._seen: set[int] = set()
        self._open: set[int] = set()
        self._tensors: dict[int, Tensor] = {}
        self._with_tensors: dict[int, Any] = {}
        self._tensors_met = self._repeated = self._name_bytes = 0

    def checkpoint(self, root: Any, **details: Any) -> Checkpoint:
        tree = self.unfold(root, "")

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
        if identity in self._open:
            return Opaque("reference to a parent")
        self._count(value, name)
        if kind in (str, bytes):
            return value
        if identity in self._tensors:
            self._tensors_met += 1
            return self._tensors[identity]
        before = self._tensors_met
        self._open.add(identity)
        try:
            result = self.read(value, name) if kind is Node else kind(self.sequence(value, name))
        except WeightportError:
            raise
        except MALFORMED as error:
            raise FormatError(f"{self.where} is damaged: {name!r} is malformed ({error}). Get a fresh copy.") from error
        self._open.remove(identity)
        if isinstance(result, Tensor):
            self._tensors[identity] = result
            self._tensors_met += 1
        elif self._tensors_met > before:
            self._with_tensors[id(result)] = result
        return result

    def read(self, node: Node, name: str) -> Any:
        reader = self._readers.get(node.kind)
        return reader(self, node, name) if reader else self.read_unknown(node, name)

    def read_unknown(self, node: Node, name: str) -> Any:
        """An object of a class that we do not know: what it holds, or else an Opaque."""
        parts = {}
        if (named := self.attributes(node)) or node.entries:
            parts["named"] = self.mapping([*named.items(), *node.pairs()], name)
        if node.items:
            parts["items"] = self.sequence(node.items, name)
        if node.state is not None and not state_dicts(node):
            parts["state"] = self.unfold(node.state, name)
        args = self.unfold(node.args, name)
        # A call's arguments are no state, but tensors among them must not be lost.
        if self.holds_tensors(args) or (args and node.is_instance and not parts):
            is_named_tuple = node.is_instance and self.holds_tensors(args)
            parts["args"] = args[0] if len(args) == 1 and not is_named_tuple else args
        if len(parts) <= 1:
            return next(iter(parts.values()), Opaque(node.kind))
        return parts.pop("named", {}) | {f"__{key}__": value for key, value in parts.items()}

    def fields(self, mapping: Any) -> dict[str, Any]:
        """`graph.fields`, counted."""
        if type(mapping) is Node:
            self.spend(mapping)
        return fields(mapping)

    def attributes(self, node: Node) -> dict[str, Any]:
        return {key: value for state in state_dicts(node) for key, value in self.fields(state).items()}

    def _count(self, value: Any, name: str) -> None:
        if len(self._open) > MAX_DEPTH:
            check_limit(len(self._open), MAX_DEPTH, "levels of nesting", self.where)
        self._name_bytes += len(name)
        if self._name_bytes > MAX_HEADER_BYTES:
            check_limit(self._name_bytes, MAX_HEADER_BYTES, "bytes of names", self.where)
        self.spend(value)

    def spend(self, value: Any) -> None:
        """Count a use of a container or a string in the graph; any but the first draws on a budget."""
        if id(value) not in self._seen:
            self._seen.add(id(value))
            return
        if type(value) is Node:
            self._repeated += _CONTAINER_COST + len(value.items) + len(value.entries)
        elif value:
            self._repeated += len(value) // _SHORT if type(value) in (str, bytes) else _CONTAINER_COST + len(value)
        limit = _MAX_REPEATED + _REPEATED_A_TENSOR * len(self._tensors)
        check_limit(self._repeated, limit, "repeated values in a pickle", self.where)

    def holds_tensors(self, result: Any) -> bool:
        return isinstance(result, Tensor) or id(result) in self._with_tensors

    def sequence(self, items: Iterable[Any], name: str) -> list[Any]:
        prefix, unfold = f"{name}." if name else "", self.unfold
        return [item if type(item) in _SCALARS else unfold(item, f"{prefix}{i}") for i, item in enumerate(items)]

    def mapping(self, pairs: Iterable[tuple[Any, Any]], name: str) -> dict[Any, Any]:
        prefix, result = f"{name}." if name else "", {}
        for position, (key, value) in enumerate(pairs):
            if type(key) is not str or len(key) > _SHORT:
                key = self.key(key, position, name)
            result[key] = value if type(value) in _SCALARS else self.unfold(value, f"{prefix}{key}")
        return result

    def key(self, key: Any, position: int, name: str) -> Any:
        """A key or a set's member that is safe to hash and can stand in a name."""
        plain = self.unfold(key, name)
        if is_key(plain):
            return plain
        if type(key) is Node and len(key.args) == 1 and type(key.args[0]) in (str, int):  # A member of an Enum.
            return f"{key.kind.rpartition('.')[2]}({self.unfold(key.args[0], name)})"
        return f"#{position}"


def is_key(value: Any) -> bool:
    """Whether a plain value is quick to hash, and spells the same name each time."""
    if type(value) is tuple:
        return all(map(is_key, value))
    # Any number of longer integers can be made to have one hash.
    return value.bit_length() <= 64 if type(value) is int else value is None or type(value) in (str, bytes, bool, float)
