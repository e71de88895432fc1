"""Objects that keep their state to themselves: optimizers, schedulers, data loaders and random generators."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from weightport import frameworks
from weightport.core.errors import LoadError
from weightport.frameworks import Template
from weightport.frameworks.walking import is_in_mutable_module
from weightport.tensors.tensor import Tensor


@dataclass(frozen=True)
class Place:
    """Where an object is in a state."""

    name: str
    template: Template
    """The whole state."""
    kinds: Mapping[str, str]
    subtree: str = ""
    """Which part of the saved state `template` stands for."""
    is_renamed: bool = False
    """Whether the saved names went through a recipe."""


Opening = tuple[Any, Callable[[Any], Any]]
"""A tree to fill, and the function that hands the filled tree to the object and returns the object."""


class Holder:
    """How the objects of some class give and take their state. This one is for `state_dict` and `load_state_dict`."""

    has_one_library = False
    """Whether the holder knows which library its arrays belong to, so that a step need not say."""

    def get(self, value: Any, place: Place) -> Any:
        return value.state_dict()

    def set(self, value: Any, tree: Any) -> None:
        value.load_state_dict(tree)

    def kind(self, value: Any) -> str | None:
        """What the object must be to take a saved state, where it would not notice by itself."""
        return None

    def open(self, value: Any, saved: Any, place: Place) -> Opening:
        """Prepare to restore `saved`, a tree of lazy tensors. Nothing is changed yet."""

        def close(filled: Any) -> Any:
            self.set(value, filled)
            return value

        return self.like(value, saved, place), close

    def like(self, value: Any, saved: Any, place: Place) -> Any:
        current = self.get(value, place)
        # A state may grow as the object is used. While it has not, its own containers and devices are the best guide.
        if _outline(current) == _outline(saved):
            return frameworks.copy(current)
        return blanked(saved, lambda name: place.kinds.get(joined(place.name, name), "numpy"))


class _MlxOptimizer(Holder):
    has_one_library = True

    def get(self, value: Any, place: Place) -> Any:
        return value.state

    def set(self, value: Any, tree: Any) -> None:
        value.state = tree

    def kind(self, value: Any) -> str:
        return type(value).__name__

    def like(self, value: Any, saved: Any, place: Place) -> Any:
        if all(optimizer._initialized for optimizer in getattr(value, "optimizers", [value])):
            return value.state
        if place.is_renamed:
            raise LoadError(
                f"{place.name!r} has no state yet to check the recipe's names against. "
                "Call its `init(model.trainable_parameters())` first."
            )
        return blanked(saved, lambda _: "mlx")


class _MlxRandomState(Holder):
    def get(self, value: Any, place: Place) -> Any:
        high, low = value[0].tolist()
        return high << 32 | low

    def set(self, value: Any, tree: Any) -> None:
        sys.modules["mlx.core"].random.seed(tree)  # The state is a key, and a seed's two halves are its words.


class _TorchScheduler(Holder):
    def kind(self, value: Any) -> str:
        return type(value).__name__


class _TorchGenerator(Holder):
    def get(self, value: Any, place: Place) -> Any:
        return value.get_state()

    def set(self, value: Any, tree: Any) -> None:
        value.set_state(tree)

    def kind(self, value: Any) -> str:
        return f"a {value.device.type} Generator"


class _NumpyGenerator(Holder):
    def get(self, value: Any, place: Place) -> Any:
        return value.bit_generator.state

    def set(self, value: Any, tree: Any) -> None:
        value.bit_generator.state = tree

    def kind(self, value: Any) -> str:
        return type(value.bit_generator).__name__


class _RandomState(Holder):
    def get(self, value: Any, place: Place) -> Any:
        return value.get_state(legacy=False)

    def set(self, value: Any, tree: Any) -> None:
        value.set_state(tree)


class _PythonRandom(Holder):
    def get(self, value: Any, place: Place) -> Any:
        return value.getstate()

    def set(self, value: Any, tree: Any) -> None:
        value.setstate(tree)


def _torch_optimizer() -> Holder:
    from weightport.training.torch_optimizers import TorchOptimizer

    return TorchOptimizer()


# The class, as its module and name, and its holder.
_CLASSES: tuple[tuple[str, str, Callable[[], Holder]], ...] = (
    ("torch.optim", "Optimizer", _torch_optimizer),
    ("torch.optim.lr_scheduler", "LRScheduler", _TorchScheduler),
    ("torch", "Generator", _TorchGenerator),
    ("mlx.optimizers", "Optimizer", _MlxOptimizer),
    ("mlx.core.random", "_RandomState", _MlxRandomState),
    ("numpy.random", "Generator", _NumpyGenerator),
    ("numpy.random", "RandomState", _RandomState),
    ("random", "Random", _PythonRandom),
)


def holders(template: Template) -> dict[str, tuple[Any, Holder]]:
    """The objects among a state's leaves, each with its holder."""
    return {
        name: (value, holder)
        for name, value in (template.values | template.settings).items()
        if not isinstance(value, int | float | str | None)
        and not is_in_mutable_module(template.leaves[name][1])
        and (holder := _holder(value))
    }


def _holder(value: Any) -> Holder | None:
    for module, name, make in _CLASSES:
        if (base := getattr(sys.modules.get(module), name, None)) and isinstance(value, base):
            return make()
    return Holder() if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict") else None


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def blanked(saved: Any, library_of: Callable[[str], str]) -> Any:
    """A tree of lazy tensors as a template for arrays of the libraries that their names are given."""
    template = Template(saved)
    return template.put({name: blank(slot.array, library_of(name)) for name, slot in template.slots.items()})


def blank(tensor: Tensor, library: str) -> Any:
    """An array that takes no memory, of a library that the user has imported. The tensor itself stands for NumPy."""
    if library == "torch" and (torch := sys.modules.get("torch")):
        return torch.empty(tensor.shape, dtype=getattr(torch, tensor.type.name), device="meta")
    if library == "mlx" and (mx := sys.modules.get("mlx.core")):
        return mx.zeros(tensor.shape, mx.bool_ if tensor.type.kind == "bool" else getattr(mx, tensor.type.name))
    if library == "jax" and (jax := sys.modules.get("jax")):
        return jax.ShapeDtypeStruct(tensor.shape, tensor.dtype)
    return tensor


def _outline(tree: Any) -> dict[str, Any]:
    template = Template(tree)
    return dict.fromkeys(template.leaves) | {name: (slot.shape, slot.type) for name, slot in template.slots.items()}
