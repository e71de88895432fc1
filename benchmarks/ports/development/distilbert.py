"""A DistilBERT classifier in Keras 3: attention kernels and biases with an axis for heads, and a padded batch."""

import keras
from keras import layers, ops

from benchmarks.ports.faults import Cause, Edit, Fault, changed, never_loaded, swapped, transposed
from benchmarks.ports.frameworks import KERAS
from benchmarks.ports.reference import Reference, padded_text


class TokenAndPosition(layers.Layer):
    def __init__(self, config):
        super().__init__()
        self.token_table = layers.Embedding(config.vocab_size, config.dim)
        self.position_table = layers.Embedding(config.max_position_embeddings, config.dim)
        self.norm = layers.LayerNormalization(epsilon=1e-12)

    def call(self, tokens):
        return self.norm(self.token_table(tokens) + self.position_table(ops.arange(tokens.shape[1])))


class TransformerBlock(layers.Layer):
    def __init__(self, config):
        super().__init__()
        self.att = layers.MultiHeadAttention(config.n_heads, config.dim // config.n_heads)
        self.hidden = layers.Dense(config.hidden_dim, activation="gelu")
        self.project = layers.Dense(config.dim)
        self.att_norm = layers.LayerNormalization(epsilon=1e-12)
        self.ffn_norm = layers.LayerNormalization(epsilon=1e-12)

    def call(self, x, visible):
        x = self.att_norm(x + self.att(x, x, attention_mask=visible))
        return self.ffn_norm(x + self.project(self.hidden(x)))


class Sentiment(keras.Model):
    def __init__(self, config):
        super().__init__()
        self.embed = TokenAndPosition(config)
        self.blocks = [TransformerBlock(config) for _ in range(config.n_layers)]
        self.pooled = layers.Dense(config.dim, activation="relu")
        self.drop = layers.Dropout(0.2)
        self.scores = layers.Dense(config.num_labels)

    def call(self, tokens, keep):
        x = self.embed(tokens)
        visible = ops.cast(keep, "bool")[:, None, :]
        for block in self.blocks:
            x = block(x, visible)
        return self.scores(self.drop(self.pooled(x[:, 0])))


def create(config):
    model = Sentiment(config)
    tokens = ops.ones((2, 11), "int32")
    model(tokens, tokens)
    return model


def run(model, config, input_ids, attention_mask):
    return model(input_ids, attention_mask, training=False)


def map_weights(state, config):
    weights = {
        "embed.token_table.embeddings": state["distilbert.embeddings.word_embeddings.weight"],
        "embed.position_table.embeddings": state["distilbert.embeddings.position_embeddings.weight"],
    }

    def norm(ours, theirs):
        weights[f"{ours}.gamma"] = state[f"{theirs}.weight"]
        weights[f"{ours}.beta"] = state[f"{theirs}.bias"]

    def dense(ours, theirs, inputs=None, outputs=None):
        kernel = state[f"{theirs}.weight"].T
        inputs, outputs = inputs or kernel.shape[:1], outputs or kernel.shape[1:]
        weights[f"{ours}.kernel"] = kernel.reshape(*inputs, *outputs)
        weights[f"{ours}.bias"] = state[f"{theirs}.bias"].reshape(outputs)

    per_head = (config.n_heads, config.dim // config.n_heads)
    norm("embed.norm", "distilbert.embeddings.LayerNorm")
    dense("pooled", "pre_classifier")
    dense("scores", "classifier")
    for i in range(config.n_layers):
        ours, theirs = f"blocks.{i}", f"distilbert.transformer.layer.{i}"
        for part in ("query", "key", "value"):
            dense(f"{ours}.att.{part}_dense", f"{theirs}.attention.{part[0]}_lin", outputs=per_head)
        dense(f"{ours}.att.output_dense", f"{theirs}.attention.out_lin", inputs=per_head)
        dense(f"{ours}.hidden", f"{theirs}.ffn.lin1")
        dense(f"{ours}.project", f"{theirs}.ffn.lin2")
        norm(f"{ours}.att_norm", f"{theirs}.sa_layer_norm")
        norm(f"{ours}.ffn_norm", f"{theirs}.output_layer_norm")
    return weights


def faults(config):
    last = f"blocks.{config.n_layers - 1}"

    def heads_last(kernel):
        return kernel.reshape(config.dim, -1, config.n_heads).swapaxes(1, 2)

    def not_transposed(kernel):
        return kernel.reshape(config.dim, config.dim).T.reshape(kernel.shape)

    return [
        Fault("heads_split_the_wrong_way", "blocks.0.att.query_dense", Cause.RESHAPED,
              changed("blocks.0.att.query_dense.kernel", heads_last)),
        Fault("output_not_transposed", f"{last}.att.output_dense", Cause.TRANSPOSED,
              changed(f"{last}.att.output_dense.kernel", not_transposed)),
        Fault("pooler_transposed", "pooled", Cause.TRANSPOSED, transposed("pooled.kernel")),
        Fault("norms_swapped", "blocks.1.att_norm", Cause.SWAPPED_WEIGHTS,
              swapped("blocks.1.att_norm", "blocks.1.ffn_norm")),
        Fault("positions_not_loaded", "embed.position_table", Cause.NEVER_LOADED, never_loaded("embed.position_table")),
        Fault("weight_from_another_checkpoint", "blocks.1.project", None,
              changed("blocks.1.project.kernel", lambda kernel: 0.99 * kernel + 0.01 * kernel[::-1])),
        Fault("default_epsilon", "embed.norm", Cause.EPSILON,
              Edit("self.norm = layers.LayerNormalization(epsilon=1e-12)", "self.norm = layers.LayerNormalization()")),
        Fault("tanh_gelu", "blocks.0.hidden", Cause.ACTIVATION,
              Edit('activation="gelu"', "activation=lambda x: ops.gelu(x, approximate=True)")),
        Fault("tanh_in_pooler", "pooled", Cause.ACTIVATION, Edit('"relu"', '"tanh"')),
        Fault("padding_not_masked", "blocks.0.att", Cause.ATTENTION_MASK, Edit(", attention_mask=visible", "")),
        Fault("dropout_on", "drop", Cause.DROPOUT, Edit("training=False", "training=True")),
        Fault("no_residual", "blocks.0", None, Edit("x + self.project(", "self.project(")),
    ]  # fmt: skip


FRAMEWORK = KERAS
REFERENCE = Reference(
    hub="distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    architecture="DistilBertForSequenceClassification",
    tiny={
        "vocab_size": 97,
        "max_position_embeddings": 24,
        "dim": 32,
        "hidden_dim": 56,
        "n_layers": 3,
        "n_heads": 4,
        "num_labels": 5,
    },
    inputs=padded_text,
)
