"""The transformers model that a port must match: pretrained, or tiny with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

Size = Literal["tiny", "real"]
Arrays = dict[str, np.ndarray]


@dataclass(frozen=True)
class Reference:
    hub: str
    architecture: str
    """The name of a model class in transformers."""
    tiny: dict[str, Any]
    """The tiny model's config."""
    inputs: Callable[[Any, np.random.Generator], Arrays]
    """Example keyword arguments, given the config."""
    output: str = "logits"

    def create(self, size: Size, dtype: str) -> Any:
        import torch
        import transformers

        architecture = getattr(transformers, self.architecture)
        if size == "real":
            model = architecture.from_pretrained(self.hub, dtype=torch.float32, attn_implementation="eager")
        else:
            with torch.random.fork_rng():
                torch.manual_seed(0)
                model = architecture(architecture.config_class(**self.tiny, attn_implementation="eager"))
                randomize(model)
        model.config.use_cache = False
        # Unlike `model.to`, this leaves tables that are computed, such as RoPE's frequencies, in full precision.
        for tensor in _stored_floats(model).values():
            tensor.data = tensor.data.to(getattr(torch, dtype))
        return model.eval()


def _stored_floats(model: Any) -> dict[str, Any]:
    return {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if tensor.is_floating_point()}


def randomize(model: Any) -> None:
    """Give every tensor its own values, at scales that keep activations near 1, so that no mix-up goes unseen."""
    for name, parameter in _stored_floats(model).items():
        tensor = parameter.data
        if tensor.ndim > 1:
            tensor.normal_(0, max(tensor[0].numel(), 4) ** -0.5)
        elif name.endswith(("bias", "running_mean")):
            tensor.normal_(0, 0.2)
        else:
            tensor.uniform_(0.6, 1.4)


def token_ids(config: Any, rng: np.random.Generator, length: int = 11) -> np.ndarray:
    """Two sequences, clear of the special tokens at either end of the vocabulary."""
    return rng.integers(5, config.vocab_size - 5, (2, length))


def padded_text(config: Any, rng: np.random.Generator) -> Arrays:
    """A batch whose second sequence is shorter than the first."""
    ids = token_ids(config, rng)
    mask = np.ones_like(ids)
    mask[1, -3:] = 0
    return {"input_ids": np.where(mask, ids, config.pad_token_id), "attention_mask": mask}


def images(size: int, rng: np.random.Generator, batch: int = 2) -> Arrays:
    return {"pixel_values": rng.standard_normal((batch, 3, size, size), np.float32)}
