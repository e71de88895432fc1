"""Ports of real pretrained models, written as users write them, with faults to inject.

    case = build("llama", size="tiny")
    expected = case.run_reference(case.reference)
    actual = case.run(case.loaded())
    for fault in case.faults:
        broken = case.with_fault(fault)
        wrong = broken.run(broken.loaded())

A port is one module. Above `map_weights` stands what a user would write: the model, `create` and `run`. From there on
come the hand mapping, the faults, and `FRAMEWORK` and `REFERENCE`. Nothing here uses weightport.
"""

from benchmarks.ports.case import DEVELOPMENT, HELD_OUT, Case, build
from benchmarks.ports.faults import Cause, Fault
from benchmarks.ports.frameworks import to_numpy

__all__ = ["DEVELOPMENT", "HELD_OUT", "Case", "Cause", "Fault", "build", "to_numpy"]
