"""torch's optimizers, whose state is stored under their parameters' names and not their positions."""

from typing import Any

import torch

from weightport.core.errors import LoadError
from weightport.frameworks import Template
from weightport.tensors.extras import lookup
from weightport.training.objects import Holder, Opening, Place, blank, blanked, joined


class TorchOptimizer(Holder):
    has_one_library = True

    def kind(self, value: Any) -> str:
        return type(value).__name__

    def get(self, value: Any, place: Place) -> Any:
        """The state dict, which `load_state_dict` still takes, with the parameters' shapes added."""
        tree, parameters = value.state_dict(), _parameters(value)
        positions = [key for group in tree["param_groups"] for key in group["params"]]
        keys = dict(zip(positions, _names(parameters, place) or positions, strict=True))
        return {
            **tree,
            "state": {keys.get(position, position): entry for position, entry in tree["state"].items()},
            "param_groups": [{**group, "params": [keys[i] for i in group["params"]]} for group in tree["param_groups"]],
            "shapes": {key: str(list(each.shape)) for key, each in zip(keys.values(), parameters, strict=True)},
        }

    def open(self, value: Any, saved: Any, place: Place) -> Opening:
        if any(parameter.is_meta for parameter in _parameters(value)):
            raise LoadError(
                f"{place.name!r} holds parameters on the meta device, which restoring replaces. "
                "Call the model's `to_empty` before making the optimizer."
            )
        groups = _keys_by_group(value, saved, place)
        parameters = dict(zip((key for keys in groups for key in keys), _parameters(value), strict=True))
        state, stored = {}, saved.get("state", {})
        for key, parameter in parameters.items():
            shape = str(list(parameter.shape))
            if not place.is_renamed and (before := saved.get("shapes", {}).get(key, shape)) != shape:
                raise LoadError(f"{place.name!r} was saved for a parameter {key!r} of the shape {before}, not {shape}.")
            # After a recipe, a name is one level of the tree for each of its segments.
            if (entry := stored[key] if key in stored else lookup(stored, str(key))) is not None:
                state[key] = _spread_as(parameter, entry)
        if not place.is_renamed:  # Some optimizers keep values that belong to no parameter.
            state |= {key: blanked(entry, lambda _: "torch") for key, entry in stored.items() if key not in parameters}
        like = blanked({key: part for key, part in saved.items() if key != "state"}, lambda _: "torch")

        def close(filled: Any) -> Any:
            ordered = [{**group, "params": keys} for group, keys in zip(filled["param_groups"], groups, strict=True)]
            value.load_state_dict({**filled, "param_groups": ordered})
            for key in state.keys() & parameters.keys():
                _undo_conversions(parameters[key], value.state[parameters[key]], filled["state"][key])
            return value

        return {**like, "state": state}, close


def _parameters(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _names(parameters: list[Any], place: Place) -> list[Any]:
    """The parameters' names in the state; nothing unless all of them are in it."""
    known = {id(slot.array): name for name, slot in reversed(place.template.slots.items())}
    return [known[id(each)] for each in parameters] if all(id(each) in known for each in parameters) else []


def _keys_by_group(optimizer: Any, saved: Any, place: Place) -> list[list[Any]]:
    """For each parameter, the key of its saved state: its name where both sides know it, else by position."""
    before = [group["params"] for group in saved["param_groups"]]
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    if sizes != (saved_sizes := list(map(len, before))):
        raise LoadError(f"{place.name!r} has parameter groups of the sizes {sizes}, but was saved with {saved_sizes}.")
    names, keys = _names(_parameters(optimizer), place), [key for group in before for key in group]
    if not names or not isinstance(keys[0], str):
        return before
    remaining = (joined(place.subtree, name) for name in names)
    now = [[next(remaining) for _ in range(size)] for size in sizes]
    for index, (old, new) in enumerate(zip(before, now, strict=True)):
        if not place.is_renamed and (strangers := set(new) - set(old)):
            raise LoadError(f"{place.name!r} has {min(strangers)!r} in parameter group {index}, but was saved without.")
    return now


def _spread_as(parameter: Any, entry: Any) -> Any:
    """A template for one parameter's state, in which what has its shape is sharded as it is."""
    template = Template(entry)
    return template.put(
        {
            name: torch.empty_like(parameter, dtype=getattr(torch, slot.type.name), device="meta")
            if slot.shape == parameter.shape and name != "step"
            else blank(slot.array, "torch")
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
