"""Walks any mix of containers, modules and arrays, and puts new values back where the old ones were."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Any

from weightport.core import trees
from weightport.core.trees import TreePath
from weightport.frameworks.base import Box, Container
from weightport.frameworks.registry import adapter_for


class Node:
    """A value and its place in a tree."""

    __slots__ = ("adapter", "box", "depth", "is_module", "key", "owner", "parent", "value")

    def __init__(self, value: Any, parent: "Node | None" = None, key: Hashable = None) -> None:
        self.value, self.parent, self.key = value, parent, key
        self.adapter = adapter = adapter_for(value)
        self.is_module = adapter is not None and adapter.is_module
        self.depth: int = 0 if parent is None else parent.depth + 1
        self.owner: Node | None = parent and (parent if parent.is_module else parent.owner)
        """The innermost module around it."""
        self.box: Any = None
        """The node of the variable whose value this is."""

    @property
    def container(self) -> Container:
        assert isinstance(self.adapter, Container)
        return self.adapter

    @property
    def path(self) -> TreePath:
        return tuple(node.key for node in self.lineage() if node.parent)[::-1]

    def lineage(self) -> Iterator["Node"]:
        """This node and those around it, outwards."""
        node: Node | None = self
        while node is not None:
            yield node
            node = node.parent

    def unboxed(self) -> "Node":
        if not isinstance(self.adapter, Box):
            return self
        content = Node(self.adapter.content(self.value), self)
        content.box = self
        return content.unboxed()

    def children(self) -> list[tuple[Hashable, "Node"]] | None:
        if not isinstance(self.adapter, Container):
            return None
        found = []
        for key, member in self.adapter.members(self.value):
            child = Node(member, self, key)
            if not (isinstance(child.adapter, Container) and child._refers_back()):
                found.append((key, child.unboxed()))
        return found

    def _refers_back(self) -> bool:
        """Whether this is a module's way to reach something that holds it."""
        node = self.parent
        if not (self.is_module or (node and node.is_module)):
            return False
        while node is not None and node.value is not self.value:
            node = node.parent
        return node is not None


def leaves(root: Node) -> dict[str, tuple[TreePath, Node]]:
    return trees.flatten(root.unboxed(), Node.children, "the model")


def modules(tree: Any) -> Iterator[tuple[str, Any]]:
    """Every module with its dotted path, parents first. A shared one comes once for each path."""

    def visit(node: Node, path: TreePath) -> Iterator[tuple[str, Any]]:
        if not isinstance(node.adapter, Container):
            return
        if (listed := node.adapter.modules(node.value)) is not None:
            yield from ((trees.name_of((*path, name) if name else path), module) for name, module in listed)
            return
        if node.is_module:
            yield trees.name_of(path), node.value
        for key, child in node.children() or ():
            yield from visit(child, (*path, key))

    return visit(Node(tree), ())


def put(values: Iterable[tuple[Node, Any]]) -> None:
    """Give nodes new values. What holds them is changed if it is mutable, and otherwise gets a new value in turn."""
    levels: defaultdict[int, defaultdict[Node, dict[Hashable, Any]]] = defaultdict(lambda: defaultdict(dict))

    def change(node: Node, value: Any) -> None:
        node.value = value
        if node.parent is not None:
            levels[node.depth][node.parent][node.key] = value

    for node, value in values:
        change(node, value)
    while levels:
        for holder, changes in levels.pop(max(levels)).items():
            changed = _changed(holder, changes)
            if changed is not holder.value or (isinstance(holder.adapter, Box) and holder.adapter.notifies_holder):
                change(holder, changed)


def _changed(holder: Node, changes: Mapping[Hashable, Any]) -> Any:
    if isinstance(holder.adapter, Box):
        return holder.adapter.with_content(holder.value, changes[None], in_place=is_in_mutable_module(holder))
    return holder.container.with_members(holder.value, changes)


def is_in_mutable_module(node: Node) -> bool:
    return node.owner is not None and node.owner.container.is_mutable
