"""The part of a step that is being restored."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from weightport.core import trees
from weightport.frameworks import Template
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.extras import Extras
from weightport.training.objects import joined
from weightport.training.records import Record
from weightport.transfer.preparing import prepare

_KEY_ALGORITHMS = {"fry": "threefry2x32", "urbg": "unsafe_rbg"}  # Where JAX's tag is not the name.


@dataclass(frozen=True)
class Saved:
    """The part of a step's state that is to be restored, under the names that the template has."""

    checkpoint: Checkpoint
    kinds: Mapping[str, str]
    local: frozenset[str]
    subtree: str
    is_renamed: bool

    @classmethod
    def of(cls, state: Checkpoint, record: Record, subtree: str, recipe: Any, params: Any) -> "Saved":
        part = below(state, subtree)
        if (plan := prepare(part, recipe=recipe, params=params).plan) is not None:
            plan.require_accepted()
            part = _with_untaken_extras(plan, part)
        kinds = {inner: kind for name, kind in record.kinds.items() if (inner := within(name, subtree)) is not None}
        local = frozenset(inner for name in record.local if (inner := within(name, subtree)) is not None)
        return cls(part, kinds, local, subtree, recipe is not None)

    def leaves(self) -> dict[str, Any]:
        """The tensors and the other values, by name."""
        extras = self.checkpoint.extras if self.checkpoint or self.checkpoint.extras else {"": {}}
        values = {
            joined(name, inner): leaf for name in extras for inner, (_, leaf) in trees.flatten(extras[name]).items()
        }
        return {**self.checkpoint.tensors, **values}


def _with_untaken_extras(plan: Any, source: Checkpoint) -> Checkpoint:
    """A recipe's output, and the counters and settings that its rules pass over."""
    made = plan.checkpoint
    taken = {origin for name in made.extras for origin in plan.sources.get(name, ())}
    extras = {name: value for name, value in source.extras.items() if name not in taken and name not in made}
    paths = source.paths and made.paths and {**source.paths, **made.paths}
    return replace(made, extras=Extras(extras | made.extras), paths=paths)


def within(name: str, prefix: str) -> str | None:
    return name[len(prefix) :].removeprefix(".") if not prefix or f"{name}.".startswith(f"{prefix}.") else None


def below(checkpoint: Checkpoint, prefix: str) -> Checkpoint:
    if prefix and prefix in checkpoint.extras:
        return Checkpoint.from_tree(checkpoint.extras[prefix], checkpoint.origin)
    return checkpoint.subtree(prefix)


def as_plain_tree(saved: Saved) -> Any:
    """Plain containers of NumPy arrays. PRNG keys are keys again if JAX is imported, and otherwise their bits."""
    tree = saved.checkpoint.tree()
    tags = {name: kind[4:-1] for name, kind in saved.kinds.items() if kind.startswith("key<")}
    if not tags or (jax := sys.modules.get("jax")) is None:
        return tree
    template = Template(tree)
    return template.put(
        {
            name: jax.random.wrap_key_data(template.slots[name].array, impl=_KEY_ALGORITHMS.get(tag, tag))
            for name, tag in tags.items()
            if name in template.slots
        }
    )
