"""Recomputes the inner steps of torch's `MultiheadAttention`, which calls no modules, so that they can be compared."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from weightport.comparison.arrays.numerics import is_float, relative_error, single, spacing
from weightport.comparison.pairing.noise import Precision
from weightport.tracing import Call, Trace, Weight

_ROLES = ("query", "key", "value")

Layer = dict[str, tuple[str, np.ndarray]]
"""The name and values of a linear layer's "weight" and, if it has one, its "bias"."""


def unfold(trace: Trace) -> Trace:
    """The trace with a call for each projection of each such module, wherever they reproduce its output."""
    calls: list[Call] = []
    new_index: dict[int | None, int | None] = {None: None}
    weights: dict[str, Any] = dict(trace.weights)
    for original in trace.calls:
        call = replace(original, index=len(calls), parent=new_index[original.parent])
        new_index[original.index] = call.index
        layers = {} if trace.children(original) else _layers(call, trace)
        if inner := layers and _inner_calls(call, layers):
            for weight in call.weights.values():
                weights.pop(weight.name, None)
            weights.update(named for layer in layers.values() for named in layer.values())
            calls += [replace(call, weights={}), *inner]
        else:
            calls.append(call)
    return trace if len(calls) == len(trace.calls) else replace(trace, calls=tuple(calls), weights=weights)


def _layers(call: Call, trace: Trace) -> dict[str, Layer]:
    is_attention = "out_proj.weight" in call.weights and {*_ROLES} <= call.inputs.keys() and "heads" in call.attributes
    stored = trace.weights_of(call) if is_attention else {}
    layers: dict[str, Layer] = {role: {} for role in (*_ROLES, "output")}
    for local, values in stored.items():
        name, leaf = str(call.weights[local]), local.replace(".", "_").rpartition("_")[2]
        if local.startswith("in_proj_"):
            width = len(values) // 3
            for start, role in zip(range(0, len(values), width), _ROLES, strict=False):
                layers[role][leaf] = (f"{name}[{start}:{start + width}]", values[start : start + width])
        for role in layers:
            if local in (f"{role[0]}_proj_weight", f"{role[:3]}_proj.{leaf}"):
                layers[role][leaf] = (name, values)
    return layers if all("weight" in layer for layer in layers.values()) else {}


def _inner_calls(call: Call, layers: Mapping[str, Layer]) -> list[Call]:
    inputs = {role: call.inputs[role] for role in _ROLES}
    result = next(iter(call.outputs.values()), None)
    try:
        outputs = {role: _project(inputs[role], layers[role]) for role in _ROLES}
        inputs["output"] = _attend(call, *outputs.values())
        recomputed = _project(inputs["output"], layers["output"])
    except ValueError:  # The shapes are not those of torch's module after all.
        return []
    if result is None or result.shape != recomputed.shape:
        return []
    if relative_error(recomputed, result) > 4 * Precision.of(spacing(result.dtype)).rounding:
        return []
    outputs["output"] = result
    return [
        Call(
            index=call.index + offset,
            path=f"{call.path}.out_proj".lstrip(".") if role == "output" else call.path,
            parent=call.index,
            type=f"{role} projection",
            inputs={"x": inputs[role]},
            outputs={"": outputs[role]},
            weights={leaf: Weight(name) for leaf, (name, _) in layer.items()},
        )
        for offset, (role, layer) in enumerate(layers.items(), start=1)
    ]


def _project(x: np.ndarray, layer: Layer) -> np.ndarray:
    product = single(x) @ single(layer["weight"][1]).T
    return product + single(layer["bias"][1]) if "bias" in layer else product


def _attend(call: Call, *projections: np.ndarray) -> np.ndarray:
    heads: Any = call.attributes["heads"]
    is_time_first = projections[0].ndim == 3 and not call.attributes.get("batch_first")
    batched = (x.swapaxes(0, 1) if is_time_first else x.reshape(-1, *x.shape[-2:]) for x in projections)
    query, key, value = (x.reshape(*x.shape[:2], heads, -1).swapaxes(1, 2) for x in batched)
    logits = query @ key.swapaxes(2, 3) * np.float32(query.shape[-1] ** -0.5)
    for name, shape in (("attn_mask", logits.shape), ("key_padding_mask", (len(logits), 1, 1, -1))):
        if (mask := call.inputs.get(name)) is not None:
            addend = single(mask) if is_float(mask) else np.where(mask, -np.inf, 0)
            logits += addend if addend.shape == logits.shape[2:] and name == "attn_mask" else addend.reshape(shape)
    weights = np.exp(logits - logits.max(axis=-1, keepdims=True))
    merged = (weights / weights.sum(axis=-1, keepdims=True) @ value).swapaxes(1, 2)
    return np.ascontiguousarray(merged.swapaxes(0, 1) if is_time_first else merged).reshape(projections[0].shape)
