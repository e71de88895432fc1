"""`trace`: run a model once and keep what its modules saw."""

from __future__ import annotations

import inspect
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from fnmatch import fnmatchcase
from numbers import Integral
from typing import Any

import numpy as np

from weightport.core.arguments import as_patterns, require_type
from weightport.core.names import listing
from weightport.frameworks import Slot, Template
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.reading import read_arrays
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor
from weightport.tracing import values
from weightport.tracing.calls import calls_of
from weightport.tracing.products import watching_products
from weightport.tracing.recorders import Recorder, recorders_for
from weightport.tracing.recording import LimitReached, Recording, Visit
from weightport.tracing.traces import Arrays, Trace, TraceError, last_outputs

# Recorders patch classes, which all threads share.
_one_at_a_time = threading.RLock()


def trace(
    model: Any,
    run: Callable[[Any], Any],
    *,
    include: str | Iterable[str] | None = None,
    weights: bool = True,
    limit: int | None = None,
    products: bool = False,
) -> Trace:
    """Call `run(model)`, and record every module's inputs and outputs. The model is left as it was.

    `include` takes `fnmatch` patterns of module paths: only those modules and their weights are kept, beside the
    outermost calls. `weights=False` leaves out the weights' values. `limit` ends the run once at least that many calls
    have begun. With `products`, each product with a weight in hand-written code is recorded as a call too.

    >>> import torch
    >>> model = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.ReLU())
    >>> [call.path for call in trace(model, lambda model: model(torch.ones(2))).calls]
    ['', '0', '1']
    """
    _check_arguments(run, weights, limit, products)
    patterns = ["*"] if include is None else as_patterns(include, "`include`", TraceError)
    # A short run with no weights is made many times over, so it does not read them to find slices.
    follows_weights = weights or limit is None
    recording = Recording(lambda path: any(fnmatchcase(path, p) for p in patterns), limit, follows_weights)
    recorder_types = recorders_for(model)
    slots = _weight_slots(model)
    live = {name: slot.tensor() for name, slot in slots.items()}
    outputs = _record(model, run, recording, [make(recording, live) for make in recorder_types], products)

    calls = calls_of(recording, live)
    if include is not None:
        owned = {weight.name for call in calls for weight in call.weights.values()}
        slots = {name: slot for name, slot in slots.items() if name in owned}
    snapshot = _snapshot(list(slots.values()) if weights else [], live)
    if outputs is None:
        return Trace(recording.framework or "tree", calls, {}, snapshot)
    if include is not None:
        _check_patterns(patterns, recording.visits)
    return Trace(recording.framework or "tree", calls, outputs or last_outputs(calls), snapshot)


def _check_arguments(run: Any, weights: Any, limit: Any, products: Any) -> None:
    require_type(run, Callable, "`run`", "a function such as `lambda model: model(x)`", TraceError)
    require_type(weights, bool, "`weights`", "True or False", TraceError)
    require_type(products, bool, "`products`", "True or False", TraceError)
    require_type(limit, Integral | None, "`limit`", "a whole number of calls", TraceError)
    if inspect.isfunction(run):
        try:
            inspect.signature(run, follow_wrapped=False).bind("model")
        except TypeError:
            raise TraceError(
                "`run` must take the model as its one argument, as `lambda model: model(x)` does."
            ) from None


def _weight_slots(model: Any) -> dict[str, Slot]:
    slots = {name: slot for name, slot in Template(model).slots.items() if not slot.is_random_state}
    if not slots and not values.is_module(model):
        raise TraceError(
            f"This {type(model).__name__} holds no weights. Trace a torch, MLX, NNX, Equinox or Keras module, or for "
            "Linen and Haiku the parameters, as in `trace(params, lambda params: net.apply(params, x))`."
        )
    if abstract := [name for name, slot in slots.items() if slot.is_abstract]:
        raise TraceError(
            f"These weights have shapes but no values. Load or initialize them first:\n{listing(abstract)}"
        )
    return slots


def _record(
    model: Any, run: Callable[[Any], Any], recording: Recording, recorders: Sequence[Recorder], products: bool
) -> Arrays | None:
    """Run the model, and give the arrays that the run returned, or None if it was cut short."""
    with _one_at_a_time, _random_state_preserved(), ExitStack() as watching:
        for recorder in recorders:
            watching.enter_context(recorder.tap.running_eagerly())
            model = watching.enter_context(recorder.watch(model))
        try:
            with watching_products(model, recording) if products else nullcontext(model) as model:
                result = run(model)
        except LimitReached:
            return None
        outputs = recording.copy(_arrays_of_result(result, recorders))
    # Plain functions of a tree of arrays have no modules to record.
    if recording.framework or (outputs and not any(recorder.expects_calls for recorder in recorders)):
        return outputs
    raise TraceError(
        f"`run` called no module of the {type(model).__name__} that it was given. It must use its argument, "
        "as in `lambda model: model(x)`, and not another model, other weights or code compiled ahead of time."
    )


def _arrays_of_result(result: Any, recorders: Sequence[Recorder]) -> Mapping[str, Any]:
    if isinstance(result, float):
        return {"": np.asarray(result)}
    if recorders:
        return recorders[0].tap.arrays_in(result)
    return values.arrays_in(result, values.is_array, values.is_module)


@contextmanager
def _random_state_preserved() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _check_patterns(patterns: Sequence[str], visits: Sequence[Visit]) -> None:
    paths = list(dict.fromkeys(visit.site.path for visit in visits))
    for pattern in patterns:
        if not any(fnmatchcase(path, pattern) for path in paths):
            examples = ", ".join(repr(path) for path in paths[:8])
            raise TraceError(f"include={pattern!r} matches no module that ran. The first paths are {examples}.")


def _snapshot(slots: Sequence[Slot], live: Mapping[str, Tensor]) -> Checkpoint:
    """Copies of the weights; one for those that are tied."""
    originals = {slot.tie: live[slot.name] for slot in slots}
    copies = dict(zip(originals, map(InMemory, read_arrays(list(originals.values()))), strict=True))
    return Checkpoint({slot.name: copies[slot.tie] for slot in slots}, origin="the trace")
