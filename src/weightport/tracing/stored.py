"""Traces as safetensors files. docs/traces.md specifies the format."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec
import numpy as np

from weightport.core.errors import FormatError
from weightport.sources.open import open as open_checkpoint
from weightport.storage.addresses import Address
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.reading import read_arrays
from weightport.tensors.strided import InMemory
from weightport.tensors.tensor import Tensor
from weightport.tracing.attributes import plain_items
from weightport.tracing.ownership import holdings_by_path, innermost
from weightport.tracing.recording import Fingerprint
from weightport.tracing.traces import Arrays, Call, Trace, Weight, last_outputs
from weightport.transfer.save import save

VERSION = 1
_KEY = "weightport.trace"
_WEIGHTS = "weights."

_Decoded = TypeVar("_Decoded")


class _StoredCall(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    path: str
    parent: Annotated[int, msgspec.Meta(ge=0)] | None = None
    type: str = ""
    kind: str | None = None
    method: str = "__call__"
    attributes: dict[str, Any] = {}
    inputs: dict[str, str] = {}
    outputs: dict[str, str] = {}
    weights: dict[str, Weight] | None = None


class _Versioned(msgspec.Struct):
    version: Annotated[int, msgspec.Meta(ge=1)]


class _StoredTrace(_Versioned, forbid_unknown_fields=True):
    calls: list[_StoredCall]
    framework: str = "unknown"
    outputs: dict[str, str] = {}


def write_trace(trace: Trace, destination: Address, **options: Any) -> None:
    activations: dict[int, tuple[str, np.ndarray]] = {}

    def names(arrays: Arrays) -> dict[str, str]:
        for array in arrays.values():
            activations.setdefault(id(array), (f"activations.{len(activations)}", array))
        return {name: activations[id(array)][0] for name, array in arrays.items()}

    def stored(call: Call) -> _StoredCall:
        described = (call.path, call.parent, call.type, call.kind, call.method, dict(call.attributes))
        return _StoredCall(*described, names(call.inputs), names(call.outputs), dict(call.weights))

    header = _StoredTrace(VERSION, list(map(stored, trace.calls)), trace.framework, names(trace.outputs))
    values = dict(activations.values()) | {_WEIGHTS + name: weight for name, weight in trace.weights.items()}
    tensors = {name: value if isinstance(value, Tensor) else InMemory(value) for name, value in values.items()}
    metadata = {_KEY: msgspec.json.encode(header).decode()}
    save(Checkpoint(tensors, metadata=metadata, origin="the trace"), destination, format="safetensors", **options)


def read_trace(source: Address, **options: Any) -> Trace:
    """Read the activations now, and leave the weights in the file until they are needed."""
    file = open_checkpoint(source, **options)
    try:
        return _trace_in(file)
    except BaseException:
        file.close()
        raise


def _trace_in(file: Checkpoint) -> Trace:
    header = _header(file)
    tensors = {name.removeprefix(_WEIGHTS): tensor for name, tensor in file.items() if name.startswith(_WEIGHTS)}
    weights = Checkpoint(tensors, origin=file.origin, closers=file.closers)
    for index, stored in enumerate(header.calls):
        _check_call(index, stored, weights)
    activations = _activations(header, file)
    holdings = holdings_by_path({name: name for name in weights})
    by_name = innermost([holdings.get(stored.path, {}) for stored in header.calls])

    def arrays(names: Mapping[str, str]) -> Arrays:
        return {name: activations[stored] for name, stored in names.items()}

    def call(index: int, stored: _StoredCall) -> Call:
        implied = {local: Weight(name) for local, name in by_name[index].items()}
        described = (
            stored.path,
            stored.parent,
            stored.type,
            stored.kind,
            stored.method,
            plain_items(stored.attributes),
        )
        used = implied if stored.weights is None else stored.weights
        return Call(index, *described, arrays(stored.inputs), arrays(stored.outputs), used)

    calls = tuple(call(index, stored) for index, stored in enumerate(header.calls))
    return Trace(header.framework, calls, arrays(header.outputs) or last_outputs(calls), weights)


def _header(file: Checkpoint) -> _StoredTrace:
    if _KEY not in file.metadata:
        raise FormatError(
            f"{file.origin} is not a trace: it has no {_KEY!r} metadata. Make one with `trace(model, run).save(path)`."
        )
    if (version := _decode(file, _Versioned).version) > VERSION:
        raise FormatError(
            f"{file.origin} is a trace of version {version}, and this weightport reads version {VERSION}. Upgrade it."
        )
    return _decode(file, _StoredTrace)


def _decode(file: Checkpoint, type: type[_Decoded]) -> _Decoded:
    try:
        return msgspec.json.decode(file.metadata[_KEY].removeprefix("\ufeff"), type=type)
    except (msgspec.DecodeError, RecursionError) as error:
        raise _malformed(file, str(error)) from error


def _check_call(index: int, call: _StoredCall, weights: Checkpoint) -> None:
    if call.parent is not None and call.parent >= index:
        raise _malformed(weights, f"call {index} ({call.path!r}) has the parent {call.parent}, which is not before it")
    # A trace may leave out all of its weights, but not some of those that it names.
    for weight in (call.weights or {}).values() if weights else ():
        if weight.name not in weights:
            raise _malformed(
                weights, f"call {index} ({call.path!r}) names the absent tensor {_WEIGHTS + weight.name!r}"
            )
        shape = weights[weight.name].shape
        is_inside = all(at is None or 0 <= at < size for at, size in zip(weight.index, shape, strict=False))
        if len(weight.index) > len(shape) or not is_inside:
            raise _malformed(weights, f"call {index} ({call.path!r}) names {str(weight)!r}, outside {list(shape)}")


def _activations(header: _StoredTrace, file: Checkpoint) -> dict[str, np.ndarray]:
    groups = [header.outputs, *(group for call in header.calls for group in (call.inputs, call.outputs))]
    names = list(dict.fromkeys(name for group in groups for name in group.values()))
    if absent := [name for name in names if name not in file]:
        raise _malformed(file, f"it names the absent tensor {absent[0]!r}")
    distinct: dict[Fingerprint, np.ndarray] = {}
    activations = {}
    for name, array in zip(names, read_arrays([file[name] for name in names]), strict=True):
        array.flags.writeable = False
        activations[name] = distinct.setdefault(Fingerprint.of(array), array)
    return activations


def _malformed(file: Checkpoint, cause: str) -> FormatError:
    return FormatError(f"{file.origin} is a malformed trace: {cause}. docs/traces.md specifies the format.")
