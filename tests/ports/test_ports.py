"""The ports are the yardstick for comparison and inference, so they are checked against transformers alone.

Each variant of a JAX port takes seconds to compile, so only some run here; `python -m benchmarks.ports` runs any.
"""

import functools
import re

import ml_dtypes
import numpy as np
import pytest

from benchmarks.ports import DEVELOPMENT, HELD_OUT, Cause, build, to_numpy

every_port = pytest.mark.parametrize("name", DEVELOPMENT + HELD_OUT)
quick_ports = pytest.mark.parametrize("name", ["llama", "wav2vec2", "whisper", "bart", "flan_t5"])
tiny = functools.cache(build)


def holds(path, tensor):
    return not path or re.match(rf"(params\.)?{re.escape(path)}[./]", tensor)


@every_port
def test_port_matches_its_reference(name):
    assert tiny(name).error() < 3e-6


@every_port
def test_hand_mapping_sets_every_tensor(name):
    case = tiny(name)
    weights, fresh = case.weights(), case.read(case.fresh())
    np.testing.assert_equal(case.read(case.loaded()), weights)
    assert not any(np.array_equal(fresh[tensor], weights[tensor]) for tensor in weights)


@every_port
def test_fault_in_weights_lies_where_it_says(name):
    case = tiny(name)
    right = case.weights()
    for fault in [fault for fault in case.faults if fault.kind == "weights"]:
        wrong = case.with_fault(fault).weights()
        damaged = [tensor for tensor in right if not np.array_equal(wrong.get(tensor), right[tensor])]
        assert any(holds(fault.path, tensor) for tensor in damaged), fault.name


@every_port
def test_fault_in_code_applies_and_leaves_the_weights_alone(name):
    case = tiny(name)
    for fault in [fault for fault in case.faults if fault.kind == "code"]:
        np.testing.assert_equal(case.with_fault(fault).weights(), case.weights())


@quick_ports
@pytest.mark.parametrize("scrambled", [False, True])
def test_every_fault_moves_the_output(name, scrambled):
    case = tiny(name, scrambled=scrambled)
    noise = case.error()
    assert [fault.name for fault in case.faults if case.with_fault(fault).error() < 20 * noise] == []


@quick_ports
def test_port_runs_in_bfloat16(name):
    case = tiny(name, dtype="bfloat16")
    assert to_numpy(case.run(case.loaded())).dtype == ml_dtypes.bfloat16
    assert 1e-4 < case.error() < 5e-2


@pytest.mark.parametrize("name", ["llama", "whisper", "vit", "resnet", "t5", "distilbert"])
def test_scrambled_port_computes_the_same_under_other_names(name):
    plain, scrambled = tiny(name), tiny(name, scrambled=True)
    assert not plain.weights().keys() & scrambled.weights().keys()
    assert scrambled.error() == plain.error()


def test_scrambling_reorders_declarations():
    plain, scrambled = tiny("whisper"), tiny("whisper", scrambled=True)
    new_names = dict(zip(plain.weights(), scrambled.weights(), strict=True))
    in_old_order = [new_names[name] for name in plain.read(plain.fresh())]
    in_new_order = list(scrambled.read(scrambled.fresh()))
    assert sorted(in_new_order) == sorted(in_old_order)
    assert in_new_order != in_old_order


def test_development_faults_cover_every_cause_and_none():
    faults = [fault for name in DEVELOPMENT for fault in tiny(name).faults]
    assert len(faults) >= 60
    assert {fault.cause for fault in faults} == {*Cause, None}


@pytest.mark.hub
def test_port_matches_a_pretrained_reference():
    assert build("flan_t5", "real").error() < 1e-5
