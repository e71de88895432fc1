"""A read-only mapping of dotted names to lazy tensors."""

from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Sequence, ValuesView
from dataclasses import dataclass, field, replace
from typing import Any, Self

from weightport.core import trees
from weightport.core.arguments import require_type
from weightport.core.errors import MissingTensorError, StorageError
from weightport.core.limits import MAX_TENSORS, check_limit
from weightport.core.names import closest
from weightport.core.trees import TreePath
from weightport.storage.locations import Location
from weightport.tensors import records
from weightport.tensors.extras import Extras
from weightport.tensors.reader import Reader
from weightport.tensors.reading import read_arrays
from weightport.tensors.tensor import Tensor

# The metadata key that says whose layouts the tensors have: "torch", "mlx", "linen" and so on.
CONVENTION_KEY = "weightport.convention"


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint(Mapping[str, Tensor]):
    """Named tensors from a file, a folder, a hub or a live model. Use it in a `with` block to close its files."""

    tensors: Mapping[str, Tensor]
    format: str = "memory"
    metadata: Mapping[str, str] = field(default_factory=dict)
    extras: Extras = field(default_factory=Extras)
    """The values that are not tensors, by dotted name."""
    paths: Mapping[str, TreePath] | None = None
    """The true path of every tensor and extra, if the source was a tree."""
    origin: str = "the checkpoint"
    """Where it came from, for messages."""
    folder: Location | None = None
    """Where to look for a `config.json`."""
    closers: Sequence[Callable[[], object]] = ()

    @classmethod
    def from_tree(
        cls, tree: Any, origin: str = "the tree", children: trees.Children = trees.plain_children, **details: Any
    ) -> Self:
        """Name the Tensors in a tree. Each largest part that holds none becomes one extra."""
        leaves = trees.flatten(tree, children, origin)
        tensors = {name: leaf for name, (_, leaf) in leaves.items() if isinstance(leaf, Tensor)}
        check_limit(len(tensors), MAX_TENSORS, "tensors", origin)
        extras, paths = Extras.gather(leaves, tensors)
        return cls(tensors, extras=extras, paths=paths, origin=origin, **details)

    def __getitem__(self, name: str) -> Tensor:
        try:
            return self.tensors[name]
        except KeyError:
            raise self._missing("tensor", name) from None

    def _missing(self, what: str, name: str) -> MissingTensorError:
        near = closest(str(name), self.tensors)
        advice = f"Did you mean {near!r}?" if near else "`weightport inspect` lists its names."
        return MissingTensorError(f"{self.origin} has no {what} {name!r}. {advice}")

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    def __contains__(self, name: object) -> bool:
        return name in self.tensors

    def get(self, name: str, default: Any = None) -> Any:
        return self.tensors.get(name, default)

    def keys(self) -> KeysView[str]:
        return self.tensors.keys()

    def values(self) -> ValuesView[Tensor]:
        return self.tensors.values()

    def items(self) -> ItemsView[str, Tensor]:
        return self.tensors.items()

    def __repr__(self) -> str:
        return f"<Checkpoint {self.origin}: {len(self):,} tensors, {self.format}>"

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.values())

    def arrays(self) -> dict[str, Any]:
        """Read every tensor into a NumPy array; faster than one by one."""
        return dict(zip(self, read_arrays(list(self.values())), strict=True))

    def tree(self, *, lazy: bool = False) -> Any:
        """The stored tree in plain containers, with extras in place and NumPy arrays (if `lazy`, Tensors) as leaves.

        A flat file has one level of dicts for each segment of its names.
        """
        leaves = {**(self.tensors if lazy else self.arrays()), **self.extras}
        paths = trees.split_names(leaves) if self.paths is None else self.paths
        return trees.unflatten((path, leaves[name]) for name, path in paths.items() if name in leaves)

    def subtree(self, prefix: str) -> "Checkpoint":
        """What lies under `prefix`, with the prefix taken off its names."""
        require_type(prefix, str, "A subtree's prefix", 'a dotted name such as "model.encoder"')
        prefix = prefix.removesuffix(".")
        if not prefix:
            return self
        start = f"{prefix}."

        def below(named: Mapping[str, Any]) -> dict[str, Any]:
            return {name[len(start) :]: value for name, value in named.items() if name.startswith(start)}

        tensors, extras = below(self.tensors), Extras(below(self.extras))
        metadata = records.with_layers_renamed(self.metadata, lambda name: below({name: None}))
        metadata = records.without_undo_notes(metadata)
        if not tensors and prefix in self.tensors:
            return replace(self, tensors={"": self[prefix]}, metadata=metadata, extras=Extras(), paths=None)
        if not tensors and not extras:
            raise self._missing("tensors under", prefix)
        paths = self.paths and {name: _after(path, len(start)) for name, path in below(self.paths).items()}
        return replace(self, tensors=tensors, metadata=metadata, extras=extras, paths=paths)

    def reader(self) -> Reader:
        """A way to take tensors one by one and learn which are left, for loaders written by hand."""
        return Reader(self.tensors, self.origin)

    def config(self) -> Any:
        """The `config.json` beside the source (or `params.json`, as Meta and Mistral call it), or None."""
        if self.folder is None:
            return None
        candidates = map(self.folder.child, ("config.json", "params.json"))
        try:
            found = next((candidate for candidate in candidates if candidate.is_file()), None)
        except StorageError:  # An address that is signed for one file opens no other.
            return None
        return None if found is None else found.read_json()

    def close(self) -> None:
        for close in self.closers:
            close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _after(path: TreePath, length: int) -> TreePath:
    """What is left of a path after the first `length` characters of its name."""
    while length > len(str(path[0])):
        length, path = length - len(str(path[0])) - 1, path[1:]
    return (str(path[0])[length:], *path[1:]) if length else path
