"""The leaves that take more than a reordering of axes."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

import numpy as np

from weightport.core.dtypes import DType
from weightport.frameworks.conventions.forms import Layer, Leaf, Misfit, Roles, add, constant, split
from weightport.tensors.derived import Computed, concat
from weightport.tensors.regions import Shape
from weightport.tensors.tensor import Tensor

MANY_STEPS = 1 << 30
"""After so many steps a moving average needs no correction for having started at zero."""


@dataclass(frozen=True)
class Counter(Leaf):
    """Bookkeeping. It is never carried over, but set to the `value` that goes with finished statistics."""

    roles: str = ""
    value: int = 0

    def decode(self, stored: Mapping[str, Tensor], layer: Layer) -> Roles:
        return {}

    def encode(self, roles: Roles, shape: Shape, type: DType, layer: Layer) -> Tensor | None:
        return constant(self.value, shape, type) if "mean" in roles else None


class Duplicate(Leaf):
    """Written from a role that is read from another leaf."""

    def decode(self, stored: Mapping[str, Tensor], layer: Layer) -> Roles:
        return {}


class BiasedAverage(Leaf):
    """Equinox's batch statistics, which it divides by `1 - momentum ** steps` when it uses them."""

    def decode(self, stored: Mapping[str, Tensor], layer: Layer) -> Roles:
        steps = stored.get(self.name.replace("batch_state_index", "batch_counter")[:-2])
        if steps is None or (momentum := layer.momentum) is None:
            return {}

        def corrected(average: np.ndarray, steps: np.ndarray) -> np.ndarray:
            return average.astype(np.float64) / (1 - momentum ** int(steps) if steps else 1)

        average = stored[self.name]
        return {self.roles: Computed(corrected, [average, steps], average.shape, average.type)}


class InputsFirst(Leaf):
    """Torch's transposed convolution: (inputs, outputs of one group, kernel)."""

    def _plain(self, tensor: Tensor, layer: Layer) -> Tensor:
        if tensor.ndim < 3:
            raise Misfit
        return concat([group.transpose(self._order(tensor.ndim)) for group in split(tensor, layer.groups)])

    def _stored(self, tensor: Tensor, shape: Shape, layer: Layer) -> Tensor:
        return self._plain(tensor, layer)


class Depthwise(Leaf):
    """Keras's (kernel, inputs, multiplier), which holds what others keep as (kernel, 1, outputs)."""

    def _plain(self, tensor: Tensor, layer: Layer) -> Tensor:
        return super()._plain(tensor.reshape((*tensor.shape[:-2], 1, -1)), layer)

    def _stored(self, tensor: Tensor, shape: Shape, layer: Layer) -> Tensor:
        tensor = super()._stored(tensor, shape, layer)
        return tensor.reshape(shape) if tensor.shape == (*shape[:-2], 1, prod(shape[-2:])) else tensor


class TwoRows(Leaf):
    """The bias of Keras's GRU: a row for the input, a row for the state. With one row it is another layer."""

    def _plain(self, tensor: Tensor, layer: Layer) -> Tensor:
        if tensor.shape[:-1] != (2,):
            raise Misfit
        return tensor.reshape(-1)

    def join(self, roles: Roles) -> Tensor | None:
        return super().join(_with_zero_state_biases(roles))

    def _stored(self, tensor: Tensor, shape: Shape, layer: Layer) -> Tensor:
        return tensor.reshape(2, -1)


class StateBias(Leaf):
    """Torch's second bias, which most others fold into the first."""

    def join(self, roles: Roles) -> Tensor | None:
        return super().join(_with_zero_state_biases(roles))


def _with_zero_state_biases(roles: Roles) -> Roles:
    input_biases = {role: tensor for role, tensor in roles.items() if role.startswith("bx.")}
    return {
        role.replace("bx.", "bh."): constant(0, bias.shape, bias.type) for role, bias in input_biases.items()
    } | roles


class JointMatrix(Leaf):
    """Haiku's LSTM: the rows for the input, then those for the state."""

    def _halves(self) -> list[Leaf]:
        return [Leaf(self.name, " ".join(f"{side}.{gate}" for gate in "igfo"), "io") for side in "xh"]

    def decode(self, stored: Mapping[str, Tensor], layer: Layer) -> Roles:
        matrix = stored[self.name]
        if matrix.ndim != 2 or (cut := len(matrix) - matrix.shape[1] // 4) <= 0:
            raise Misfit
        for_input, for_state = self._halves()
        return for_input.decode({self.name: matrix[:cut]}, layer) | for_state.decode({self.name: matrix[cut:]}, layer)

    def encode(self, roles: Roles, shape: Shape, type: DType, layer: Layer) -> Tensor | None:
        for_input, for_state = (half.encode(roles, shape, type, layer) for half in self._halves())
        return concat([for_input, for_state]) if for_input and for_state else None


class LoweredForgetBias(Leaf):
    """Haiku's LSTM adds 1 to its forget gate as it runs."""

    def decode(self, stored: Mapping[str, Tensor], layer: Layer) -> Roles:
        return _shift_forget_gate(super().decode(stored, layer), 1)

    def join(self, roles: Roles) -> Tensor | None:
        return super().join(_shift_forget_gate(roles, -1))


def _shift_forget_gate(roles: Roles, amount: int) -> Roles:
    bias = roles.get("bx.f")
    return roles if bias is None else roles | {"bx.f": add([bias, constant(amount, bias.shape, bias.type)])}
