"""Libraries that only some users need."""

import re
from importlib import import_module
from types import ModuleType

from weightport.core.errors import WeightportError


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra installs it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise WeightportError(
            f"{purpose} needs the package {module!r}, which could not be imported ({error}). "
            f"Install the extra [{extra}] with: pip install {_requirements(extra)}"
        ) from error


def _requirements(extra: str) -> str:
    """An extra's packages by their own names, which works however weightport was installed."""
    from importlib.metadata import distributions

    declared = [line for found in distributions(name="weightport") for line in found.requires or ()]
    wanted = [line.partition(";")[0].strip() for line in declared if re.search(f"extra == ['\"]{extra}['\"]", line)]
    return " ".join(f'"{name}"' for name in dict.fromkeys(wanted or [f".[{extra}]"]))
