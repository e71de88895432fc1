"""Faults in linear layers, convolutions and pools, found by fitting each side's computation to its own record."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache

import numpy as np

from weightport.comparison.arrays.hashes import ValueHash
from weightport.comparison.arrays.layouts import Alignment
from weightport.comparison.arrays.numerics import relative_error
from weightport.comparison.causes.evidence import Evidence
from weightport.comparison.causes.findings import Finding
from weightport.comparison.causes.weights import RESHAPED
from weightport.comparison.pairing.links import overlay
from weightport.comparison.replay.linear import Linear, fit_linear
from weightport.comparison.replay.sliding import Geometry, Sliding, fit_convolution, fit_pool

_RECENT = 2
_TRANSPOSED = (
    "The weight is transposed: {} is applied with its input and output axes exchanged. "
    "Add or remove a transpose as you load it."
)


def matrix_layout(evidence: Evidence) -> Finding | None:
    if not (fits := _linears(evidence)):
        return None
    ours, theirs = fits
    if all(_holds(ours.matrix, other.matrix, evidence) for other in theirs):
        return None
    if any(
        _holds(ours.matrix.T, other.matrix, evidence) or _holds(ours.matrix, other.matrix.T, evidence)
        for other in theirs
    ):
        return Finding("transposed", _TRANSPOSED.format(ours.name), fault="weights")
    if _has_same_values(evidence, ours, theirs):
        # Outputs that are right but for their order may be a choice of the port's that it undoes later.
        lengths = [np.linalg.norm(fit.matrix, axis=0) for fit in (ours, *theirs)]
        mine, others = np.sort(lengths[0]), np.sort(np.concatenate(lengths[1:]))
        is_decisive = mine.shape != others.shape or relative_error(mine, others) > evidence.precision.exact / 2
        return Finding("reshaped", RESHAPED.format(ours.name), fault="weights", is_decisive=is_decisive)
    return None


def hidden_transpose(evidence: Evidence) -> Finding | None:
    """In a module that does the work of several layers, replay the reference's with one square matrix transposed."""
    if not evidence.hidden_layer or not evidence.pairing.port.weights(evidence.module) or evidence.found is None:
        return None
    entering, last = evidence.hidden_layer
    if last.is_square and evidence.reproduces(last.transposed().of(entering.array), evidence.found):
        return _transposed_twin(evidence, last)
    if form := evidence.attention or evidence.activation:
        for position, entering, linear in evidence.unseen_layers():
            if linear.is_square and position in form.operands:
                sources = list(evidence.port.sources)
                sources[position] = linear.transposed().of(entering.array).reshape(sources[position].shape)
                if evidence.confirm(form, [form], replace(evidence.port, sources=sources)):
                    return _transposed_twin(evidence, linear)
    return None


def _transposed_twin(evidence: Evidence, linear: Linear) -> Finding:
    theirs, ours = evidence.pairing.reference_weights, evidence.pairing.port_weights
    twins = (twin for weight in theirs.hashes if str(weight) == linear.name for twin in theirs.twins(weight, ours))
    name = next(twins, f"what stands for the reference's {linear.name}")
    return Finding("transposed", _TRANSPOSED.format(name), fault="weights")


def kernel_layout(evidence: Evidence) -> Finding | None:
    if not (fits := _convolutions(evidence)):
        return None
    ours, theirs = (fit.kernel for fit in fits)
    if ours is None or theirs is None or _equal(ours, theirs, evidence):
        return None
    space = tuple(range(1, ours.ndim - 1))
    mistakes = [
        ("flipped", "is flipped along its spatial axes", "Reverse them", np.flip(theirs, space)),
        ("transposed", "is transposed: its height and width are exchanged", "Swap them", theirs.swapaxes(1, -2)),
        ("transposed", "is transposed: its inputs and outputs are exchanged", "Swap them", theirs.swapaxes(0, -1)),
        ("transposed", "is transposed in both space and channels", "Swap both", theirs.T),
    ]
    for kind, problem, fix, mistaken in mistakes:
        if _equal(ours, mistaken, evidence):
            return Finding(kind, f"The kernel {fits[0].name} {problem}. {fix} as you load it.", fault="weights")
    dtype = evidence.pairing.port_weights.dtype
    if ValueHash.of(ours, dtype) == ValueHash.of(theirs, dtype):
        return Finding("reshaped", RESHAPED.format(fits[0].name), fault="weights")
    return None


def geometry(evidence: Evidence) -> Finding | None:
    if not (fits := _convolutions(evidence) or _pools(evidence)):
        return None
    ours, theirs = (fit.geometry for fit in fits)
    for kind, settings in (
        ("stride", "stride"),
        ("stride", "upsampling"),
        ("dilation", "dilation"),
        ("window", "size"),
    ):
        mine, other = getattr(ours, settings), getattr(theirs, settings)
        if mine != other:
            return Finding(kind, f"Wrong {kind}: the port's is {mine} and the reference's {other}. Use the latter.")
    if ours != theirs:
        text = f"Wrong padding: the port pads by {_padding(ours)}; the reference pads by {_padding(theirs)}."
        return Finding("padding", f"{text} Give the reference's padding explicitly.")
    if fits[0].kernel is None and fits[0].name != fits[1].name:
        is_same_pool = fits[0].name.split(",")[0] == fits[1].name.split(",")[0]
        kind = "padding" if is_same_pool else "pooling"
        return Finding(kind, f"Wrong {kind}: the port takes {fits[0].name}; the reference takes {fits[1].name}.")
    return None


@lru_cache(maxsize=1)
def _linears(evidence: Evidence) -> tuple[Linear, list[Linear]] | None:
    """The port's linear layer and its counterparts, if that is what they are and their inputs agree."""
    pairing, module = evidence.pairing, evidence.module
    if not module or not pairing.must_match(evidence.link.port) or not (inputs := pairing.port.inputs(module)):
        return None
    if not any(link.error <= evidence.noise.tolerance(link) for link in pairing.expected(inputs[0])):
        return None
    fits = []
    for run, call in ((pairing.port, module), *((pairing.reference, other) for other in pairing.counterparts[module])):
        x, y = run.inputs(call)[0].array, run.outputs(call)[0].array
        if not (fit := fit_linear(x, y, run.read_all(call), evidence.precision.rounding)):
            return None
        fits.append(fit)
    return fits[0], fits[1:]


@lru_cache(maxsize=1)
def _convolutions(evidence: Evidence) -> tuple[Sliding, Sliding] | None:
    pairing, module = evidence.pairing, evidence.module
    if not module or not pairing.must_match(evidence.link.port):
        return None
    sides = ((pairing.port, module), (pairing.reference, pairing.counterparts[module][0]))
    if not all(run.inputs(call) for run, call in sides):
        return None
    inputs = [run.inputs(call)[0].array for run, call in sides]
    tolerance = evidence.precision.rounding
    if inputs[0].size != inputs[1].size:
        # One side padded its input beforehand, so both are fitted to the other's, which has some noise.
        inputs, tolerance = [min(inputs, key=np.size)] * 2, evidence.noise.tolerance(evidence.link)
    ours, theirs = (
        fit_convolution(x, run.outputs(call)[0].array, run.read_all(call), tolerance)
        for x, (run, call) in zip(inputs, sides, strict=True)
    )
    return (ours, theirs) if ours and theirs else None


def _pools(evidence: Evidence) -> tuple[Sliding, Sliding] | None:
    if evidence.pairing.must_match(evidence.link.port):
        return None
    for theirs, ours in list(zip(evidence.reference.sources, evidence.port.sources, strict=True))[:_RECENT]:
        if expected := fit_pool(theirs, evidence.expected, evidence.precision.rounding):
            found = fit_pool(ours, evidence.link.port.array, evidence.precision.rounding + 2 * evidence.noise.level)
            return (found, expected) if found else None
    return None


def _holds(first: np.ndarray, second: np.ndarray, evidence: Evidence) -> bool:
    """Whether the columns of the narrower matrix are columns of the wider."""
    found: Alignment | None = (
        overlay(np.ascontiguousarray(first), np.ascontiguousarray(second)) if len(first) == len(second) else None
    )
    return bool(found and not found.layout.transposes and found.error <= evidence.precision.visible)


def _equal(first: np.ndarray, second: np.ndarray, evidence: Evidence) -> bool:
    return first.shape == second.shape and relative_error(first, second) <= evidence.precision.visible


def _has_same_values(evidence: Evidence, ours: Linear, theirs: list[Linear]) -> bool:
    index = evidence.pairing.port_weights
    if not any(str(weight) == ours.name for weight in evidence.misplaced.strays):
        return bool(index.hashes)
    return ValueHash.of(ours.matrix, index.dtype) == ValueHash.joined(
        ValueHash.of(other.matrix, index.dtype) for other in theirs
    )


def _padding(window: Geometry) -> str:
    sides = ", ".join(f"({before}, {after})" for before, after in zip(window.before, window.after, strict=True))
    return sides if window.fill == "zeros" else f"{sides} with {window.fill}"
