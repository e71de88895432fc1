"""Records the Haiku modules that a tree of parameters is applied to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import haiku as hk

from weightport import frameworks
from weightport.tracing.recorders.applied import Application, ApplyRecorder
from weightport.tracing.recorders.base import Invocation, is_traced_method


class HaikuRecorder(ApplyRecorder):
    framework = "haiku"

    @contextmanager
    def watch(self, model: Any) -> Iterator[Any]:
        # Each `apply` has a frame of its own, and so has each step of a layer stack.
        self._frames: dict[int, tuple[Application | None, dict[str, Any]]] = {}
        with hk.intercept_methods(self._intercept):
            yield model

    def changed_weights(self, invocation: Invocation) -> Mapping[str, Any]:
        _, sliced = self._frame(invocation.module)
        return {name: sliced[name] for name in invocation.place.holdings.values() if name in sliced}

    def _intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, name = context.module, context.method_name
        is_own = hasattr(module, "module_name") and type(module).__name__ != "LiftingModule"
        if hk.running_init() or not is_own or not is_traced_method(module, name):
            return method(*args, **kwargs)
        application, _ = self._frame(module)
        if application is None:
            return method(*args, **kwargs)
        place, declared = application.place(module.module_name), getattr(context.orig_class, name)
        return self.observe(Invocation(module, place, name, declared, method, args, kwargs))

    def _frame(self, module: Any) -> tuple[Application | None, dict[str, Any]]:
        frame = module._creation_frame_id
        if frame not in self._frames:
            trees = {"params": hk.get_params(), "state": hk.get_initial_state()}
            variables = {collection: frameworks.arrays(tree) for collection, tree in trees.items()}
            application = self.application(variables)
            self._frames[frame] = application, {} if application is None else self.sliced(application, variables)
        return self._frames[frame]
