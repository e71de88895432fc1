"""Records the Flax Linen modules that a tree of variables is applied to."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from flax import linen

from weightport import frameworks
from weightport.tracing.recorders.applied import Application, ApplyRecorder, Variables
from weightport.tracing.recorders.base import Invocation, is_traced_method


class LinenRecorder(ApplyRecorder):
    framework = "linen"

    @contextmanager
    def watch(self, model: Any) -> Iterator[Any]:
        self._applications: list[Application | None] = []
        with linen.intercept_methods(self._intercept):
            yield model

    def is_opaque(self, value: Any) -> bool:
        return isinstance(value, linen.Module)

    def changed_weights(self, invocation: Invocation) -> Mapping[str, Any]:
        application, module = self._applications[-1], invocation.module
        return {} if application is None else self.sliced(application, _variables(module, ".".join(module.path)))

    def _intercept(self, method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module, name = context.module, context.method_name
        if module.scope is None or name == "setup" or module.is_initializing() or not is_traced_method(module, name):
            return method(*args, **kwargs)
        path = ".".join(module.path)
        is_new = not self._applications or not path
        application = self.application(_variables(module, path)) if is_new else self._applications[-1]
        self._applications.append(application)
        try:
            if application is None:
                return method(*args, **kwargs)
            place, declared = application.place(path), context.orig_method.func
            return self.observe(Invocation(module, place, name, declared, method, args, kwargs))
        finally:
            self._applications.pop()


def _variables(module: Any, path: str) -> Variables:
    """The variables of a module and its children, named as if it stood at `path`."""
    return {name: frameworks.arrays({path: tree} if path else tree) for name, tree in module.variables.items()}
