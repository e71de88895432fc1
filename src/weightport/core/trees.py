"""The one tree flattener, and its inverse.

A path is the keys that lead from a tree's root to a leaf; the leaf's name is its path joined with dots.
"""

from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import lru_cache
from operator import methodcaller
from typing import Any

from weightport.core.errors import FormatError
from weightport.core.limits import MAX_DEPTH, MAX_TREE_NODES, check_limit

TreePath = tuple[Hashable, ...]
Children = Callable[[Any], Iterable[tuple[Hashable, Any]] | None]


class ListIndex(int):
    """A position in a list, which a plain integer key in a dict is not."""


class TupleIndex(int):
    """A position in a tuple."""


def plain_children(node: Any) -> Iterable[tuple[Hashable, Any]] | None:
    """The keyed children of a mapping, list or tuple; None for anything else."""
    kind: type = type(node)
    keyed = _keying(kind)
    return keyed and keyed(node)


@lru_cache(maxsize=1024)  # A tree has many leaves of few classes, and asking `Mapping` about each is slow.
def _keying(kind: type) -> Children | None:
    if issubclass(kind, list):
        return lambda node: zip(map(ListIndex, range(len(node))), node, strict=True)
    if issubclass(kind, tuple):
        return lambda node: zip(getattr(node, "_fields", None) or map(TupleIndex, range(len(node))), node, strict=True)
    return methodcaller("items") if issubclass(kind, Mapping) else None


def name_of(path: TreePath) -> str:
    return ".".join(map(str, path))


def flatten(tree: Any, children: Children = plain_children, where: str = "the tree") -> dict[str, tuple[TreePath, Any]]:
    """Each leaf with its path, by name. A node is a leaf where `children` gives None or nothing."""
    leaves: dict[str, tuple[TreePath, Any]] = {}
    visited = 0

    def visit(node: Any, path: TreePath, name: str) -> None:
        nonlocal visited
        before = visited = visited + 1
        if (below := children(node)) is not None:
            check_limit(len(path), MAX_DEPTH, "levels of nesting", where)
            check_limit(visited, MAX_TREE_NODES, "values", where)
            prefix = f"{name}." if path else ""
            for key, child in below:
                visit(child, (*path, key), f"{prefix}{key}")  # noqa: F821
        if visited > before:
            return
        if name in leaves:
            raise FormatError(
                f"{where}: the paths {list(leaves[name][0])} and {list(path)} both have the name {name!r}. Rename one."
            )
        leaves[name] = (path, node)

    try:
        visit(tree, (), "")
    finally:
        del visit  # It refers to itself, and would keep every leaf alive until the next collection of cycles.
    return leaves


class _Branch(dict[Hashable, Any]):
    """A container under construction, told apart from a leaf that is a dict."""


def unflatten(leaves: Iterable[tuple[TreePath, Any]]) -> Any:
    """The plain dicts, lists and tuples that hold these leaves at these paths."""
    root = _Branch()
    for path, leaf in leaves:
        if not path:
            return leaf
        node = root
        for key in path[:-1]:
            node = node[key] if key in node else node.setdefault(key, _Branch())
        node[path[-1]] = leaf
    return _finish(root)


def _finish(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    kinds = set(map(type, node))
    if kinds in ({ListIndex}, {TupleIndex}) and all(i in node for i in range(len(node))):
        items = [_finish(node[i]) for i in range(len(node))]
        return items if ListIndex in kinds else tuple(items)
    return {int(key) if isinstance(key, ListIndex | TupleIndex) else key: _finish(child) for key, child in node.items()}


def split_names(names: Iterable[str]) -> dict[str, TreePath]:
    """Paths for names that came without any: one level a segment, except below a name that is a leaf itself."""
    paths: dict[str, TreePath] = dict.fromkeys(names, ())
    for name in paths:
        segments = name.split(".", MAX_DEPTH - 1)
        depth = next((i for i in range(1, len(segments)) if ".".join(segments[:i]) in paths), len(segments))
        if name or len(paths) > 1:
            paths[name] = (*segments[: depth - 1], ".".join(segments[depth - 1 :]))
    return paths
