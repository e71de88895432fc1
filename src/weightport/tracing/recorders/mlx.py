"""Records MLX modules."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx
from mlx import nn

from weightport import frameworks
from weightport.tracing.recorders.base import Invocation, Recorder, Tap
from weightport.tracing.recorders.state import preserved
from weightport.tracing.recording import Site
from weightport.tracing.values import regrouped, with_arrays


class MlxTap(Tap):
    @contextmanager
    def running_eagerly(self) -> Iterator[None]:
        high, low = mx.random.state[0].tolist()
        with ExitStack() as undo:
            undo.callback(mx.random.seed, high << 32 | low)
            if _compiles():
                undo.callback(mx.enable_compile)
            mx.disable_compile()
            yield

    def record(self, site: Site, invocation: Invocation, changed_weights: Mapping[str, Any]) -> Any:
        inputs = self.arrays_in(invocation.arguments)
        # Inside `vmap` values arrive only at its end, so the run must get there.
        if not has_values(list(inputs.values())):
            self.recording.limit = None
        # A new handle keeps its value when the module updates its input in place.
        inputs = {name: mx.array(array) for name, array in inputs.items()}
        visit = self.recording.enter(site, {} if self.recording.limit is None else inputs, {})
        result = invocation.proceed()
        self.recording.leave(site, {})
        if not visit.kept:
            return result
        groups = inputs, self.arrays_in(result)

        def receive(arrays: Sequence[Any]) -> None:
            visit.inputs, visit.outputs = map(self.recording.copy, regrouped(groups, arrays))

        arrays = [array for group in groups for array in group.values()]
        tapped = _deliver(receive, arrays)
        return result if tapped is arrays else with_arrays(result, regrouped(groups, tapped)[1])


class MlxRecorder(Recorder):
    framework = "mlx"
    tap_type = MlxTap

    @contextmanager
    def watch(self, model: Any) -> Iterator[Any]:
        named = list(frameworks.modules(model))
        modules, places = [module for _, module in named], self.places(named)
        with (
            preserved([*modules, *map(vars, modules)]),
            self.patched(modules, nn.Module, lambda module: places.get(id(module))),
        ):
            _copy_arrays(modules)
            yield model

    def settings(self, invocation: Invocation) -> Mapping[str, Any]:
        module = invocation.module
        # A module keeps its tuples among its items, and dropout keeps the complement of its rate.
        found = {**module, **vars(module), "training": module.training}
        return found | {"p": round(1 - found["_p_1"], 12)} if "_p_1" in found else found


def has_values(arrays: Sequence[Any]) -> bool:
    try:
        mx.eval(arrays)
    except ValueError:
        return False
    return True


def _deliver(receive: Callable[[Sequence[Any]], None], arrays: Sequence[Any]) -> Sequence[Any]:
    """Hand over the arrays' values, now or when they exist. The caller must go on with the arrays returned.

    Inside `mx.vmap` arrays are placeholders. MLX later rebuilds the graph with the real ones, and calls the
    rule of each custom function that it meets there.
    """
    if has_values(arrays):
        receive(arrays)
        return arrays

    @mx.custom_function
    def tap(*placeholders: Any) -> tuple[Any, ...]:
        return placeholders

    @tap.vmap
    def mapped(real: Any, axes: Any) -> tuple[Any, Any]:
        if isinstance(real, mx.array):
            real, axes = (real,), (axes,)
        moved = [a if axis is None else mx.moveaxis(a, axis, 0) for a, axis in zip(real, axes, strict=True)]
        return tuple(_deliver(receive, moved)), tuple(None if axis is None else 0 for axis in axes)

    return tap(*map(mx.array, arrays))


def _compiles() -> bool:
    """MLX has no way to ask, but a compiled function runs its Python only once."""
    runs: list[None] = []

    @mx.compile
    def probe(x: Any) -> Any:
        runs.append(None)
        return x

    probe(mx.array(0))
    probe(mx.array(0))
    return len(runs) == 1


def _copy_arrays(modules: list[Any]) -> None:
    """Give the run new handles, since `+=` on an array changes the handle that it is applied to."""
    copies: dict[int, tuple[Any, Any]] = {}
    for module in modules:
        for key, value in module.items():
            if isinstance(value, mx.array):
                _, module[key] = copies.setdefault(id(value), (value, mx.array(value)))
