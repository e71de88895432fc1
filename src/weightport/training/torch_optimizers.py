"""torch's optimizers, whose state is stored under their parameters' names and not their positions."""

from typing import Any

import torch

from weightport.core.errors import LoadError
from weightport.frameworks import Template
from weightport.tensors.extras import lookup
from weightport.training.accessors import Accessor, Restoration, class_name
from weightport.training.saved import Saved, joined, placeholder, with_placeholders


class TorchOptimizer(Accessor):
    knows_library = True

    def kind(self, value: Any) -> str:
        return class_name(value)

    def get(self, value: Any, state: Template) -> Any:
        """The state dict, which `load_state_dict` still takes, with the parameters' shapes added."""
        tree, parameters = value.state_dict(), _parameters(value)
        positions = [key for group in tree["param_groups"] for key in group["params"]]
        keys = dict(zip(positions, _names(parameters, state) or positions, strict=True))
        return {
            **tree,
            "state": {keys.get(position, position): entry for position, entry in tree["state"].items()},
            "param_groups": [{**group, "params": [keys[i] for i in group["params"]]} for group in tree["param_groups"]],
            "shapes": {key: _shape_text(each) for key, each in zip(keys.values(), parameters, strict=True)},
        }

    def restoration(self, value: Any, name: str, state: Template, saved: Saved) -> Restoration:
        if any(parameter.is_meta for parameter in _parameters(value)):
            raise LoadError(
                f"{name!r} holds parameters on the meta device, which restoring replaces. "
                "Call the model's `to_empty` before making the optimizer."
            )
        stored = saved.lazy_tree(name)
        if not isinstance(stored, dict) or "param_groups" not in stored:
            raise LoadError(f"{name!r} is a torch optimizer in the template, but something else was saved there.")
        groups = _keys_by_group(value, name, stored, state, saved)
        parameters = dict(zip((key for keys in groups for key in keys), _parameters(value), strict=True))
        entries = stored.pop("state", {})
        if saved.is_renamed:  # A name is then one level of the tree for each of its segments.
            entries = {key: entry for key in parameters if (entry := lookup(entries, str(key))) is not None}
        else:
            _check_shapes(name, parameters, stored.get("shapes", {}))
        # Some optimizers keep values that belong to no parameter.
        entries = {
            key: _sharded_like(parameters[key], entry) if key in parameters else _on_meta(entry)
            for key, entry in entries.items()
        }

        def finish(filled: Any) -> None:
            ordered = [{**group, "params": keys} for group, keys in zip(filled["param_groups"], groups, strict=True)]
            value.load_state_dict({**filled, "param_groups": ordered})
            for key in entries.keys() & parameters.keys():
                _undo_conversions(parameters[key], value.state[parameters[key]], filled["state"][key])

        return Restoration({**_on_meta(stored), "state": entries}, finish)


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _names(parameters: list[Any], state: Template) -> list[Any]:
    """The parameters' names in the state; nothing unless all of them are in it."""
    known = {id(slot.array): name for name, slot in reversed(state.slots.items())}
    return [known[id(each)] for each in parameters] if all(id(each) in known for each in parameters) else []


def _keys_by_group(optimizer: Any, name: str, stored: Any, state: Template, saved: Saved) -> list[list[Any]]:
    """For each parameter, the key of its saved state: its name where both sides know it, else by position."""
    before = [group["params"] for group in stored["param_groups"]]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != (saved_sizes := list(map(len, before))):
        raise LoadError(f"{name!r} has parameter groups of the sizes {sizes}, but was saved with {saved_sizes}.")
    names = _names(_parameters(optimizer), state)
    if not names or not all(isinstance(key, str) for keys in before for key in keys):
        return before
    remaining = (joined(saved.subtree, each) for each in names)
    now = [[next(remaining) for _ in range(size)] for size in sizes]
    for index, (old, new) in enumerate(zip(before, now, strict=True)):
        if not saved.is_renamed and (added := set(new) - set(old)):
            raise LoadError(f"{name!r} has {min(added)!r} in parameter group {index}, but was saved without.")
    return now


def _shape_text(parameter: Any) -> str:
    return str(list(parameter.shape))


def _check_shapes(name: str, parameters: dict[Any, Any], saved_shapes: dict[Any, str]) -> None:
    for key, parameter in parameters.items():
        shape = _shape_text(parameter)
        if (before := saved_shapes.get(key, shape)) != shape:
            raise LoadError(f"{name!r} was saved for a parameter {key!r} of the shape {before}, not {shape}.")


def _on_meta(tree: Any) -> Any:
    return with_placeholders(tree, lambda _: "torch")


def _sharded_like(parameter: Any, entry: Any) -> Any:
    """A template for one parameter's state, in which what has its shape is sharded as it is."""
    template = Template(entry)
    return template.put(
        {
            name: torch.empty_like(parameter, dtype=getattr(torch, slot.type.name), device="meta")
            if slot.shape == parameter.shape and name != "step"
            else placeholder(slot.array, "torch")
            for name, slot in template.slots.items()
        }
    )


def _undo_conversions(parameter: Any, loaded: dict[str, Any], saved: dict[str, Any]) -> None:
    """`load_state_dict` rounds all state to the parameter's dtype, and fused kernels need the parameter's strides."""
    for key, value in saved.items():
        if not torch.is_tensor(value) or key == "step":
            continue
        if value.shape == parameter.shape and value.stride() != parameter.stride():
            loaded[key] = torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        elif value.dtype != loaded[key].dtype:
            loaded[key] = value.to(loaded[key].device)
