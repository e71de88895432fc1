"""Objects that keep their state to themselves: optimizers, schedulers, data loaders and random generators."""

import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from operator import attrgetter, methodcaller
from types import ModuleType
from typing import Any

from weightport import frameworks
from weightport.core.errors import LoadError
from weightport.core.trees import TreePath, name_of
from weightport.frameworks import Template
from weightport.frameworks.walking import is_in_mutable_module
from weightport.training.keras_optimizers import held_optimizers
from weightport.training.saved import Saved, with_placeholders


@dataclass(frozen=True)
class Restoration:
    """How an object is to be restored. Making one changes nothing."""

    like: Any
    """The tree to fill."""
    finish: Callable[[Any], object]
    """Hands the filled tree to the object."""


class Accessor:
    """How the objects of some class give and take their state. This one is for `state_dict` and `load_state_dict`."""

    knows_library = False
    """Whether it can tell which library its arrays belong to, so that a step need not say."""

    def get(self, value: Any, state: Template) -> Any:
        """The object's state as a tree. `state` is the whole of which the object is a part."""
        return value.state_dict()

    def set(self, value: Any, tree: Any) -> None:
        value.load_state_dict(tree)

    def kind(self, value: Any) -> str | None:
        """What the object must be to take a saved state, where it would not notice by itself."""
        return None

    def restoration(self, value: Any, name: str, state: Template, saved: Saved) -> Restoration:
        return Restoration(self._like(value, name, state, saved), lambda filled: self.set(value, filled))

    def _like(self, value: Any, name: str, state: Template, saved: Saved) -> Any:
        current = self.get(value, state)
        # A state may grow as the object is used. While it has not, its own containers and devices are the best guide.
        if _outline(current) == _outline(saved.lazy_tree(name)):
            return frameworks.copy(current)
        return saved.placeholders(name)


def _outline(tree: Any) -> dict[str, Any]:
    template = Template(tree)
    return dict.fromkeys(template.leaves) | {name: (slot.shape, slot.type) for name, slot in template.slots.items()}


def class_name(value: Any) -> str:
    return type(value).__name__


@dataclass(frozen=True)
class _Functions(Accessor):
    getter: Callable[[Any], Any]
    setter: Callable[[Any, Any], object]
    kind_of: Callable[[Any], str | None] = lambda _: None

    def get(self, value: Any, state: Template) -> Any:
        return self.getter(value)

    def set(self, value: Any, tree: Any) -> None:
        self.setter(value, tree)

    def kind(self, value: Any) -> str | None:
        return self.kind_of(value)


def _methods(getter: str, setter: str, kind_of: Callable[[Any], str | None] = lambda _: None) -> Accessor:
    return _Functions(methodcaller(getter), lambda value, tree: getattr(value, setter)(tree), kind_of)


class _MlxOptimizer(Accessor):
    knows_library = True

    def get(self, value: Any, state: Template) -> Any:
        return value.state

    def set(self, value: Any, tree: Any) -> None:
        value.state = tree

    def kind(self, value: Any) -> str:
        return class_name(value)

    def _like(self, value: Any, name: str, state: Template, saved: Saved) -> Any:
        if all(optimizer._initialized for optimizer in getattr(value, "optimizers", [value])):
            return value.state
        if saved.is_renamed:
            raise LoadError(
                f"{name!r} has no state yet to check the recipe's names against. "
                "Call its `init(model.trainable_parameters())` first."
            )
        return with_placeholders(saved.lazy_tree(name), lambda _: "mlx")


@dataclass(frozen=True)
class _HeldKerasOptimizer(Accessor):
    model: Any
    knows_library = True

    def get(self, value: Any, state: Template) -> Any:
        return {"vars": list(value.variables)}

    def restoration(self, value: Any, name: str, state: Template, saved: Saved) -> Restoration:
        if value is None:  # The model is not to be trained.
            return Restoration(saved.lazy_tree(name), lambda _: None)
        has_trained = saved.has(f"{name}.vars.{len(value.variables)}")
        if has_trained and not value.built and value is self.model.optimizer:
            value.build(self.model.trainable_variables)
        return Restoration(self.get(value, state), lambda _: None)  # Variables are filled in place.


def _mlx_seed(random_state: Any) -> int:
    """The state is a key, whose words are the two halves of the seed that gives it."""
    high, low = random_state[0].tolist()
    return high << 32 | low


def _refill(queue: deque[Any], items: list[Any]) -> None:
    queue.clear()
    queue.extend(items)


_MLX_RANDOM = _Functions(_mlx_seed, lambda _, seed: sys.modules["mlx.core"].random.seed(seed))
_HAIKU_KEYS = _Functions(attrgetter("internal_state"), lambda value, tree: value.replace_internal_state(tree))
_PYTHON_RANDOM = _methods("getstate", "setstate")
_NUMPY_RANDOM = _Functions(methodcaller("get_state", legacy=False), lambda value, tree: value.set_state(tree))
_NUMPY_GENERATOR = _Functions(
    attrgetter("bit_generator.state"),
    lambda value, tree: setattr(value.bit_generator, "state", tree),
    lambda value: class_name(value.bit_generator),
)

# By the module and the name of a class.
_CLASSES: dict[tuple[str, str], Accessor] = {
    ("torch.optim.lr_scheduler", "LRScheduler"): _methods("state_dict", "load_state_dict", class_name),
    ("torch", "Generator"): _methods("get_state", "set_state", lambda value: f"a {value.device.type} Generator"),
    ("mlx.optimizers", "Optimizer"): _MlxOptimizer(),
    ("mlx.core.random", "_RandomState"): _MLX_RANDOM,
    ("haiku", "PRNGSequence"): _HAIKU_KEYS,
    ("numpy.random", "Generator"): _NUMPY_GENERATOR,
    ("numpy.random", "RandomState"): _NUMPY_RANDOM,
    ("random", "Random"): _PYTHON_RANDOM,
    ("collections", "deque"): _Functions(list, _refill),
}
# A module stands for its global generator.
_MODULES = {"random": _PYTHON_RANDOM, "numpy.random": _NUMPY_RANDOM}


def accessors(state: Template) -> dict[str, tuple[TreePath, Any, Accessor]]:
    """The objects in a state, each with its path and its accessor."""
    held = held_optimizers(state).items()
    return {name_of(path): (path, value, _HeldKerasOptimizer(model)) for path, (value, model) in held} | {
        name: (state.leaves[name][0], value, accessor)
        for name, value in (state.values | state.settings).items()
        if not isinstance(value, int | float | str | None)
        and not is_in_mutable_module(state.leaves[name][1])
        and (accessor := _accessor(value))
    }


def _accessor(value: Any) -> Accessor | None:
    if isinstance(value, ModuleType):
        return _MODULES.get(value.__name__)
    if is_instance(value, "torch.optim", "Optimizer"):
        from weightport.training.torch_optimizers import TorchOptimizer

        return TorchOptimizer()
    for (module, name), accessor in _CLASSES.items():
        if is_instance(value, module, name):
            return accessor
    return Accessor() if hasattr(type(value), "state_dict") and hasattr(type(value), "load_state_dict") else None


def is_instance(value: Any, module: str, name: str) -> bool:
    """`isinstance` for a class whose module the user may not have imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
