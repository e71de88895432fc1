"""Writing a checkpoint to its destination, and publishing it in place of what was there."""

import contextlib
import json
import os
from collections.abc import Collection, Iterator
from itertools import count
from pathlib import Path

from weightport import formats
from weightport.core.errors import FormatError, StorageError
from weightport.engine.writing import Progress, write_file
from weightport.sources.shards import INDEX_SUFFIX, weight_map
from weightport.storage.locations import LocalLocation
from weightport.storage.output import write_small_file
from weightport.storage.publish import drafting
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.skeleton import TREE_KEY, with_skeleton
from weightport.transfer.destinations import Destination


def write(checkpoint: Checkpoint, destination: Destination, overwrite: bool, progress: Progress | None = None) -> None:
    """Whatever happens, the destination holds all of the old output or all of the new one."""
    target = destination.file.local_path()
    writer = formats.module(formats.WRITTEN_FORMATS[destination.format][0])
    parts = split(checkpoint, destination.shard_bytes)
    layouts = [writer.layout(part) for part in parts]
    with drafting(target) as draft:
        old = _old_output(target) if destination.format == "safetensors" else [target.name] * os.path.lexists(target)
        if old and not overwrite:
            raise StorageError(f"{target.with_name(old[0])} exists. To replace it, pass overwrite=True (--force).")
        names = [target.name] if len(parts) == 1 else _shard_names(target.name, len(parts), os.listdir(target.parent))
        for name, layout in zip(names, layouts, strict=True):
            write_file(layout, draft.folder / name, progress)
        if len(parts) > 1:
            write_small_file(draft.folder / (target.name + INDEX_SUFFIX), _index(dict(zip(names, parts, strict=True))))
            names.append(target.name + INDEX_SUFFIX)
        draft.publish(names, [name for name in old if name not in names])


def split(checkpoint: Checkpoint, shard_bytes: int | None) -> list[Checkpoint]:
    """Shards of at most `shard_bytes`, except where one tensor is larger. The first holds the tree and the extras."""
    if shard_bytes is None or checkpoint.nbytes <= shard_bytes or len(checkpoint) == 1:
        return [checkpoint]
    groups: list[dict] = [{}]  # type: ignore[type-arg]
    size = 0
    for name, tensor in checkpoint.items():
        if groups[-1] and size + tensor.nbytes > shard_bytes:
            groups.append({})
            size = 0
        groups[-1][name] = tensor
        size += tensor.nbytes
    first = with_skeleton(checkpoint)
    rest = {key: value for key, value in first.items() if key != TREE_KEY}
    return [Checkpoint(group, metadata=rest if index else first) for index, group in enumerate(groups)]


def _old_output(target: Path) -> list[str]:
    """The files of the output that `target` names, the index first. Other files in the folder are not ours."""
    index = target.with_name(target.name + INDEX_SUFFIX)
    names = [index.name, target.name]
    if index.is_file():
        with contextlib.suppress(FormatError):  # A damaged index names nothing.
            shards = weight_map(LocalLocation(index)).values()
            names += [name for name in shards if name == Path(name).name and name.endswith(target.suffix)]
    return [name for name in dict.fromkeys(names) if os.path.lexists(target.with_name(name))]


def _shard_names(name: str, total: int, taken: Collection[str]) -> list[str]:
    """The usual shard names, marked with a generation if any is taken: the old index must stay true until the swap."""
    stem, suffix = os.path.splitext(name)
    taken = set(taken)

    def generations() -> Iterator[list[str]]:
        for generation in count(1):
            mark = f"-v{generation}" if generation > 1 else ""
            yield [f"{stem}{mark}-{number:05}-of-{total:05}{suffix}" for number in range(1, total + 1)]

    return next(names for names in generations() if taken.isdisjoint(names))


def _index(shards: dict[str, Checkpoint]) -> bytes:
    homes = {name: home for home, shard in shards.items() for name in shard}
    total = sum(shard.nbytes for shard in shards.values())
    return json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2).encode()
