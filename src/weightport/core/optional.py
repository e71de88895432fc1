"""Libraries that only some users need."""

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
            f'Install it in weightport\'s checkout with: pip install ".[{extra}]"'
        ) from error
