import os
import subprocess
import sys

import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import weightport as wp

X = np.linspace(-2, 3, 12, dtype=np.float32).reshape(3, 4)


def layers():
    return [keras.layers.Dense(4, activation="relu"), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]


def sequential():
    return keras.Sequential([keras.Input((4,)), *layers()])


def functional():
    x = inputs = keras.Input((4,))
    for layer in layers():
        x = layer(x)
    return keras.Model(inputs, x)


def subclassed():
    class Model(keras.Model):
        def __init__(self):
            super().__init__()
            self.parts = layers()

        def call(self, x):
            for part in self.parts:
                x = part(x)
            return x

    model = Model()
    model(X)
    return model


@pytest.mark.parametrize("make", [sequential, functional, subclassed])
@pytest.mark.parametrize(
    "run", [lambda model: model(X), lambda model: model.predict(X, verbose=0)], ids=["call", "predict"]
)
def test_each_layer_is_called_once_and_owns_its_weights(make, run):
    model = make()
    expected = run(model)
    trace = wp.trace(model, run)
    dense, norm, dropout = trace.calls[-3:]
    assert trace.framework == "keras"
    assert [call.type for call in trace.calls if call.path] == ["Dense", "BatchNormalization", "Dropout"]
    assert (dense.attributes["activation"], norm.attributes["eps"], dropout.attributes["rate"]) == ("relu", 1e-3, 0.5)
    weights = trace.weights_of(dense)
    assert_allclose(np.maximum(X @ weights["kernel"] + weights["bias"], 0), dense.outputs[""], atol=1e-5)
    assert len(norm.weights) == 4
    assert_allclose(trace.outputs[""], expected, atol=1e-6)
    assert_array_equal(run(model), expected)


def test_a_training_run_leaves_statistics_and_seeds_alone():
    model = sequential()
    trace = wp.trace(model, lambda model: model(X, training=True))
    assert trace.calls[-1].attributes["training"] is True
    assert_array_equal(keras.ops.convert_to_numpy(model.layers[1].moving_mean), 0)
    assert_allclose(trace.outputs[""], keras.ops.convert_to_numpy(model(X, training=True)), atol=1e-5)


def test_the_torch_backend():
    script = """
import keras, numpy, weightport
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4), keras.layers.BatchNormalization()])
trace = weightport.trace(model, lambda model: model(numpy.eye(4), training=True))
print(trace.framework, [len(call.weights) for call in trace.calls], model.layers[1].moving_mean.numpy().any())
"""
    environment = {**os.environ, "KERAS_BACKEND": "torch"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert result.stdout.strip() == "keras [0, 2, 4] False"


def test_a_recurrent_layer_keeps_the_weights_of_a_cell_that_only_makes_its_first_state():
    model = keras.Sequential([keras.Input((3, 2)), keras.layers.GRU(2, name="gru")])
    trace = wp.trace(model, lambda model: model(np.ones((1, 3, 2), np.float32)))
    assert {call.method for call in trace.calls if call.weights} == {"__call__"}
