"""Where an output goes and in which format, from what the user typed."""

import os
from dataclasses import dataclass

from weightport import formats
from weightport.core.arguments import require_type
from weightport.core.errors import FormatError, StorageError
from weightport.core.sizes import parse_size
from weightport.sources.shards import INDEX_SUFFIX
from weightport.storage.addresses import Address, StoreOptions, locate
from weightport.storage.locations import Location

_FOLDER_SHARD_BYTES = 5 * 10**9
_RIVALS = ("diffusion_pytorch_model.safetensors", "pytorch_model.safetensors")  # Their indexes win over our name.


@dataclass(frozen=True)
class Destination:
    """One `file`, which becomes shards and an index where the tensors exceed `shard_bytes`."""

    file: Location
    format: str
    shard_bytes: int | None


def resolve(
    address: Address, format: str | None, max_shard_size: int | str | None, options: StoreOptions | None = None
) -> Destination:
    require_type(format, str | None, "`format`", 'a name such as "npz"', FormatError)
    location = locate(address, options)
    is_folder = os.fspath(address).endswith(("/", os.sep)) or location.is_folder()
    format = _format(format, location, is_folder)
    shard_bytes = None if max_shard_size is None else parse_size(max_shard_size)
    if format != "safetensors":
        if is_folder or shard_bytes:
            raise FormatError(
                f"{location}: {format} is written as a single file; only safetensors has folders and shards."
            )
    elif is_folder or not os.path.splitext(location.name)[1]:
        if is_folder:
            _require_no_rival(location)
        return Destination(location.child("model.safetensors"), format, shard_bytes or _FOLDER_SHARD_BYTES)
    return Destination(location, format, shard_bytes)


def _require_no_rival(folder: Location) -> None:
    for name in _RIVALS:
        if folder.child(name + INDEX_SUFFIX).is_file():
            raise StorageError(
                f"With model.safetensors in it, {folder} would still open as {name}{INDEX_SUFFIX}. "
                f"To replace those weights, write to {folder.child(name)}; otherwise choose another folder."
            )


def _format(asked: str | None, location: Location, is_folder: bool) -> str:
    by_suffix = {suffix: name for name, (_, suffixes) in formats.WRITTEN_FORMATS.items() for suffix in suffixes}
    if asked is not None:
        found = by_suffix.get(f".{asked.lower()}", asked.lower())
        if found not in formats.WRITTEN_FORMATS:
            raise FormatError(
                f"{asked!r} is not a format that weightport writes: {', '.join(formats.WRITTEN_FORMATS)}."
            )
        return found
    suffix = os.path.splitext(location.name)[1].lower()
    if is_folder or not suffix:
        return "safetensors"
    if suffix not in by_suffix:
        raise FormatError(
            f"{location}: the suffix {suffix!r} names no format that weightport writes ({', '.join(by_suffix)}). "
            "Use one of them, give format= (--format), or end the path with / for a folder of safetensors."
        )
    return by_suffix[suffix]
