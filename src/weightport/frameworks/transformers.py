"""What the torch models of Hugging Face's transformers know about their own checkpoints."""

import sys
from collections.abc import Iterable
from typing import Any

from weightport.core.names import natural_key


def is_model(module: Any) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def stored_names(model: Any, stored: Iterable[str]) -> dict[str, str]:
    """For the model's names, those among `stored` from which `from_pretrained` would take the values as they are."""
    try:
        return _renamed_by_transformers(model, stored) if is_model(model) else {}
    except (KeyError, AttributeError, TypeError):  # Its table is private, and exists only since version 5.
        return {}


def _renamed_by_transformers(model: Any, stored: Iterable[str]) -> dict[str, str]:
    mapping, loading = sys.modules["transformers.conversion_mapping"], sys.modules["transformers.core_model_loading"]
    rules, state = mapping.get_model_conversion_mapping(model), model.state_dict()
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    found = {}
    for name in sorted(stored, key=natural_key):  # Some renamings depend on what came before.
        new, converter = loading.rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if new in state and converter is None:
            found[new] = name
        elif name in state:
            found[name] = name
    return found
