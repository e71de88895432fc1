"""An Orbax folder is one tree, a step of named items, or a manager's numbered steps."""

import re
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

from weightport.core.errors import FormatError
from weightport.formats import flax
from weightport.formats.orbax import ocdbt
from weightport.formats.orbax.trees import AGGREGATE, METADATA, read_tree
from weightport.formats.request import Request
from weightport.storage.locations import Location
from weightport.tensors.checkpoint import Checkpoint

_STEP_METADATA, _COMMIT = "_CHECKPOINT_METADATA", "commit_success.txt"
_UNFINISHED = ".orbax-checkpoint-tmp"
_UNNAMED_ITEM = "default"
_JSON_ITEM_FILES = ("metadata", "metrics", "data.json")
_STEP = re.compile(r"(.+_)?([0-9]{1,18})")


def sniff_folder(names: Sequence[str], folder: Location) -> bool:
    steps = _steps(names)
    if steps and not _is_marked(names):
        return _is_step(folder / steps[0])
    return _is_step(folder)


def read_folder(request: Request) -> Checkpoint:
    folder = request.location
    names = folder.names()
    if not _is_marked(names) and (steps := _steps(names)):
        folder = _latest_finished(folder, steps)
    elif not _is_finished(folder):
        raise FormatError(f"{folder} is an Orbax save that did not finish. Open an earlier step.")
    with ExitStack() as opened:
        tree = read_tree(folder, opened) if _is_tree(folder) else _read_items(folder, opened)
        checkpoint = Checkpoint.from_tree(tree, str(folder), format="orbax")
        return replace(checkpoint, metadata=flax.implied_metadata(checkpoint), closers=(opened.pop_all().close,))


def _is_marked(names: Sequence[str]) -> bool:
    """Whether these are the names in one save, whose items or arrays may well end in numbers."""
    return not {METADATA, _STEP_METADATA, ocdbt.MANIFEST, AGGREGATE}.isdisjoint(names)


def _steps(names: Sequence[str]) -> list[str]:
    """The names that are numbered alike, highest first."""
    matches = [match for name in names if (match := _STEP.fullmatch(name))]
    bare = [match for match in matches if not match[1]]
    if not bare and len({match[1] for match in matches}) > 1:
        return []
    return [match[0] for match in sorted(bare or matches, key=lambda match: -int(match[2]))]


def _is_step(folder: Location) -> bool:
    if not folder.is_folder():
        return False
    return (folder / _STEP_METADATA).is_file() or _is_tree(folder) or any(map(_is_tree, _items(folder).values()))


def _is_tree(folder: Location) -> bool:
    if (folder / METADATA).is_file() or (folder / ocdbt.MANIFEST).is_file():
        return True
    if not (folder / AGGREGATE).is_file():
        return False
    # TensorFlow has a text file of this name.
    with closing((folder / AGGREGATE).open()) as file:
        return flax.sniff(bytes(file.read(0, min(file.size, 16))), file)


def _items(folder: Location) -> dict[str, Location]:
    names = [name for name in folder.names() if not name.startswith(".") and _UNFINISHED not in name]
    return {name: item for name in names if (item := folder / name).is_folder()}


def _is_finished(step: Location) -> bool:
    """Object stores cannot rename, so there an unfinished save has its final name, but no record of a commit."""
    if _UNFINISHED in step.name:
        return False
    if (step / _COMMIT).is_file() or not (step / _STEP_METADATA).is_file():
        return True
    record = (step / _STEP_METADATA).read_json()
    return not isinstance(record, dict) or record.get("commit_timestamp_nsecs", 0) is not None


def _latest_finished(manager: Location, steps: Sequence[str]) -> Location:
    for name in steps:
        if _is_finished(manager / name):
            return manager / name
    raise FormatError(f"{manager} holds only Orbax saves that did not finish.")


def _read_items(step: Location, opened: ExitStack) -> Any:
    items = _items(step)
    trees = {name: read_tree(item, opened) for name, item in items.items() if _is_tree(item)}
    if not trees:
        raise FormatError(f"{step} is an Orbax checkpoint that holds no tree of arrays. Copy the whole folder again.")
    if list(trees) == [_UNNAMED_ITEM]:
        return trees[_UNNAMED_ITEM]
    documents = {
        name: (item / file).read_json()
        for name, item in items.items()
        for file in _JSON_ITEM_FILES
        if name not in trees and (item / file).is_file()
    }
    return trees | documents
