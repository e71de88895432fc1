"""Keras layers that do more with their variables than hold them, and Keras's own files."""

import keras
import numpy as np
import pytest
from keras import layers

import weightport as wp

X = np.random.default_rng(0).normal(size=(5, 4)).astype(np.float32)


def dense(**settings):
    layer = layers.Dense(4, bias_initializer="uniform", **settings)
    layer.build(X.shape)
    return layer


def quantized():
    layer = dense()
    layer.quantize("int8")
    return layer


def adapted():
    layer = layers.Normalization()
    layer.adapt(np.random.default_rng().normal(3, 2, X.shape))
    return layer


def model_of(layer):
    return keras.Sequential([keras.Input((4,)), layer])


@pytest.mark.parametrize("layer", [quantized, adapted])
def test_a_layer_gives_the_saved_ones_outputs(tmp_path, layer):
    source = model_of(layer())
    source.save_weights(tmp_path / "m.weights.h5")
    model, _ = wp.load(tmp_path / "m.weights.h5", into=model_of(layer()))
    np.testing.assert_array_equal(model(X), source(X))


def test_a_file_fills_the_kernel_under_lora(tmp_path):
    source = model_of(dense())
    source.save_weights(tmp_path / "m.weights.h5")
    model, _ = wp.load(tmp_path / "m.weights.h5", into=model_of(dense(lora_rank=2)), allow_missing="*lora*")
    np.testing.assert_array_equal(model(X), source(X))


def test_the_optimizer_in_a_compiled_models_file_is_dropped(tmp_path):
    source = model_of(dense())
    source.compile("sgd", "mse")
    source.save(tmp_path / "m.keras")
    model, report = wp.load(tmp_path / "m.keras", into=model_of(dense()))
    np.testing.assert_array_equal(model(X), source(X))
    assert report.dropped == ["optimizer.vars.0", "optimizer.vars.1"]


def test_a_variable_keeps_its_dtype_so_an_overflow_is_still_found():
    source = {"kernel": np.zeros((4, 4), np.float32), "bias": np.full(4, 70000, np.float32)}
    with pytest.raises(wp.CastError, match="'bias' does not fit float16"):
        wp.load(source, into=dense(dtype="float16"), dtype="source")
