"""The suite of ports across frameworks, at its tiny size. benchmarks/faults.py runs it with pretrained weights."""

import pytest

import weightport as wp
from benchmarks.faults import compare_port, inject, try_twins
from benchmarks.ports import DEVELOPMENT, HELD_OUT, build


def traced(name, **options):
    case = build(name, **options)
    return case, wp.trace(case.reference, case.run_reference)


@pytest.mark.parametrize("name", [*DEVELOPMENT, *HELD_OUT])
def test_faults_are_located_and_explained(name):
    case, reference = traced(name)
    right = compare_port(case, reference)
    right.assert_ok()
    assert right.coverage > 0.8
    # JAX compiles each faulty port anew, so those get a sample of their faults.
    faults = case.faults if case.framework in ("torch", "mlx") else case.faults[::4]
    outcomes = [inject(case, fault, reference) for fault in faults]
    assert [outcome.name for outcome in outcomes if not outcome.is_located or outcome.has_wrong_cause] == []
    labelled = [outcome for outcome in outcomes if outcome.label]
    assert sum(outcome.has_right_cause for outcome in labelled) >= 2 * len(labelled) // 3


@pytest.mark.parametrize("model_type", ["gemma2", "cohere", "olmo2", "falcon_h1"])
def test_faults_in_models_of_mlx_lm(model_type):
    right, outcomes = try_twins(model_type)
    right.assert_ok()
    outcomes = [outcome for outcome in outcomes if outcome.comparison.output_error > 2 * right.output_error]
    assert len(outcomes) >= 6
    assert [outcome.name for outcome in outcomes if not outcome.is_located or outcome.has_wrong_cause] == []
    assert [outcome.name for outcome in outcomes if outcome.label and not outcome.has_right_cause] == []


@pytest.mark.parametrize("name", ["llama", "wav2vec2", "whisper"])
@pytest.mark.parametrize("reference_dtype", ["float32", "bfloat16"])
def test_bfloat16_ports_with_meaningless_names_pass(name, reference_dtype):
    compare_port(*traced(name, dtype="bfloat16", reference_dtype=reference_dtype, scrambled=True)).assert_ok()
