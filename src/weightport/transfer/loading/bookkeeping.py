"""What training leaves beside the weights, and the frameworks' own loaders neither require nor mind."""

from weightport.frameworks import Template
from weightport.tensors.derived import zeros
from weightport.transfer.loading.supply import Supply

_COUNTER = "num_batches_tracked"


def without_keras_optimizer(supply: Supply, template: Template) -> Supply:
    """Keras writes a compiled model's optimizer into every file of its weights, and so does a trainer's step."""
    names = [name for name in supply.tensors if ".vars." in name and "optimizer." in name]
    return supply.without([name for name in names if name not in template.slots])


def with_the_models_counters(supply: Supply, template: Template) -> Supply:
    """Old torch files and frozen batch norms have no batch counter, which no output depends on."""
    given, slots = supply.tensors, template.slots
    counters = [name for name in given.keys() ^ slots.keys() if name.endswith(_COUNTER)]
    means = {name: f"{name.removesuffix(_COUNTER)}running_mean" for name in sorted(counters)}
    odd = [name for name, mean in means.items() if mean in given and mean in slots]
    started = {name: (zeros(slots[name].shape, slots[name].type), ()) for name in odd if name in slots}
    return supply.without([name for name in odd if name in given]).changed(started)
