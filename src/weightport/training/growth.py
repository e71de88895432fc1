"""Parts of a state that grow as a run goes on, such as a history of losses. They take the size that was saved."""

import copy
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from weightport import frameworks
from weightport.frameworks import Template
from weightport.frameworks.walking import Node, put
from weightport.training.accessors import is_instance
from weightport.training.leniency import Leniency
from weightport.training.saved import Saved, joined

_HISTORIES = (list, Counter, defaultdict)


def with_room_for(saved: Saved, template: Template, leniency: Leniency) -> Template:
    """The template, in which whatever may grow has the saved outline. The user's containers are not changed."""
    missing = template.leaves.keys() - saved.leaves.keys()
    unused = saved.leaves.keys() - template.leaves.keys()
    unused |= {name for name, like in template.values.items() if like is None and name in saved.checkpoint.tensors}
    different = _with_ancestors(missing | unused)
    refused = _with_ancestors(
        [name for name in missing if not leniency.allows_missing(name)]
        + [name for name in unused - saved.local if not leniency.allows_unused(name)]
    )

    def resized(node: Node, name: str) -> Iterator[tuple[Node, Any]]:
        if name not in different or node.is_module:
            return
        if _is_unbuilt_keras_optimizer(node.value):
            yield from _built(node, template)
        elif (_is_empty(node.value) or (name in refused and _may_grow(node.value))) and saved.has(name):
            yield from _as_saved(node, saved.placeholders(name))
        else:
            for key, child in node.children() or ():
                yield from resized(child, joined(name, str(key)))

    if not (changes := list(resized(template.root, ""))):
        return template
    put(changes)
    return Template(template.tree)


def like_container(like: Any, value: Any) -> Any:
    """A saved dict as one of the template's class, such as a `defaultdict` with its factory."""
    if not (isinstance(like, dict) and isinstance(value, dict)):
        return value
    container = copy.copy(like)
    container.clear()
    for key, member in value.items():
        container[key] = member
    return container


def _with_ancestors(names: Iterable[str]) -> set[str]:
    found = set()
    for name in names:
        while name not in found:
            found.add(name)
            name = name.rpartition(".")[0]
    return found


def _is_empty(value: Any) -> bool:
    return isinstance(value, list | dict) and not value


def _may_grow(value: Any) -> bool:
    """A list of layers does not: another length means another model."""
    return value is None or (type(value) in _HISTORIES and _holds_only_scalars(value))


def _holds_only_scalars(value: Any) -> bool:
    if type(value) in (list, tuple):
        return all(map(_holds_only_scalars, value))
    if type(value) in (dict, Counter, defaultdict, OrderedDict):
        return all(map(_holds_only_scalars, value.values()))
    return isinstance(value, int | float | str | None) or (frameworks.is_array(value) and not value.shape)


def _as_saved(node: Node, value: Any) -> Iterator[tuple[Node, Any]]:
    if node.value is None or isinstance(value, list if isinstance(node.value, list) else dict):
        yield node, like_container(node.value, value)


def _is_unbuilt_keras_optimizer(value: Any) -> bool:
    return is_instance(value, "keras", "Optimizer") and not value.built


def _built(optimizer: Node, template: Template) -> Iterator[tuple[Node, Any]]:
    """Make the variables that training would, if the model that was compiled with the optimizer is at hand."""
    for model in template.outermost_modules():
        if getattr(model.value, "optimizer", None) is optimizer.value:
            model.value.optimizer.build(model.value.trainable_variables)
            yield optimizer, optimizer.value
