"""What a source or a model shows about the convention that it follows."""

from weightport.frameworks import Template
from weightport.frameworks.conventions import CONVENTIONS
from weightport.tensors.checkpoint import CONVENTION_KEY, Checkpoint
from weightport.tensors.records import RECIPE_KEY

_BY_FORMAT_NOTE = {"pt": "torch", "mlx": "mlx"}


def has_been_converted(checkpoint: Checkpoint) -> bool:
    return RECIPE_KEY in checkpoint.metadata


def stated_convention(checkpoint: Checkpoint) -> str | None:
    """What a source says about itself, in our metadata, in that of others, or by its format."""
    implied = _BY_FORMAT_NOTE.get(checkpoint.metadata.get("format", ""))
    if checkpoint.format.startswith("torch") and not has_been_converted(checkpoint):
        implied = "torch"
    stated = checkpoint.metadata.get(CONVENTION_KEY, implied)
    return stated if stated in CONVENTIONS else None


def convention_of_tree(template: Template) -> str | None:
    """A tree of arrays shows its convention only by the names of its leaves."""
    slots = template.slots.values()
    if any(slot.node.owner for slot in slots):
        return None
    leaves = {slot.name.rpartition(".")[2] for slot in slots}
    has_state = isinstance(template.tree, tuple) and "scale" in leaves
    has_haikus_leaves = "kernel" not in leaves and (has_state or leaves & {"w", "embeddings", "offset"})
    if has_haikus_leaves and all(len(slot.path) in (2, 3) for slot in slots):
        return "haiku"
    return "linen" if leaves & {"kernel", "embedding", "scale"} else None
