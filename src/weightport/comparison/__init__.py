"""Comparing two traces: pairing their modules, finding the first that diverges, and saying why."""

from weightport.comparison.causes import Cause
from weightport.comparison.report.build import compare
from weightport.comparison.report.results import Comparison, Divergence, ModuleResult

__all__ = ["Cause", "Comparison", "Divergence", "ModuleResult", "compare"]
