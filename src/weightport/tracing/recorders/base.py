"""What all recorders share: turning an intercepted method call into a recorded one."""

from __future__ import annotations

import inspect
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property, wraps
from typing import Any

from weightport import frameworks
from weightport.tracing import values
from weightport.tracing.attributes import attributes
from weightport.tracing.ownership import holdings_by_path
from weightport.tracing.recording import Recording, Site


@dataclass(frozen=True)
class Place:
    """Where a module is in the model: its path, and the stored names of the weights beneath it."""

    path: str
    holdings: Mapping[str, str]


Locator = Callable[[Any], Place | None]


@dataclass(frozen=True)
class Invocation:
    """A method of one of the model's modules, about to run."""

    module: Any
    place: Place
    method: str
    """`__call__` for the module's main method, whatever the framework names it."""
    declared: Callable[..., Any]
    """The function whose signature names the arguments."""
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @cached_property
    def arguments(self) -> dict[str, Any]:
        return values.named_arguments(self.declared, self.args, self.kwargs)

    def proceed(self) -> Any:
        return self.function(*self.args, **self.kwargs)


class Tap:
    """Gets values out of the running code of one array library. This one serves any library that is eager."""

    def __init__(self, recording: Recording, is_opaque: Callable[[Any], bool]) -> None:
        self.recording = recording
        self._is_opaque = is_opaque

    def running_eagerly(self) -> AbstractContextManager[None]:
        """Turn off whatever would skip module calls, and put the library's random state back afterwards."""
        return nullcontext()

    def is_array(self, value: Any) -> bool:
        return values.is_array(value)

    def arrays_in(self, value: Any) -> dict[str, Any]:
        return values.arrays_in(value, self.is_array, self._is_opaque)

    def admit(self, invocation: Invocation) -> Invocation:
        """Do to an outermost call's arguments what the compiler that was turned off would have done."""
        return invocation

    def record(self, site: Site, invocation: Invocation, changed_weights: Mapping[str, Any]) -> Any:
        self.send(Recording.enter, site, self.arrays_in(invocation.arguments), changed_weights)
        result = invocation.proceed()
        self.send(Recording.leave, site, self.arrays_in(result))
        return result

    def send(self, event: Callable[..., object], site: Site, *groups: Mapping[str, Any]) -> None:
        """Call a method of the recording once these arrays have values."""
        event(self.recording, site, *groups)


class Recorder(ABC):
    """Watches the modules of one model for one run."""

    framework: str
    tap_type = Tap
    main_method = "__call__"
    """The method that users write and that calling the module runs."""
    expects_calls = True
    """Whether a run that calls none of the model's modules is a mistake."""

    def __init__(self, recording: Recording, weights: Mapping[str, Any]) -> None:
        self.recording = recording
        self.weights = weights
        self.tap = self.tap_type(recording, self.is_opaque)
        self._stack: list[Invocation] = []
        self._thread: int | None = None

    @abstractmethod
    def watch(self, model: Any) -> AbstractContextManager[Any]:
        """Record while the block runs, then undo everything. Gives the model to run, which may be a copy."""

    def is_opaque(self, value: Any) -> bool:
        """Whether an argument is a module or its state, whose arrays are not activations."""
        return values.is_module(value)

    def changed_weights(self, invocation: Invocation) -> Mapping[str, Any]:
        """By stored name, those of the module's weights that a transform may have sliced or replaced."""
        return {}

    def settings(self, invocation: Invocation) -> Mapping[str, Any]:
        return vars(invocation.module)

    def observe(self, invocation: Invocation) -> Any:
        """Run the method, and record it unless it is only part of the module's own work."""
        if self._is_internal(invocation):
            return invocation.proceed()
        self.recording.stop_at_limit()
        if not self._stack:
            invocation = self.tap.admit(invocation)
        site = self._site(invocation)
        self._stack.append(invocation)
        try:
            return self.tap.record(site, invocation, self.changed_weights(invocation))
        except BaseException:
            self.recording.leave(site, None)  # The model may catch the error and go on.
            raise
        finally:
            self._stack.pop()

    def _is_internal(self, invocation: Invocation) -> bool:
        """Helper methods and `super().__call__` are; the forward passes that `generate` makes are not."""
        if not self._stack or self._stack[-1].module is not invocation.module:
            return False
        return invocation.method != "__call__" or self._stack[-1].method == "__call__"

    def _site(self, invocation: Invocation) -> Site:
        module, place = invocation.module, invocation.place
        kind = frameworks.kind(module)
        found = attributes(self.settings(invocation), invocation.arguments, kind)
        return Site(self.framework, place.path, type(module).__name__, kind, invocation.method, found, place.holdings)

    def places(self, modules: Iterable[tuple[str, Any]]) -> dict[int, Place]:
        """By id, the place of each module. A shared module goes by its first path and that path's weights."""
        paths: dict[int, str] = {}
        aliases = [path for path, module in modules if paths.setdefault(id(module), path) != path]
        holdings = holdings_by_path({name: name for name in self.weights})
        if aliases:
            repeated = {name for alias in aliases for name in holdings.get(alias, {}).values()}
            holdings = holdings_by_path({name: name for name in self.weights if name not in repeated})
        return {identity: Place(path, holdings.get(path, {})) for identity, path in paths.items()}

    @contextmanager
    def patched(self, modules: Iterable[Any], base: type, locate: Locator) -> Iterator[None]:
        """Intercept the modules' calls and their own public methods, in the classes that define them.

        Hooks would miss `model.encode(x)` and `model.forward(x)`, and most frameworks have none.
        """
        classes = {ancestor for cls in {type(module) for module in modules} for ancestor in cls.__mro__}
        with ExitStack() as undo:
            self._thread = threading.get_ident()
            undo.callback(setattr, self, "_thread", None)
            for cls in classes:
                for name, method in list(vars(cls).items()):
                    wanted = name == "__call__" or not (name.startswith("_") or issubclass(base, cls))
                    if wanted and _is_method(method):
                        setattr(cls, name, self._interceptor(name, method, locate))
                        undo.callback(setattr, cls, name, method)
            yield

    def _interceptor(self, name: str, method: Any, locate: Locator) -> Callable[..., Any]:
        is_main = name in ("__call__", self.main_method)

        @wraps(method, updated=("__dict__",) if inspect.isfunction(method) else ())
        def intercept(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            function = method.__get__(module, type(module))
            # Other instances, other threads, and a bound method that outlives the run carry on as usual.
            place = locate(module) if threading.get_ident() == self._thread else None
            if place is None:
                return function(*args, **kwargs)
            declared = inspect.getattr_static(type(module), self.main_method, method) if is_main else method
            label = "__call__" if is_main else name
            return self.observe(Invocation(module, place, label, inspect.unwrap(declared), function, args, kwargs))

        return intercept


def is_traced_method(module: Any, name: str) -> bool:
    """Whether a method that the framework lets us intercept is one that users call."""
    is_public = name == "__call__" or not name.startswith("_")
    return is_public and not isinstance(inspect.getattr_static(type(module), name, None), property)


def _is_method(member: Any) -> bool:
    """Whether a class member is a Python method, perhaps under a decorator such as `jax.jit`."""
    if isinstance(member, type | staticmethod | classmethod) or not (callable(member) and hasattr(member, "__get__")):
        return False
    return inspect.isfunction(member) or hasattr(member, "__wrapped__")
