"""The places in a model or tree that hold arrays."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from weightport.core.dtypes import DType
from weightport.core.errors import CastError, FormatError
from weightport.core.trees import TreePath, name_of
from weightport.frameworks.base import Arrays, Container
from weightport.frameworks.walking import Node, is_in_mutable_module, leaves, put
from weightport.tensors.regions import Shape
from weightport.tensors.tensor import Tensor


@dataclass(eq=False, slots=True)  # Not frozen, which makes one five times as slow to build.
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
        return self.library.is_abstract(self.node.value)

    @property
    def is_random_state(self) -> bool:
        """Whether it is a module's dropout stream, which no other framework has a use for."""
        box = self.node.box
        return box is not None and box.adapter.is_random_state(box.value)

    @property
    def tie(self) -> Hashable:
        """Equal for the slots that are one parameter."""
        node, library = self.node, self.library
        if node.box is not None and is_in_mutable_module(node):
            return id(node.box.value)
        is_tied = library.has_ties and (node.owner is not None or library.framework == "torch")
        return library.identity(node.value) if is_tied else self

    def tensor(self) -> Tensor:
        """The values as they are now, not copied if they are in host memory."""
        if self.library.is_abstract(self.node.value):
            return _Abstract(self.name, self.shape, self.type)
        try:
            return self.library.tensor(self.node.value)
        except FormatError as error:
            raise _unusable(self.name, error) from None

    def held_type(self, type: DType) -> DType:
        """The type in which values of `type` would be kept here. JAX narrows those of 64 bits unless told otherwise."""
        if self.node.box is not None and self.node.box.adapter.has_fixed_dtype:
            return self.type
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
        vars(self).clear()
        self.root = Node(tree)
        self.leaves = leaves(self.root)
        self.slots: dict[str, Slot] = {}
        self.values: dict[str, Any] = {}
        """Numbers, text, None and empty containers."""
        self.settings: dict[str, Any] = {}
        """The like inside modules, where they configure a layer: a dropout rate, an activation function."""
        for name, (path, node) in self.leaves.items():
            if isinstance(node.adapter, Arrays):
                try:
                    shape, type = node.adapter.describe(node.value)
                except FormatError as error:
                    raise _unusable(name, error) from None
                self.slots[name] = Slot(name, path, shape, type, node, node.adapter)
            elif _is_setting(node):
                self.settings[name] = node.value
            else:
                self.values[name] = _emptied(node)

    @property
    def tree(self) -> Any:
        return self.root.value

    @cached_property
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

    def unstored(self) -> dict[str, bool]:
        """The abstract arrays that the framework does not save, and for each whether filling computes it."""
        return {
            name_of((*node.path, name)): is_computed
            for node, arrays in self._unstored.items()
            for name, is_computed in arrays.items()
        }

    @cached_property
    def _unstored(self) -> dict[Node, dict[str, bool]]:
        return {node: node.container.unstored(node.value) for node in self.outermost_modules()}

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
        boxes = {name: slot.node.box and slot.node.box.value for name, slot in self.slots.items() if spellings}
        return [{name: spelling.get(id(box), name) for name, box in boxes.items()} for spelling in spellings]

    def outermost_modules(self) -> list[Node]:
        """The mutable modules that no other holds."""
        return [self.root] if _is_mutable_module(self.root) else _outermost_modules(self.slots.values())

    def abstract_modules(self) -> list[Node]:
        """Those of the outermost mutable modules that have abstract arrays."""
        holders = set(_outermost_modules(slot for slot in self.slots.values() if slot.is_abstract))
        return [node for node, arrays in self._unstored.items() if any(arrays.values()) or node in holders]

    def put(self, values: Mapping[str, Any]) -> Any:
        """Put these objects at these leaves and return the tree. Only mutable modules are changed in place."""
        put((self.leaves[name][1], value) for name, value in values.items())
        return self.tree


def _outermost_modules(slots: Iterable[Slot]) -> list[Node]:
    found: dict[Node, None] = {}
    for owner in dict.fromkeys(slot.node.owner for slot in slots):
        around = owner.lineage() if owner else ()
        if mutable := list(filter(_is_mutable_module, around)):
            found[mutable[-1]] = None
    return list(found)


def _is_mutable_module(node: Node) -> bool:
    return node.is_module and node.container.is_mutable


def _unusable(name: str, error: FormatError) -> FormatError:
    return FormatError(f"{name!r} cannot be used: {error}")


def _is_setting(node: Node) -> bool:
    module = node if node.is_module else node.owner
    is_variable = node.box is not None and node.value is not None
    return module is not None and module.container.has_settings and not is_variable


def _emptied(node: Node) -> Any:
    """A leaf as plain data: a container with no members becomes the plain one that is most like it."""
    if not isinstance(node.adapter, Container):
        return node.value
    return next((kind() for kind in (list, tuple) if isinstance(node.value, kind)), {})
