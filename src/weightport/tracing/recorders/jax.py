"""What the recorders of JAX libraries share: getting values out of transformed code.

The run goes with `jit` turned off. A warm cache then hides nothing, no buffer is donated, no callback is compiled
into the user's functions, and `scan` is a Python loop. What is left is `vmap`, `grad` and `checkpoint`.
"""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.custom_batching import custom_vmap
from jax.extend.core import get_opaque_trace_state

from weightport.tracing.recorders.base import Invocation, Tap
from weightport.tracing.recording import Recording, Site
from weightport.tracing.traces import TraceError
from weightport.tracing.values import regrouped, with_arrays

# `jax.checkpoint` caches the code that it stages, callbacks included, so those must look up the current run.
_recordings: list[Recording] = []


class JaxTap(Tap):
    @contextmanager
    def running_eagerly(self) -> Iterator[None]:
        self._untransformed = get_opaque_trace_state()
        _recordings.append(self.recording)
        try:
            with jax.disable_jit():
                yield
        finally:
            jax.effects_barrier()
            _recordings.pop()

    def is_array(self, value: Any) -> bool:
        return super().is_array(value) and not _is_random_key(value)

    def admit(self, invocation: Invocation) -> Invocation:
        found = self.arrays_in((invocation.args, invocation.kwargs))
        on_device = {name: jax.numpy.asarray(array) for name, array in found.items() if isinstance(array, np.ndarray)}
        args, kwargs = with_arrays((invocation.args, invocation.kwargs), on_device)
        return replace(invocation, args=args, kwargs=kwargs)

    def send(self, event: Callable[..., object], site: Site, *groups: Mapping[str, Any]) -> None:
        if get_opaque_trace_state() == self._untransformed:
            event(self.recording, site, *groups)
            return
        if _is_flax_probing():
            return
        mesh = jax.sharding.get_abstract_mesh()
        if mesh.manual_axes and mesh.size > 1:
            raise TraceError(
                f"The module {site.path!r} runs inside `pmap` or `shard_map`, where each device sees only a part of "
                "its arrays. Trace a run on one device, or use `vmap` or sharded inputs."
            )
        names = [list(group) for group in groups]  # The callback outlives the tracers, and must not hold them.

        def receive(arrays: list[Any]) -> None:
            if _recordings:
                event(_recordings[-1], site, *regrouped(names, arrays))

        _deliver(receive, jax.lax.stop_gradient([array for group in groups for array in group.values()]))


def _deliver(receive: Callable[[Any], None], arrays: Any) -> None:
    """Hand over the arrays' values when they exist, with mapped axes first.

    On its own, a callback under `vmap` would run once for each element.
    """

    @custom_vmap
    def tap(values: Any) -> None:
        jax.debug.callback(receive, values, ordered=True)

    @tap.def_vmap
    def mapped(size: int, batched: Any, values: Any) -> tuple[None, None]:
        return tap(values), None

    tap(arrays)


def _is_flax_probing() -> bool:
    """Linen's scan first stages its body without running it, and newer versions refuse a callback there."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(
        frame.f_globals.get("__name__") == "flax.core.axes_scan" and frame.f_locals.get("init_mode") for frame in frames
    )


def _is_random_key(array: Any) -> bool:
    is_raw_key = array.dtype == np.uint32 and array.shape[-1:] == (2,)
    return is_raw_key or (isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))
