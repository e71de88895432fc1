"""Records Flax NNX modules."""

from __future__ import annotations

from typing import Any

from flax import nnx

from weightport.tracing.recorders.tagged import TaggingRecorder


class NnxRecorder(TaggingRecorder):
    framework = "nnx"
    base = nnx.Module
    tag_attribute = "_weightport_tag"

    def copy(self, model: Any) -> Any:
        return nnx.clone(model)
