"""What live layers show about their weights, and the record of it that our files keep."""

from functools import cache
from typing import Any

import msgspec

from weightport.core.errors import FormatError
from weightport.frameworks.conventions.forms import Layer
from weightport.frameworks.conventions.table import CONVENTIONS
from weightport.frameworks.kinds import kind
from weightport.frameworks.slots import Template
from weightport.frameworks.walking import modules
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.records import LAYERS_KEY

UNKNOWN = Layer()
CUSTOM = Layer("custom")
RANDOM_STATE = Layer("random_state")


def of_model(template: Template, convention: str) -> dict[str, Layer]:
    """The layer around each array for which that can matter, by the array's name."""
    by_path = cache(lambda: dict(modules(template.tree)))
    leaf_names = CONVENTIONS[convention].leaf_names
    found = {}
    for name, slot in template.slots.items():
        path, _, leaf = name.rpartition(".")
        if slot.is_random_state:
            found[name] = RANDOM_STATE
        elif len(slot.shape) > 1 and leaf in leaf_names:
            owner, member = slot.node.owner, slot.node.box or slot.node
            is_attribute = member.parent is owner and member.key == leaf
            found[name] = _layer(owner.value if owner and is_attribute else by_path().get(path))
        elif path.endswith("batch_state_index"):
            found[name] = Layer("norm", momentum=getattr(by_path().get(path.rpartition(".")[0]), "momentum", None))
    return found


def _layer(module: Any) -> Layer:
    form = kind(module)
    if form is None:
        return CUSTOM
    settings = vars(module)
    if not settings.get("reset_after", True) or not _contracts_leading_axes(settings.get("equation")):
        return CUSTOM
    if form != "conv_transpose":
        return _plain_layer(form)
    return Layer(f"{form}_kernel" if settings.get("transpose_kernel") else form, settings.get("groups", 1))


@cache
def _plain_layer(form: str) -> Layer:
    return Layer("norm" if form.endswith("_norm") else form)


def _contracts_leading_axes(equation: str | None) -> bool:
    """Whether a layer given by an einsum equation keeps its kernel as (inputs, outputs)."""
    if equation is None:
        return True
    operands, _, result = equation.partition("->")
    inputs, kernel = operands.split(",")
    return kernel == "".join([a for a in inputs if a not in result] + [a for a in result if a not in inputs])


def record(template: Template, convention: str) -> dict[str, str]:
    """Metadata that lists the layers. Plain matrices, which are most, need no mention."""
    groups: dict[Layer, list[str]] = {}
    for name, layer in of_model(template, convention).items():
        if layer.form != "linear" or len(template.slots[name].shape) > 2:
            groups.setdefault(layer, []).append(name)
    return {LAYERS_KEY: msgspec.json.encode(list(groups.items())).decode()} if groups else {}


def recorded(checkpoint: Checkpoint) -> dict[str, Layer]:
    try:
        groups = msgspec.json.decode(checkpoint.metadata.get(LAYERS_KEY, "[]"), type=list[tuple[Layer, list[str]]])
    except msgspec.DecodeError as error:
        raise FormatError(f"{checkpoint.origin} is damaged: its {LAYERS_KEY} metadata is malformed.") from error
    return {name: layer for layer, names in groups for name in names}
