"""What Equinox and NNX share. Their transforms rebuild modules, so each carries its place as static data."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from weightport import frameworks
from weightport.tracing.recorders.base import Invocation, Place, Recorder
from weightport.tracing.recorders.jax import JaxTap
from weightport.tracing.stacks import family
from weightport.tracing.traces import TraceError

_TAG_REPR = "<weightport tag>"


class Tag(str):
    """A module's place. It is equal for `layers.0` and `layers.1`, which a model may stack while it runs."""

    place: Place
    owner: type

    @classmethod
    def of(cls, module: Any, place: Place) -> Tag:
        tag = cls(family(place.path))
        tag.place, tag.owner = place, type(module)
        return tag

    def __repr__(self) -> str:
        return _TAG_REPR

    def __deepcopy__(self, memo: Any) -> Tag:
        return self


class TaggingRecorder(Recorder):
    """Runs a tagged copy of the model, which shares its arrays."""

    tap_type = JaxTap
    base: type
    tag_attribute: str

    @abstractmethod
    def copy(self, model: Any) -> Any: ...

    def attach(self, module: Any, tag: Tag) -> None:
        vars(module)[self.tag_attribute] = tag

    @contextmanager
    def watch(self, model: Any) -> Iterator[Any]:
        model = self.copy(model)
        modules = [(path, module) for path, module in frameworks.modules(model) if isinstance(module, self.base)]
        places = self.places(modules)
        self._arrays = frameworks.arrays(model)
        for _, module in modules:
            self.attach(module, Tag.of(module, places[id(module)]))
        with self.patched((module for _, module in modules), self.base, self.locate):
            try:
                yield model
            except ValueError as error:
                if _TAG_REPR not in str(error):
                    raise
                raise TraceError(
                    "`run` combines the model with a tree of the same structure that was made before the trace, such "
                    "as the other half of a partition. Trace the whole model, and make that tree inside `run`."
                ) from error

    def locate(self, module: Any) -> Place | None:
        tag = vars(module).get(self.tag_attribute)
        # A transform's wrapper can inherit the tag of the module inside it.
        return tag.place if isinstance(tag, Tag) and tag.owner is type(module) else None

    def changed_weights(self, invocation: Invocation) -> Mapping[str, Any]:
        holdings = invocation.place.holdings
        seen = frameworks.arrays(invocation.module) if holdings else {}
        named = {holdings[local]: array for local, array in seen.items() if local in holdings}
        return {name: array for name, array in named.items() if array is not self._arrays.get(name)}
