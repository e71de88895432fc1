"""Faults in LSTMs and GRUs, whose gates each framework stacks in an order of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import permutations

import numpy as np

from weightport.comparison.arrays.numerics import is_float, single
from weightport.comparison.causes.evidence import Evidence
from weightport.comparison.causes.findings import Finding
from weightport.comparison.pairing.links import overlay
from weightport.comparison.pairing.runs import Run
from weightport.comparison.replay.activations import sigmoid
from weightport.tracing import Call

Gates = Sequence[np.ndarray]


def _lstm(inputs: Gates, hidden: Gates) -> np.ndarray:
    opening, _, cell, output = map(np.add, inputs, hidden)
    return sigmoid(output) * np.tanh(sigmoid(opening) * np.tanh(cell))


def _gru(inputs: Gates, hidden: Gates) -> np.ndarray:
    reset, update = sigmoid(inputs[0] + hidden[0]), sigmoid(inputs[1] + hidden[1])
    return (1 - update) * np.tanh(inputs[2] + reset * hidden[2])


# By the number of gates: their names in torch's order, and the first step's output from a state of zeros.
_CELLS: dict[int, tuple[tuple[str, ...], Callable[[Gates, Gates], np.ndarray]]] = {
    4: (("input", "forget", "cell", "output"), _lstm),
    3: (("reset", "update", "new"), _gru),
}


def gate_order(evidence: Evidence) -> Finding | None:
    """Replays the first step of a torch reference with its gates in every order."""
    run, call = evidence.pairing.reference, evidence.link.reference.call
    if not call or not evidence.module:
        return None

    def gives(side: Run, maker: Call, state: np.ndarray) -> bool:
        found = (overlay(use.array, state) for use in side.outputs(maker) if use.array.size >= state.size)
        return any(one and one.error <= evidence.precision.rounding + 2 * evidence.noise.level for one in found)

    for inputs, hidden in _first_gates(run, call):
        names, step = _CELLS[len(inputs)]
        if not gives(run, call, step(inputs, hidden)):
            continue
        for rank, order in enumerate(permutations(range(len(names)))):
            state = step([inputs[gate] for gate in order], [hidden[gate] for gate in order])
            if gives(evidence.pairing.port, evidence.module, state):
                text = (
                    f"The gates are swapped: for {', '.join(names)} the port uses the reference's "
                    f"{', '.join(names[gate] for gate in order)}. Stack them in the order that the port reads them."
                )
                return Finding("swapped", text, fault="weights") if rank else None
    return None


def _first_gates(run: Run, call: Call) -> Iterator[tuple[Gates, Gates]]:
    """What the first input and the state add to each gate, for each axis that may be time."""

    def named(start: str) -> np.ndarray | None:
        weights = (weight for weight in run.weights(call) if weight.name.rpartition(".")[2].startswith(start))
        weight = min(weights, key=lambda weight: weight.name, default=None)  # The first layer's, forwards.
        return single(run.read(weight)) if weight else None

    matrix, recurrent, inputs = named("weight_ih"), named("weight_hh"), run.inputs(call)
    if matrix is None or recurrent is None or not inputs or matrix.ndim != 2 or recurrent.ndim != 2:
        return
    x, (count, left_over) = inputs[0].array, divmod(len(matrix), recurrent.shape[1])
    biases = [np.zeros(len(matrix)) if bias is None else bias for bias in (named("bias_ih"), named("bias_hh"))]
    fits = x.shape[-1:] == matrix.shape[1:] and all(bias.shape == matrix.shape[:1] for bias in biases)
    if count in _CELLS and not left_over and is_float(x) and fits:
        for first in [x[0], x[:, 0]] if x.ndim == 3 else [x, x[:1]]:
            yield np.split(single(first) @ matrix.T + biases[0], count, axis=-1), np.split(biases[1], count)
