"""Records Equinox modules."""

from __future__ import annotations

from typing import Any

import equinox as eqx
import jax
import numpy as np

from weightport.tracing.recorders.tagged import Tag, TaggingRecorder


class EquinoxRecorder(TaggingRecorder):
    framework = "equinox"
    base = eqx.Module
    # Besides its fields, a module keeps only what `functools.wraps` sets when it is flattened.
    tag_attribute = "__doc__"

    def copy(self, model: Any) -> Any:
        # `jit`, which is turned off, would have put NumPy weights on the device.
        return jax.tree.map(lambda leaf: jax.numpy.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf, model)

    def attach(self, module: Any, tag: Tag) -> None:
        cls = type(module)
        # Any of the set that is absent would come back from a transform as a sentinel.
        wrapped = {"__module__": cls.__module__, "__name__": cls.__name__, "__qualname__": cls.__qualname__}
        vars(module).update(wrapped, __annotations__=None)
        super().attach(module, tag)

    def is_opaque(self, value: Any) -> bool:
        # A module that is no part of the model may be a mere container of results.
        return isinstance(value, eqx.nn.State) or (isinstance(value, eqx.Module) and self.locate(value) is not None)
