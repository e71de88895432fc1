"""An Orbax folder is one tree, a step of named items, or a manager's numbered steps."""

import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from weightport import formats
from weightport.core.errors import FormatError
from weightport.formats import flax
from weightport.formats.orbax import ocdbt, trees
from weightport.formats.orbax.trees import AGGREGATE, METADATA
from weightport.formats.request import Request
from weightport.storage.locations import Location
from weightport.tensors.checkpoint import Checkpoint

_STEP_METADATA, _COMMIT = "_CHECKPOINT_METADATA", "commit_success.txt"
_UNFINISHED = ".orbax-checkpoint-tmp"
_UNNAMED_ITEM, _METRICS_ITEM = "default", "metrics"
_MAX_ITEM_DEPTH = 3
_TREE_HANDLER = re.compile(r"\.(PyTree|Standard)\w*Handler$")
_JSON_ITEM_FILES = ("metadata", "metrics", "data.json")
_STEP = re.compile(r"(.+_)?([0-9]{1,18})")

_TreeReader = Callable[[Location], Any]


def sniff_folder(names: Sequence[str], folder: Location) -> bool:
    steps = _steps(names)
    if steps and not _is_marked(names):
        return _is_step(folder.child(steps[0]))
    return _is_step(folder)


def read_folder(request: Request) -> Checkpoint:
    folder = request.location
    names = folder.names()
    if not _is_marked(names) and (steps := _steps(names)):
        folder = _latest_finished(folder, steps)
    elif not _is_finished(folder):
        raise FormatError(f"{folder} is an Orbax save that did not finish. Open an earlier step.")
    with ExitStack() as opened:
        tree = _read_step(folder, partial(trees.read_tree, opened=opened, verify=request.verify))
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
    return folder.child(_STEP_METADATA).is_file() or _is_tree(folder) or any(map(_is_tree, _items(folder).values()))


def _is_tree(folder: Location) -> bool:
    if folder.child(METADATA).is_file() or folder.child(ocdbt.MANIFEST).is_file():
        return True
    if not folder.child(AGGREGATE).is_file():
        return False
    # TensorFlow has a text file of this name.
    with closing(folder.child(AGGREGATE).open()) as file:
        return formats.starts_as("flax", bytes(file.read(0, min(file.size, 16))))


def _items(folder: Location) -> dict[str, Location]:
    names = [name for name in folder.names() if not name.startswith(".") and _UNFINISHED not in name]
    return {name: item for name in names if (item := folder.child(name)).is_folder()}


def _step_record(step: Location) -> dict[str, Any]:
    record = step.child(_STEP_METADATA).read_json() if step.child(_STEP_METADATA).is_file() else {}
    return record if isinstance(record, dict) else {}


def _is_finished(step: Location) -> bool:
    """Object stores cannot rename, so there an unfinished save has its final name, but no record of a commit."""
    if _UNFINISHED in step.name:
        return False
    return step.child(_COMMIT).is_file() or _step_record(step).get("commit_timestamp_nsecs", 0) is not None


def _latest_finished(manager: Location, steps: Sequence[str]) -> Location:
    for name in steps:
        if _is_finished(manager.child(name)):
            return manager.child(name)
    raise FormatError(f"{manager} holds only Orbax saves that did not finish.")


def _read_step(step: Location, read_tree: _TreeReader) -> Any:
    if _is_tree(step):
        return read_tree(step)
    handlers = _step_record(step).get("item_handlers")
    for name, handler in handlers.items() if isinstance(handlers, dict) else ():
        if _TREE_HANDLER.search(str(handler)) and not _is_tree(step / name):
            raise FormatError(f"{step} lacks its item {name!r}. Copy it again, or open one of its other items.")
    # Only in what is surely one save do the folders further down belong to it.
    items = _read_items(step, read_tree, _MAX_ITEM_DEPTH if handlers else 1)
    if not items:
        raise FormatError(f"{step} is an Orbax checkpoint that holds no item. Copy the whole folder again.")
    return items[_UNNAMED_ITEM] if items.keys() - {_METRICS_ITEM} == {_UNNAMED_ITEM} else items


def _read_items(folder: Location, read_tree: _TreeReader, depth: int) -> dict[str, Any]:
    """Each item is a tree, a JSON document, or more items."""
    items = {}
    for name, item in _items(folder).items():
        if _is_tree(item):
            items[name] = read_tree(item)
        elif documents := [item.child(file) for file in _JSON_ITEM_FILES if item.child(file).is_file()]:
            items[name] = documents[0].read_json()
        elif depth > 1 and (inner := _read_items(item, read_tree, depth - 1)):
            items[name] = inner
    return items
