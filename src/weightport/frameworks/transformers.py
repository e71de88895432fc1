"""What the torch models of Hugging Face's transformers know about their own checkpoints."""

import sys
from collections.abc import Iterable
from typing import Any

from weightport.core.names import natural_key


def is_model(module: Any) -> bool:
    return isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def stored_names(model: Any, stored: Iterable[str]) -> dict[str, str]:
    """For the model's names, those among `stored` from which `from_pretrained` would take the values as they are."""
    mapping = sys.modules.get("transformers.conversion_mapping")  # Since version 5.
    if mapping is None or not is_model(model):
        return {}
    loading = sys.modules["transformers.core_model_loading"]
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
