"""What a pickle describes. Its scalars, lists and tuples stand for themselves; these two stand for the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

DICT, SET, PERSISTENT = "builtins.dict", "builtins.set", "persistent id"


@dataclass(frozen=True, slots=True)
class Global:
    """A class, function or constant, by its dotted name."""

    name: str


class Node:
    """The object that `kind(*args)` would be, once it had been given `state`, `items` and `entries`.

    Even dicts and sets are Nodes: hashing a key that a file has crafted can take years or overflow the C stack.
    """

    __slots__ = ("args", "entries", "is_instance", "items", "kind", "state")

    def __init__(self, kind: str, args: tuple[Any, ...] = (), is_instance: bool = False) -> None:
        self.kind, self.args = kind, args
        self.is_instance = is_instance  # Then `args` went to `__new__`, so they are content, as in a named tuple.
        self.state: Any = None
        self.items: Sequence[Any] = ()
        self.entries: Sequence[Any] = ()  # Keys and values in turn.

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.entries[::2], self.entries[1::2], strict=True)


def fields(mapping: Any) -> dict[str, Any]:
    """The entries with text keys of a dict in the graph; nothing for any other value."""
    if not isinstance(mapping, Node):
        return {}
    return {key: value for key, value in mapping.pairs() if type(key) is str}


def state_dicts(node: Node) -> list[Node]:
    """The dicts of an object's attributes and slots; none if its class gives its state some other form."""
    parts = node.state if type(node.state) is tuple and len(node.state) == 2 else (node.state,)
    found = [part for part in parts if part is not None]
    return found if all(map(_has_only_names, found)) else []


def _has_only_names(value: Any) -> bool:
    is_dict = type(value) is Node and value.kind in (DICT, "collections.OrderedDict")
    return is_dict and all(type(key) is str for key in value.entries[:200:2])


def members(collection: Any) -> Sequence[Any]:
    """The members of a list, tuple or set in the graph. Old protocols pass a set its members as a list."""
    if isinstance(collection, Node):
        collection = collection.args[0] if collection.args else collection.items
    if not isinstance(collection, list | tuple):
        raise TypeError("expected a collection")
    return collection
