"""The values in a checkpoint that are not tensors."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from weightport.core import trees
from weightport.core.trees import TreePath

_ABSENT = object()


@dataclass(frozen=True)
class Opaque:
    """Stands for an object that a file describes and we never build."""

    kind: str


class Extras(dict[str, Any]):
    """Values by dotted name. A name may also lead into a value: `extras["config.lr"]` is `extras["config"]["lr"]`."""

    @classmethod
    def gather(
        cls, leaves: Mapping[str, tuple[TreePath, Any]], tensors: Collection[str]
    ) -> tuple["Extras", dict[str, TreePath]]:
        """The largest parts of a flattened tree that hold no tensor, and the paths of those and of the tensors."""
        if len(leaves) == len(tensors):
            return cls(), {name: path for name, (path, _) in leaves.items()}
        with_tensors = {path[:depth] for name in tensors for path in [leaves[name][0]] for depth in range(len(path))}
        paths: dict[str, TreePath] = {}
        parts: dict[str, list[tuple[TreePath, Any]]] = {}
        for name, (path, leaf) in leaves.items():
            if name in tensors:
                paths[name] = path
                continue
            depth = next((depth for depth in range(1, len(path)) if path[:depth] not in with_tensors), len(path))
            part = trees.name_of(path[:depth])
            # Keys that hold dots can give a part the name of something else; its leaves' own names are unique.
            if (depth < len(path) and part in leaves) or paths.get(part, path[:depth]) != path[:depth]:
                depth, part = len(path), name
            if path or leaf != {}:
                paths[part] = path[:depth]
                parts.setdefault(part, []).append((path[depth:], leaf))
        return cls({name: trees.unflatten(members) for name, members in parts.items()}), paths

    def __missing__(self, name: str) -> Any:
        value = self.get(name, _ABSENT)
        if value is _ABSENT:
            raise KeyError(name)
        return value

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.get(name, _ABSENT) is not _ABSENT

    def get(self, name: str, default: Any = None) -> Any:
        return lookup(self, name, default)


def lookup(tree: Any, name: str, default: Any = None) -> Any:
    """The value at a dotted name in plain containers, whose keys may hold dots themselves."""
    for key, child in trees.plain_children(tree) or ():
        if name == str(key):
            return child
        if name.startswith(f"{key}.") and (found := lookup(child, name[len(str(key)) + 1 :], _ABSENT)) is not _ABSENT:
            return found
    return default
