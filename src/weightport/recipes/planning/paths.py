"""Where the tensors that a recipe made stand in a tree, which their dotted names alone do not say."""

import re
from collections.abc import Collection, Mapping

from weightport.core import trees


def inherited_paths(
    names: Collection[str], known: Mapping[str, trees.TreePath] | None
) -> dict[str, trees.TreePath] | None:
    """True paths for the new names: where a part of the source's tree is still there, its lists stay lists."""
    if known is None:
        return None
    if all(name in known for name in names):
        return {name: known[name] for name in names}
    keys = {
        trees.name_of(path[: depth + 1]): key
        for path in known.values()
        for depth, key in enumerate(path)
        if type(key) is not str
    }
    if not keys:
        return None
    return {
        name: tuple(keys.get(trees.name_of(path[: depth + 1]), key) for depth, key in enumerate(path))
        for name, path in trees.split_names(names).items()
    }


def paths_with_lists(names: Collection[str]) -> dict[str, trees.TreePath]:
    """Paths in which each segment that is a number is a position in a list."""
    return {
        name: tuple(trees.ListIndex(str(key)) if re.fullmatch("0|[1-9][0-9]{0,8}", str(key)) else key for key in path)
        for name, path in trees.split_names(names).items()
    }
