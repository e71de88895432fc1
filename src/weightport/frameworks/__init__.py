"""Live models and trees of arrays, in every framework. One adapter module a framework; `registry` chooses."""

from weightport.frameworks.filling import copy, fill
from weightport.frameworks.kinds import kind
from weightport.frameworks.live import arrays, checkpoint, is_array, name_of, to_numpy
from weightport.frameworks.slots import Slot, Template
from weightport.frameworks.walking import modules
from weightport.tensors.checkpoint import CONVENTION_KEY

__all__ = [
    "CONVENTION_KEY",
    "Slot",
    "Template",
    "arrays",
    "checkpoint",
    "copy",
    "fill",
    "is_array",
    "kind",
    "modules",
    "name_of",
    "to_numpy",
]
