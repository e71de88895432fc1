"""ResNet-50 in Flax NNX: channels last, one flat list of blocks, and BatchNorm statistics."""

import jax.numpy as jnp
from flax import nnx

from benchmarks.ports.faults import Cause, Edit, Fault, changed, never_loaded, swapped, transposed
from benchmarks.ports.frameworks import NNX
from benchmarks.ports.reference import Reference, images


class Projection(nnx.Module):
    def __init__(self, inputs, outputs, stride, rngs):
        self.conv = nnx.Conv(inputs, outputs, (1, 1), stride, use_bias=False, rngs=rngs)
        self.bn = nnx.BatchNorm(outputs, rngs=rngs)

    def __call__(self, x):
        return self.bn(self.conv(x))


class Bottleneck(nnx.Module):
    def __init__(self, inputs, outputs, stride, rngs):
        width = outputs // 4
        self.reduce = nnx.Conv(inputs, width, (1, 1), use_bias=False, rngs=rngs)
        self.spatial = nnx.Conv(width, width, (3, 3), stride, padding=1, use_bias=False, rngs=rngs)
        self.expand = nnx.Conv(width, outputs, (1, 1), use_bias=False, rngs=rngs)
        self.bn1 = nnx.BatchNorm(width, rngs=rngs)
        self.bn2 = nnx.BatchNorm(width, rngs=rngs)
        self.bn3 = nnx.BatchNorm(outputs, rngs=rngs)
        self.skip = Projection(inputs, outputs, stride, rngs) if inputs != outputs else None

    def __call__(self, x):
        identity = self.skip(x) if self.skip else x
        x = nnx.relu(self.bn1(self.reduce(x)))
        x = nnx.relu(self.bn2(self.spatial(x)))
        return nnx.relu(self.bn3(self.expand(x)) + identity)


class Stem(nnx.Module):
    def __init__(self, width, rngs):
        self.conv = nnx.Conv(3, width, (7, 7), 2, padding=3, use_bias=False, rngs=rngs)
        self.bn = nnx.BatchNorm(width, epsilon=1e-5, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.bn(self.conv(x)))
        return nnx.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))


class ResNet(nnx.Module):
    def __init__(self, config, rngs):
        blocks, inputs = [], config.embedding_size
        for stage, (outputs, depth) in enumerate(zip(config.hidden_sizes, config.depths, strict=True)):
            blocks.append(Bottleneck(inputs, outputs, 2 if stage else 1, rngs))
            blocks += [Bottleneck(outputs, outputs, 1, rngs) for _ in range(depth - 1)]
            inputs = outputs
        self.stem = Stem(config.embedding_size, rngs)
        self.blocks = nnx.List(blocks)
        self.fc = nnx.Linear(inputs, config.num_labels, rngs=rngs)

    def __call__(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.fc(jnp.mean(x, axis=(1, 2)))


def create(config):
    model = ResNet(config, nnx.Rngs(0))
    model.eval()
    return model


def run(model, config, pixel_values):
    return model(pixel_values.transpose(0, 2, 3, 1))


def map_weights(state, config):
    weights = {"fc.kernel": state["classifier.1.weight"].T, "fc.bias": state["classifier.1.bias"]}

    def add(conv, norm, theirs):
        weights[f"{conv}.kernel"] = state[f"{theirs}.convolution.weight"].transpose(2, 3, 1, 0)
        for leaf, their_leaf in {
            "scale": "weight",
            "bias": "bias",
            "mean": "running_mean",
            "var": "running_var",
        }.items():
            weights[f"{norm}.{leaf}"] = state[f"{theirs}.normalization.{their_leaf}"]

    add("stem.conv", "stem.bn", "resnet.embedder.embedder")
    places = [(stage, layer) for stage, depth in enumerate(config.depths) for layer in range(depth)]
    for i, (stage, layer) in enumerate(places):
        theirs = f"resnet.encoder.stages.{stage}.layers.{layer}"
        for j, conv in enumerate(["reduce", "spatial", "expand"]):
            add(f"blocks.{i}.{conv}", f"blocks.{i}.bn{j + 1}", f"{theirs}.layer.{j}")
        if layer == 0:
            add(f"blocks.{i}.skip.conv", f"blocks.{i}.skip.bn", f"{theirs}.shortcut")
    return weights


def faults(config):
    last, strided = f"blocks.{sum(config.depths) - 1}", f"blocks.{config.depths[0]}"

    def reshaped_for_transposed(kernel):
        return kernel.transpose(3, 2, 0, 1).reshape(kernel.shape)

    return [
        Fault("stem_height_and_width", "stem.conv", Cause.TRANSPOSED,
              changed("stem.conv.kernel", lambda kernel: kernel.swapaxes(0, 1))),
        Fault("channels_transposed", f"{last}.spatial", Cause.TRANSPOSED, transposed(f"{last}.spatial.kernel")),
        Fault("reshaped_for_transposed", "blocks.1.spatial", Cause.RESHAPED,
              changed("blocks.1.spatial.kernel", reshaped_for_transposed)),
        Fault("statistics_swapped", "blocks.1.bn3", Cause.SWAPPED_STATISTICS,
              swapped("blocks.1.bn3.mean", "blocks.1.bn3.var")),
        Fault("variance_not_loaded", f"{last}.bn2", Cause.NEVER_LOADED, never_loaded(f"{last}.bn2.var")),
        Fault("norms_swapped", f"{strided}.bn1", Cause.SWAPPED_WEIGHTS, swapped(f"{strided}.bn1", f"{strided}.bn2")),
        Fault("training_mode", "stem.bn", Cause.TRAINING_MODE, Edit("    model.eval()\n", "")),
        Fault("last_block_in_training_mode", f"{last}.bn1", Cause.TRAINING_MODE,
              Edit("model.eval()", "model.eval()\n    model.blocks[-1].train()")),
        Fault("keras_epsilon", "stem.bn", Cause.EPSILON, Edit("epsilon=1e-5", "epsilon=1e-3")),
        Fault("same_padding_in_stem", "stem.conv", Cause.PADDING, Edit("padding=3, ", "")),
        Fault("same_padding_with_stride", f"{strided}.spatial", Cause.PADDING, Edit("padding=1, ", "")),
        Fault("same_padding_in_pool", "stem", Cause.PADDING, Edit("padding=((1, 1), (1, 1))", 'padding="SAME"')),
        Fault("relu_before_sum", "blocks.0", None,
              Edit("self.bn3(self.expand(x)) + identity)", "self.bn3(self.expand(x))) + identity")),
    ]  # fmt: skip


FRAMEWORK = NNX
REFERENCE = Reference(
    hub="microsoft/resnet-50",
    architecture="ResNetForImageClassification",
    tiny={"embedding_size": 8, "hidden_sizes": [32, 48], "depths": [2, 2], "num_labels": 13},
    inputs=lambda config, rng: images(3 * config.embedding_size, rng),
)
