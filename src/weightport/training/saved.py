"""The part of a step that is being restored, and templates for what the user's own has no place for."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from weightport.core import trees
from weightport.frameworks import Template
from weightport.sources.step_records import Record
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.extras import Extras
from weightport.tensors.tensor import Tensor
from weightport.transfer.preparing import prepare

_KEY_ALGORITHMS = {"key<fry>": "threefry2x32", "key<urbg>": "unsafe_rbg"}  # Where JAX's tag is not the name.


@dataclass(frozen=True)
class Saved:
    """The part of a step's state that is to be restored, under the names that the template has."""

    checkpoint: Checkpoint
    kinds: Mapping[str, str]
    library: str
    local: frozenset[str]
    subtree: str
    is_renamed: bool
    """Whether it went through a recipe."""

    @classmethod
    def of(cls, state: Checkpoint, record: Record, subtree: str, recipe: Any, params: Any) -> "Saved":
        part = _below(state, subtree)
        if (plan := prepare(part, recipe=recipe, params=params).plan) is not None:
            plan.require_accepted()
            part = _with_untaken_extras(plan, part)
        kinds = {inner: kind for name, kind in record.kinds.items() if (inner := within(name, subtree)) is not None}
        local = frozenset(inner for name in record.local if (inner := within(name, subtree)) is not None)
        return cls(part, kinds, record.library, local, subtree, recipe is not None)

    @cached_property
    def leaves(self) -> dict[str, Any]:
        """The tensors and the other values, by name."""
        extras = self.checkpoint.extras if self.checkpoint or self.checkpoint.extras else {"": {}}
        values = {
            joined(name, inner): leaf for name in extras for inner, (_, leaf) in trees.flatten(extras[name]).items()
        }
        return {**self.checkpoint.tensors, **values}

    def has(self, name: str) -> bool:
        """Whether anything was saved at or below a name."""
        return any(within(leaf, name) is not None for leaf in self.leaves)

    def key_kind(self, name: str) -> str | None:
        """The dtype of a typed PRNG key, such as `key<rbg>`; None for any other leaf."""
        kind = self.kinds.get(name, "")
        return kind if kind.startswith("key<") else None

    def lazy_tree(self, name: str) -> Any:
        return _below(self.checkpoint, name).tree(lazy=True)

    def placeholders(self, name: str) -> Any:
        """A template for what was saved at a name, whose arrays are of the libraries that they were saved from."""
        return with_placeholders(self.lazy_tree(name), lambda inner: self.kinds.get(joined(name, inner), self.library))

    def plain_tree(self) -> Any:
        """Plain containers of NumPy arrays. PRNG keys are keys again if JAX is imported, and otherwise their bits."""
        tree = self.checkpoint.tree()
        keys = {name: kind for name in self.kinds if name in self.checkpoint and (kind := self.key_kind(name))}
        if not keys or "jax" not in sys.modules:
            return tree
        template = Template(tree)
        return template.put({name: _as_key(kind, template.slots[name].array) for name, kind in keys.items()})


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def within(name: str, prefix: str) -> str | None:
    """The rest of a name that is `prefix` or lies below it."""
    return name[len(prefix) :].removeprefix(".") if not prefix or f"{name}.".startswith(f"{prefix}.") else None


def with_placeholders(tree: Any, kind_of: Callable[[str], str]) -> Any:
    """A tree of lazy tensors as a template. `kind_of` gives each name's library, or its dtype if it is a PRNG key."""
    template = Template(tree)
    return template.put({name: placeholder(slot.array, kind_of(name)) for name, slot in template.slots.items()})


def placeholder(tensor: Tensor, kind: str) -> Any:
    """An array that takes no memory, of a library that the user has imported. The tensor itself stands for NumPy."""
    if kind == "torch" and (torch := sys.modules.get("torch")):
        return torch.empty(tensor.shape, dtype=getattr(torch, tensor.type.name), device="meta")
    if kind == "mlx" and (mx := sys.modules.get("mlx.core")):
        return mx.zeros(tensor.shape, mx.bool_ if tensor.type.kind == "bool" else getattr(mx, tensor.type.name))
    if kind.startswith(("jax", "key<")) and (jax := sys.modules.get("jax")):
        bits = jax.ShapeDtypeStruct(tensor.shape, tensor.dtype)
        return bits if kind == "jax" else jax.eval_shape(partial(_as_key, kind), bits)
    return tensor


def _as_key(kind: str, bits: Any) -> Any:
    algorithm = _KEY_ALGORITHMS.get(kind, kind.removeprefix("key<").removesuffix(">"))
    return sys.modules["jax"].random.wrap_key_data(bits, impl=algorithm)


def _below(checkpoint: Checkpoint, prefix: str) -> Checkpoint:
    if prefix and prefix in checkpoint.extras:
        return Checkpoint.from_tree(checkpoint.extras[prefix], checkpoint.origin)
    return checkpoint.subtree(prefix)


def _with_untaken_extras(plan: Any, source: Checkpoint) -> Checkpoint:
    """A recipe's output, and the counters and settings that its rules pass over."""
    made = plan.checkpoint
    taken = {origin for name in made.extras for origin in plan.sources.get(name, ())}
    extras = {name: value for name, value in source.extras.items() if name not in taken and name not in made}
    paths = source.paths and made.paths and {**source.paths, **made.paths}
    return replace(made, extras=Extras(extras | made.extras), paths=paths)
