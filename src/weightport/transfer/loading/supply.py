"""What a source has to offer a model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from weightport.frameworks.conventions import Layer
from weightport.frameworks.conventions.layers import recorded
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.tensor import Tensor

if TYPE_CHECKING:
    from weightport.recipes import Plan

Made = Mapping[str, tuple[Tensor, Sequence[str]]]
"""New tensors, each with the names of those that it is made from."""


@dataclass(frozen=True)
class Supply:
    """Tensors on their way to a model's names. They remember which of the source's they are made from."""

    checkpoint: Checkpoint
    tensors: Mapping[str, Tensor]
    layers: Mapping[str, Layer] = field(default_factory=dict)
    ancestry: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Names in the source, for the tensors that have changed theirs. An initialized tensor has none."""
    unused: Sequence[str] = ()
    """Names in the source for which no place was found."""
    dropped: Sequence[str] = ()
    plan: "Plan | None" = None
    advice: str = ""
    """What might help if the tensors do not fit."""

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Supply":
        return cls(checkpoint, checkpoint.tensors)

    @classmethod
    def of_plan(cls, plan: "Plan") -> "Supply":
        result, report = plan.checkpoint, plan.report
        return cls(result, result.tensors, {}, plan.sources, report.unused, report.dropped, plan)

    @property
    def origin(self) -> str:
        return self.checkpoint.origin

    def with_layers_of(self, source: Checkpoint) -> "Supply":
        """With what the source records about the layers of those tensors that have at most been renamed."""
        known = recorded(self.checkpoint)  # By name: tied weights are one tensor in layers of different kinds.
        unchanged = set(map(id, source.values())) if known else ()
        return replace(self, layers={name: known[name] for name in known if id(self.tensors.get(name)) in unchanged})

    def sources(self, names: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(source for name in names for source in self.ancestry.get(name, (name,))))

    def remade(self, made: Made, *, unused: Iterable[str] = (), dropped: Iterable[str] = ()) -> "Supply":
        """A supply of these tensors alone."""
        return replace(
            self,
            tensors={name: tensor for name, (tensor, _) in made.items()},
            layers={name: self.layers[old[0]] for name, (_, old) in made.items() if old and old[0] in self.layers},
            ancestry={name: self.sources(old) for name, (_, old) in made.items()},
            unused=[*self.unused, *self.sources(unused)],
            dropped=[*self.dropped, *self.sources(dropped)],
        )

    def changed(self, made: Made) -> "Supply":
        """With these tensors in place of those that they are made from."""
        if not made:
            return self
        taken = {name for _, old in made.values() for name in old}
        kept = {name: (tensor, (name,)) for name, tensor in self.tensors.items() if name not in taken}
        return self.remade({**kept, **made}, unused=[name for name in made if name in kept])

    def without(self, names: Sequence[str]) -> "Supply":
        """With these tensors dropped."""
        if not names:
            return self
        gone = set(names)
        kept = {name: tensor for name, tensor in self.tensors.items() if name not in gone}
        return replace(self, tensors=kept, dropped=[*self.dropped, *self.sources(names)])

    def renamed(self, old_names: Mapping[str, str]) -> "Supply":
        return self.changed({new: (self.tensors[old], (old,)) for new, old in old_names.items() if old in self.tensors})
