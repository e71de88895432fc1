"""One layer, read in one form and written in another."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from zlib import crc32

import numpy as np

from weightport.core.dtypes import DTYPES
from weightport.frameworks import Slot
from weightport.frameworks.conventions import Layer
from weightport.frameworks.conventions.layers import CUSTOM, UNKNOWN
from weightport.tensors.derived import External
from weightport.tensors.regions import Shape
from weightport.tensors.tensor import Tensor
from weightport.transfer.loading.sides import Reading

KINDS_WITH_LAYOUT = ("linear", "bilinear", "conv", "conv_transpose")

Sample = list[float] | None
"""Where a few of a tensor's values come from: enough to tell any two layouts apart, with no data read."""


@dataclass(eq=False)
class Translation:
    """Making one raises Misfit if the tensors cannot be in the source's form, or the slots in the target's."""

    source: Reading
    target: Reading
    tensors: Mapping[str, Tensor]
    slots: Mapping[str, Slot]

    def __post_init__(self) -> None:
        names = self.source.names
        layer = self.source.layer
        if layer == UNKNOWN:
            layer = Layer(groups=self.target.layer.groups)
        decoded = self.source.form.decode({leaf: self.tensors[name] for leaf, name in names.items()}, layer)
        self.roles = {role: tensor for roles in decoded.values() for role, tensor in roles.items()}
        self.bookkeeping = [names[leaf] for leaf, roles in decoded.items() if not roles]
        self._homes = {role: names[leaf] for leaf, roles in decoded.items() for role in roles}
        self._placed: set[str] = set()
        self.made = self._encode()

    def _encode(self) -> dict[str, tuple[Tensor, list[str]]]:
        made = {}
        for leaf in self.target.form.leaves:
            slot = self.slots[self.target.names[leaf.name]] if leaf.name in self.target.names else None
            if slot and (tensor := leaf.encode(self.roles, slot.shape, slot.type, self.target.layer)):
                used = [role for terms in leaf.parts for role in terms if role in self.roles]
                made[slot.name] = (tensor, list(dict.fromkeys(self._homes[role] for role in used)))
                self._placed.update(used)
        return made

    def partly_used(self) -> list[str]:
        """The tensors of which a part has no place, such as a GRU's last bias in NNX. Zeros do no harm."""
        used = {name for _, sources in self.made.values() for name in sources}
        left = ((home, role) for role, home in self._homes.items() if home in used and role not in self._placed)
        return list(dict.fromkeys(home for home, role in left if self.roles[role].numpy().any()))

    @cached_property
    def score(self) -> tuple[int, int]:
        """How many slots get a tensor of their shape, and how many get any."""
        return sum(tensor.shape == self.slots[name].shape for name, (tensor, _) in self.made.items()), len(self.made)

    @property
    def fits(self) -> bool:
        return self.score[0] == len(self.made)

    @property
    def label(self) -> str:
        """The name by which the `layers` option chooses this translation."""
        unknown = [side.form.name for side in (self.source, self.target) if side.layer.form != side.form.name]
        return max(unknown, key=len, default=self.target.form.name)

    @property
    def is_handwritten(self) -> bool:
        """Whether one side's layer is the user's own, and so may keep its axes in any order."""
        return self.source.form.kind in KINDS_WITH_LAYOUT and CUSTOM in (self.source.layer, self.target.layer)

    @property
    def fits_reordered(self) -> bool:
        outputs, inputs, *kernel = self.roles["weight"].shape
        return inputs > 1 and inputs in (outputs, *kernel)

    def sample(self, name: str) -> Sample:
        probes = {source: _probe(source, self.tensors[source].shape) for source in self.source.names.values()}
        made = replace(self, tensors=probes).made
        return _corner(made[name][0]) if name in made else None

    def agrees_with(self, other: "Translation") -> bool:
        return all(self.sample(name) == other.sample(name) for name in self.made | other.made)


def sample_as_is(name: str, tensor: Tensor) -> Sample:
    return _corner(_probe(name, tensor.shape))


def _probe(name: str, shape: Shape) -> Tensor:
    """A tensor whose values say its name and their own position."""

    def positions(slices: tuple[slice, ...]) -> np.ndarray:
        indices = np.ix_(*(range(size)[part] for size, part in zip(shape, slices, strict=True)))
        flat = np.ravel_multi_index(indices, shape) if shape else 0
        return np.asarray(flat + crc32(name.encode(errors="replace")) * 1024.0)

    return External(positions, shape, DTYPES["float64"])


def _corner(tensor: Tensor) -> list[float]:
    return tensor[(slice(2),) * tensor.ndim].numpy().ravel().tolist()
