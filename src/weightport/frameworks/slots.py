"""The places in a model or tree that hold arrays."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from weightport.core.dtypes import DType
from weightport.core.errors import CastError, FormatError
from weightport.core.trees import TreePath, name_of
from weightport.frameworks.base import Arrays, Box, Container
from weightport.frameworks.walking import Node, is_in_mutable_module, leaves, put
from weightport.tensors.regions import Shape
from weightport.tensors.tensor import Tensor

Answer = TypeVar("Answer")


@dataclass(frozen=True, eq=False, slots=True)
class Slot:
    """A place for an array. A typed PRNG key has the shape and type of its key data."""

    name: str
    path: TreePath
    shape: Shape
    type: DType
    node: Node
    library: Arrays

    @property
    def array(self) -> Any:
        return self.node.value

    @property
    def is_abstract(self) -> bool:
        return self.library.is_abstract(self.array)

    @property
    def is_random_state(self) -> bool:
        """Whether it is a module's dropout stream, which no other framework has a use for."""
        box = self.node.parent
        return box is not None and isinstance(box.adapter, Box) and box.adapter.is_random_state(box.value)

    @property
    def tie(self) -> Hashable:
        """Equal for the slots that are one parameter."""
        holder = self.node.parent
        if holder is not None and isinstance(holder.adapter, Box) and is_in_mutable_module(holder):
            return id(holder.value)
        is_tied = self.library.has_ties and (self.library.framework == "torch" or self.node.owner is not None)
        return self.library.identity(self.array) if is_tied else self

    def tensor(self) -> Tensor:
        """The values as they are now, not copied if they are in host memory."""
        if self.is_abstract:
            return _Abstract(self.name, self.shape, self.type)
        return _asked(self.library.tensor, self.name, self.array)

    def held_type(self, type: DType) -> DType:
        """The type in which values of `type` would be kept here. JAX narrows those of 64 bits unless told otherwise."""
        if type.kind == "packed":
            raise CastError(f"{self.name!r} is packed as {type}. Load it with dequantize=True.")
        if (held := self.library.held_type(type)) is None:
            raise CastError(f"{self.name!r} is {type}, which {self.library.framework} lacks. Keep the model's dtype.")
        return held


class _Abstract(Tensor):
    __slots__ = ("_name",)

    def __init__(self, name: str, shape: Shape, type: DType) -> None:
        super().__init__(shape, type)
        self._name = name

    @property
    def fallible(self) -> bool:
        return True

    def read(self, *_: Any) -> None:
        raise FormatError(f"{self._name!r} is abstract: it has a shape but no values. Load or initialize it first.")


class Template:
    """A model or tree, taken apart once: its arrays as `slots`, and its other leaves as `values` and `settings`."""

    def __init__(self, tree: Any) -> None:
        self.take_apart(tree)

    def take_apart(self, tree: Any) -> None:
        self.root = Node(tree)
        self.leaves = leaves(self.root)
        self.slots: dict[str, Slot] = {}
        self.values: dict[str, Any] = {}
        """Numbers, text, None and empty containers."""
        self.settings: dict[str, Any] = {}
        """The like inside modules, where they configure a layer: a dropout rate, an activation function."""
        for name, (path, node) in self.leaves.items():
            if isinstance(node.adapter, Arrays):
                shape, type = _asked(node.adapter.describe, name, node.value)
                self.slots[name] = Slot(name, path, shape, type, node, node.adapter)
            elif _is_setting(node):
                self.settings[name] = node.value
            else:
                self.values[name] = _emptied(node)

    @property
    def tree(self) -> Any:
        return self.root.value

    def ties(self) -> list[list[Slot]]:
        """The slots, grouped by the parameter that they hold."""
        groups: dict[Hashable, list[Slot]] = {}
        for slot in self.slots.values():
            groups.setdefault(slot.tie, []).append(slot)
        return list(groups.values())

    def numbers(self) -> dict[str, Any]:
        """The Python numbers among the leaves, which some formats store as tensors."""
        others = self.values | self.settings
        return {name: value for name, value in others.items() if isinstance(value, int | float | complex)}

    def unstored(self) -> list[str]:
        """The abstract arrays that are no slots, because the framework does not save them."""
        names = []
        for node, slots in self.outermost_modules().items():
            names += [name_of((*slots[0].path[:-1], name)) for name in node.container.unstored(node.value)]
        return names

    def jax_order(self) -> list[str]:
        """The leaves' names in the order in which JAX flattens the tree, which sorts the keys of dicts."""
        nodes = dict.fromkeys(node for _, leaf in self.leaves.values() for node in leaf.lineage())
        ranks = {
            node: node.key if node.parent and type(node.parent.value) is dict else position
            for position, node in enumerate(nodes)
        }
        return sorted(self.leaves, key=lambda name: [ranks[node] for node in self.leaves[name][1].lineage()][::-1])

    def other_names(self) -> list[dict[str, str]]:
        """Other complete spellings of the slots' names, such as those in the framework's own files."""
        spellings = self.root.container.other_names(self.tree) if self.root.is_module else []
        boxes = {name: slot.node.parent and slot.node.parent.value for name, slot in self.slots.items() if spellings}
        return [{name: spelling.get(id(box), name) for name, box in boxes.items()} for spelling in spellings]

    def outermost_modules(self) -> dict[Node, list[Slot]]:
        """The mutable modules that no other holds, each with its slots."""
        found: dict[Node, list[Slot]] = {}
        for slot in self.slots.values():
            module, node = None, slot.node
            while node.owner is not None:
                module, node = (node.owner if is_in_mutable_module(node) else module), node.owner
            if module is not None:
                found.setdefault(module, []).append(slot)
        return found

    def put(self, values: Mapping[str, Any]) -> Any:
        """Put these objects at these leaves and return the tree. Only mutable modules are changed in place."""
        put((self.leaves[name][1], value) for name, value in values.items())
        return self.tree


def _asked(question: Callable[[Any], Answer], name: str, array: Any) -> Answer:
    try:
        return question(array)
    except FormatError as error:
        raise FormatError(f"{name!r} cannot be used: {error}") from None


def _is_setting(node: Node) -> bool:
    module = node if node.is_module else node.owner
    is_variable = node.parent is not None and isinstance(node.parent.adapter, Box) and node.value is not None
    return module is not None and module.container.has_settings and not is_variable


def _emptied(node: Node) -> Any:
    """A leaf as plain data: a container with no members becomes the plain one that is most like it."""
    if not isinstance(node.adapter, Container):
        return node.value
    return next((kind() for kind in (list, tuple) if isinstance(node.value, kind)), {})
