"""What a pickle describes. Its scalars, lists and tuples stand for themselves; the classes here, for the rest."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from weightport.storage.files import File

DICT, ORDERED_DICT, SET, PERSISTENT = "builtins.dict", "collections.OrderedDict", "builtins.set", "persistent id"

# A file may put any value anywhere in the graph. These are what taking it for the expected kind then raises.
MALFORMED = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


@dataclass(slots=True)
class Global:
    """A class, function or constant, by its dotted name."""

    name: str


@dataclass(slots=True)
class Blob:
    """Long bytes, which are left in the file: mostly they are an array's."""

    file: File
    offset: int
    size: int

    def read(self) -> bytes:
        return bytes(self.file.read(self.offset, self.size))


class Node:
    """The object that `kind(*args)` would be, once it had been given `state`, `items` and `entries`.

    Even dicts and sets are Nodes: hashing a key that a file has crafted can take years or overflow the C stack.
    """

    __slots__ = ("args", "entries", "is_instance", "items", "kind", "state")

    def __init__(self, kind: str, args: tuple[Any, ...] = (), is_instance: bool = False, state: Any = None) -> None:
        self.kind, self.args, self.state = kind, args, state
        self.is_instance = is_instance  # Then `args` went to `__new__`, so they are content, as in a named tuple.
        self.items: Sequence[Any] = ()
        self.entries: Sequence[Any] = ()  # Keys and values in turn.

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        return zip(self.entries[::2], self.entries[1::2], strict=True)


class Pickled(NamedTuple):
    root: Any
    persistent: list[Node]
    """The references to data outside the pickle, in order."""
    tensor_count: int
    """Roughly; limits grow with it."""
    where: str
    end: int
    """The offset just past the pickle."""


def state_dicts(node: Node) -> list[Node]:
    """The dicts of an object's attributes and slots; none if its class gives its state some other form."""
    parts = node.state if type(node.state) is tuple and len(node.state) == 2 else (node.state,)
    found = [part for part in parts if part is not None]
    return found if all(map(_is_namespace, found)) else []


def _is_namespace(value: Any) -> bool:
    return type(value) is Node and value.kind in (DICT, ORDERED_DICT) and set(map(type, value.entries[::2])) <= {str}


def members(collection: Any) -> Sequence[Any]:
    """The members of a list, tuple or set in the graph. Old protocols pass a set its members as a list."""
    if type(collection) is Node:
        collection = collection.args[0] if collection.args else collection.items
    if not isinstance(collection, list | tuple):
        raise TypeError("expected a collection")
    return collection
