"""Writing a checkpoint to its destination, and publishing it in place of what was there."""

import contextlib
import json
import os
from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING, Any

from weightport import formats
from weightport.core.errors import FormatError, StorageError
from weightport.core.limits import MAX_RANK, MAX_TENSORS
from weightport.engine.layout import Layout
from weightport.engine.writing import Progress, write_file
from weightport.sources.shards import INDEX_SUFFIX, weight_map
from weightport.storage.locations import LocalLocation
from weightport.storage.output import write_small_file
from weightport.storage.publish import Draft, drafting
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.skeleton import TREE_KEY, with_skeleton
from weightport.tensors.tensor import Tensor
from weightport.transfer.destinations import Destination
from weightport.transfer.fingerprints import fingerprint

if TYPE_CHECKING:
    from weightport.storage.uploads import Upload


def write(
    checkpoint: Checkpoint,
    destination: Destination,
    overwrite: bool,
    progress: Progress | None = None,
    *,
    scheduler: Any = None,
    resume: bool = False,
) -> None:
    """Whatever happens, the destination holds all of the old output or all of the new one.

    With `resume`, a sharded write keeps the finished shards of an interrupted one that had the same content.
    """
    target, progress = destination.file, progress or (lambda _: None)
    _require_readable(checkpoint)
    parts = split(checkpoint, destination.shard_bytes)
    layouts = [_layout(part, destination.format) for part in parts]
    key = fingerprint(checkpoint, destination.shard_bytes) if resume and len(parts) > 1 else None
    if key is None and scheduler is not None:
        key = os.urandom(8).hex()  # Workers check it, to be sure that they write into this run's draft.
    with _staging(destination, key) as draft:
        old = _old_output(destination)
        if old and not overwrite:
            raise StorageError(f"{target.parent.child(old[0])} exists. To replace it, pass overwrite=True (--force).")
        finished = draft.finished()
        names = [target.name]
        if len(parts) > 1:
            taken = set(target.parent.names()).difference(finished).union(old, draft.reserved())
            names = [*_shard_names(target.name, len(parts), taken), target.name + INDEX_SUFFIX]
        obsolete = [name for name in old if name not in names]
        draft.announce(names, obsolete)

        todo = [index for index in range(len(parts)) if names[index] not in finished]
        progress(sum(part.nbytes for name, part in zip(names, parts, strict=False) if name in finished))
        if scheduler is None:
            for index in todo:
                with draft.receive(names[index]) as path:
                    write_file(layouts[index], path, progress)
        else:
            from weightport.engine.cluster import run_on_cluster

            tasks = [partial(_write_on_worker, draft, names[i], _portable(parts[i]), destination.format) for i in todo]
            run_on_cluster(scheduler, tasks, lambda position: progress(parts[todo[position]].nbytes))
        if len(parts) > 1:
            with draft.receive(names[-1]) as path:
                write_small_file(path, _index(dict(zip(names, parts, strict=False))))
        draft.publish(names, obsolete)


def _require_readable(checkpoint: Checkpoint) -> None:
    """Refuse what could be written, but not opened again."""
    if len(checkpoint) > MAX_TENSORS:
        raise FormatError(f"{len(checkpoint):,} tensors is past the limit of {MAX_TENSORS:,}. Save them in parts.")
    for name, tensor in checkpoint.items():
        if len(tensor.shape) > MAX_RANK:
            raise FormatError(f"{name!r} has {tensor.ndim} axes, which is past the limit of {MAX_RANK}. Reshape it.")


def _staging(destination: Destination, key: str | None) -> AbstractContextManager["Draft | Upload"]:
    if isinstance(destination.file, LocalLocation):
        return drafting(destination.file.path, key)
    from weightport.storage.remote import RemoteLocation
    from weightport.storage.uploads import uploading

    if not isinstance(destination.file, RemoteLocation):
        raise StorageError(f"Cannot write {destination.file}. Write to a folder, and publish that with `hf upload`.")
    return uploading(destination.file, key, partial(_old_output, destination))


def _layout(checkpoint: Checkpoint, format: str) -> Layout:
    try:
        return formats.module(formats.WRITTEN_FORMATS[format][0]).layout(checkpoint)
    except UnicodeEncodeError as error:
        raise FormatError(f"The text {error.object[:200]!r} is not valid Unicode, so it cannot be stored.") from error


def _portable(checkpoint: Checkpoint) -> Checkpoint:
    return replace(checkpoint, folder=None, closers=())


def _write_on_worker(draft: "Draft | Upload", name: str, part: Checkpoint, format: str) -> None:
    if draft.has(name):  # dask also repeats a dead worker's finished tasks, if their results were not yet fetched.
        return
    with draft.receive(name) as path:
        write_file(_layout(part, format), path)


def split(checkpoint: Checkpoint, shard_bytes: int | None) -> list[Checkpoint]:
    """Shards of at most `shard_bytes`, except where one tensor is larger. The first holds the tree and the extras."""
    if shard_bytes is None or checkpoint.nbytes <= shard_bytes or len(checkpoint) == 1:
        return [checkpoint]
    groups: list[dict[str, Tensor]] = [{}]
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


def _old_output(destination: Destination) -> list[str]:
    """The files of the output that is there now, the index first. Other files in the folder are not ours."""
    target = destination.file
    names = [target.name] * target.is_file()
    index = target.parent.child(target.name + INDEX_SUFFIX)
    if not index.is_file():
        return names
    with contextlib.suppress(FormatError):  # A damaged index names nothing.
        names += [name for name in weight_map(index).values() if _is_shard_name(name, target.name)]
    return list(dict.fromkeys([index.name, *names]))


def _is_shard_name(name: str, target: str) -> bool:
    return name == PureWindowsPath(name).name and name.endswith((".safetensors", os.path.splitext(target)[1]))


def _shard_names(name: str, total: int, taken: set[str]) -> list[str]:
    """The usual shard names, marked with a generation if any is taken: the old index must stay true until the swap."""
    stem, suffix = os.path.splitext(name)
    taken = set(map(str.casefold, taken))  # To macOS and Windows, letter case makes no other file.

    def generations() -> Iterator[list[str]]:
        for generation in count(1):
            mark = f"-v{generation}" if generation > 1 else ""
            yield [f"{stem}{mark}-{number:05}-of-{total:05}{suffix}" for number in range(1, total + 1)]

    return next(names for names in generations() if taken.isdisjoint(map(str.casefold, names)))


def _index(shards: dict[str, Checkpoint]) -> bytes:
    homes = {name: home for home, shard in shards.items() for name in shard}
    total = sum(shard.nbytes for shard in shards.values())
    return json.dumps({"metadata": {"total_size": total}, "weight_map": homes}, indent=2).encode()
