"""Records Keras layers."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import keras
from keras.src.backend.common.global_state import get_global_attribute

from weightport import frameworks
from weightport.tracing.recorders.base import Invocation, Recorder, Tap
from weightport.tracing.recording import Recording

_TAPS = {"jax": "JaxTap", "torch": "TorchTap"}


class KerasRecorder(Recorder):
    framework = "keras"
    main_method = "call"

    def __init__(self, recording: Recording, weights: Mapping[str, Any]) -> None:
        backend = keras.backend.backend()
        self.tap_type = getattr(import_module(f"{__package__}.{backend}"), _TAPS[backend]) if backend in _TAPS else Tap
        super().__init__(recording, weights)

    @contextmanager
    def watch(self, model: Any) -> Iterator[Any]:
        layers = list(frameworks.modules(model))
        places = self.places(layers)
        with (
            _state_preserved([layer for _, layer in layers]),
            self.patched((layer for _, layer in layers), keras.Layer, lambda layer: places.get(id(layer))),
        ):
            yield model

    def observe(self, invocation: Invocation) -> Any:
        # Building a layer calls it on symbols.
        if any(isinstance(leaf, keras.KerasTensor) for leaf in keras.tree.flatten(invocation.arguments)):
            return invocation.proceed()
        return super().observe(invocation)

    def settings(self, invocation: Invocation) -> Mapping[str, Any]:
        layer = invocation.module
        # The constructor's parameters single out the settings from a layer's many other attributes.
        found = {name: getattr(layer, name, None) for name in inspect.signature(type(layer).__init__).parameters}
        found["activation"] = getattr(found.get("activation"), "__name__", found.get("activation"))
        # Keras hands `training` down to inner layers by itself.
        modes = (outer.arguments.get("training") for outer in reversed(self._stack))
        return found | {"training": next((mode for mode in modes if mode is not None), False)}


@contextmanager
def _state_preserved(layers: list[Any]) -> Iterator[None]:
    """Put back the running statistics and the seeds of dropout."""
    variables = {id(variable): variable for layer in layers for variable in layer.non_trainable_variables}
    if (shared := get_global_attribute("global_seed_generator")) is not None:
        variables[id(shared.state)] = shared.state
    saved = [(variable, keras.ops.copy(variable.value)) for variable in variables.values()]
    try:
        yield
    finally:
        for variable, value in saved:
            variable.assign(value)
