"""Comparing two traces: pairing their modules, finding the first that diverges, and saying why.

`compare` runs the subpackages in this order: `pairing`, `search`, `causes`, `report`. A cause is tested with the
formulas in `replay`, and all of them measure and lay out arrays with `arrays`.
"""

from weightport.comparison.causes import Cause
from weightport.comparison.report.build import compare
from weightport.comparison.report.results import Comparison, Divergence, ModuleResult

__all__ = ["Cause", "Comparison", "Divergence", "ModuleResult", "compare"]
