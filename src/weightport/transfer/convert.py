"""`weightport.convert`."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Unpack

from weightport.core.arguments import require_type
from weightport.core.collection import collector_paused
from weightport.core.errors import FormatError
from weightport.engine.writing import Progress
from weightport.sources.open import OpenOptions, borrow
from weightport.storage.addresses import Address
from weightport.tensors.casts import Overflow
from weightport.tensors.report import Report
from weightport.tensors.skeleton import TREE_KEY
from weightport.transfer import destinations, outputs
from weightport.transfer.preparing import prepare


@collector_paused()
def convert(
    source: Any,
    destination: Address,
    *,
    recipe: Any = None,
    params: Mapping[str, Any] | None = None,
    config: Any = None,
    subtree: str = "",
    inverse: bool = False,
    accept_guesses: bool = False,
    dtype: Any = None,
    overflow: Overflow = "error",
    format: str | None = None,
    max_shard_size: int | str | None = None,
    metadata: Mapping[str, str] | None = None,
    overwrite: bool = False,
    scheduler: Any = None,
    progress: Callable[[int], Progress] | None = None,
    **options: Unpack[OpenOptions],
) -> Report:
    """Write `source`, through `recipe` (or a list of them) and as `dtype`, to `destination`, in constant memory.

    The suffix or `format` chooses the format; a path with no suffix is a folder of safetensors. With a dask
    `scheduler` (an address or a client), its workers write the shards. `progress` is called once
    with the total of bytes, and returns the function to call with each number of bytes done.
    """
    target = destinations.resolve(destination, format, max_shard_size, options)
    if scheduler is not None:
        options = {"stream": True, **options}  # Workers fetch their own ranges of a hub file.
    require_type(progress, Callable | None, "`progress`", "a function")
    for name, flag in {"overwrite": overwrite, "accept_guesses": accept_guesses}.items():
        require_type(flag, int, f"`{name}`", "True or False")
    added = _plain_text({} if metadata is None else metadata)
    if TREE_KEY in added:
        raise FormatError(f"The metadata key {TREE_KEY!r} is where weightport stores the tree. Choose another.")
    with borrow(source, **options) as opened:
        conversion = prepare(
            opened,
            recipe=recipe,
            params=params,
            config=config,
            subtree=subtree,
            inverse=inverse,
            dtype=dtype,
            overflow=overflow,
        )
        if conversion.plan is not None and not accept_guesses:
            conversion.plan.require_accepted()
        output = replace(conversion.checkpoint, metadata=_plain_text(conversion.checkpoint.metadata) | added)
        advance = progress(conversion.report.nbytes) if progress else None
        require_type(advance, Callable | None, "What `progress` returns", "a function")
        outputs.write(
            output, target, overwrite, advance, scheduler=scheduler, resume=isinstance(source, str | os.PathLike)
        )
    return conversion.report


def _plain_text(metadata: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(metadata, Mapping) or not all(
        isinstance(text, str) for pair in metadata.items() for text in pair
    ):
        raise FormatError("metadata must map text to text. Write other values with str() or json.dumps().")
    # Encoders refuse subclasses such as NumPy's, and `str()` would give an enum's name.
    return {str.__str__(key): str.__str__(value) for key, value in metadata.items()}
