"""`weightport.save`."""

import os
from typing import Any

from weightport.core.errors import FormatError
from weightport.storage.addresses import Address
from weightport.tensors.report import Report
from weightport.transfer.convert import convert


def save(model: Any, destination: Address, *, overwrite: bool = True, **options: Any) -> Report:
    """Write a model, a tree of arrays or a Checkpoint, atomically replacing what was there. Options are `convert`'s."""
    if not isinstance(destination, str | os.PathLike):
        raise FormatError(f"save takes the model first and then a path, not a {type(destination).__name__}.")
    return convert(model, destination, overwrite=overwrite, **options)
