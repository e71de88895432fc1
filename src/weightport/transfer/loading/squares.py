"""Square matrices that may be stored the other way round, as those of GPT-2's `Conv1D` are.

A file shows no layer types, and a square matrix fits either way. But a bias shows which axis of any other matrix is
the outputs, and a layer is probably of the same class as those that have its parent or its name.
"""

from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase

from weightport.core.names import listing
from weightport.frameworks.conventions.layers import UNKNOWN, recorded
from weightport.tensors.checkpoint import Checkpoint
from weightport.transfer.loading.layouts import Target
from weightport.transfer.loading.origins import stated_convention
from weightport.transfer.loading.supply import Supply


def doubt(source: Checkpoint, given: Supply, adapted: Supply, target: Target) -> str:
    """What to say if such matrices pass any recipe unchanged, and are then taken for those of built-in layers."""
    suspects = {id(source[name]) for name in _suspects(source)}
    if not suspects or target.convention is None:
        return ""
    unchanged = set(given.sources(name for name, tensor in given.tensors.items() if id(tensor) in suspects))
    paths = []
    for name in filter(target.template.slots.__contains__, adapted.tensors):
        path, _, leaf = name.rpartition(".")
        is_translated = id(adapted.tensors[name]) not in suspects
        has_outputs_first = leaf == "weight" and target.layers.get(name, UNKNOWN).form == "linear"
        is_taken_for_linear = unchanged.intersection(adapted.sources([name])) and (is_translated or has_outputs_first)
        if is_taken_for_linear and not any(fnmatchcase(path, pattern) for pattern in target.choices):
            paths.append(path)
    if not paths:
        return ""
    return (
        f"These square layers fit either way round, but their neighbours in {source.origin} are stored as (inputs, "
        f"outputs), unlike a built-in linear layer:\n{listing(paths)}\n"
        "Transpose their weights with a recipe too. If they are built-in layers, say so with layers={'*': 'linear'}."
    )


def _suspects(source: Checkpoint) -> Iterator[str]:
    if stated_convention(source) == "burn":  # There, the built-in layer has its inputs first.
        return
    tensors = source.tensors
    biases = {f"{name.removesuffix('bias')}weight": bias for name, bias in tensors.items() if name.endswith(".bias")}
    shapes = {name: tensors[name].shape for name in biases if name in tensors and tensors[name].ndim == 2}
    witnesses = [name for name, (rows, columns) in shapes.items() if rows != columns == biases[name].size]
    layers = recorded(source) if witnesses else {}
    families = {family for name in witnesses for family in _families(name, layers)}
    for name, (rows, columns) in shapes.items() if families else ():
        if rows == columns > 1 and not families.isdisjoint(_families(name, layers)):
            yield name


def _families(weight: str, layers: Mapping[str, object]) -> list[tuple[object, ...]]:
    """Our own files record which layers are handwritten, and those are no kin of the others."""
    parent, _, module = weight.removesuffix(".weight").rpartition(".")
    families = [("parent", parent)] if module.isdecimal() else [("parent", parent), ("name", module)]
    return [(*family, layers.get(weight)) for family in families]
