"""`wp.port` and `wp.infer` with runs."""

import copy
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import weightport as wp
from benchmarks.inference import wrong
from benchmarks.ports import DEVELOPMENT, HELD_OUT, build
from benchmarks.ports.twins import Twin
from tests.inference import designs
from tests.inference.designs import Architecture, Style, differing, fresh, run, trained
from weightport.inference.with_runs.runner import Runner


def attempt(reference, model, **options):
    try:
        return wp.port(reference, model, **{"run_reference": run, "run": run, **options})
    except wp.PortError as error:
        return error.result


def ported(case, model=None):
    return attempt(case.reference, model or case.fresh(), run_reference=case.run_reference, run=case.run)


@pytest.mark.parametrize("name", DEVELOPMENT + HELD_OUT)
def test_every_port_is_bit_equal_to_its_hand_mapping_with_no_name_in_common(name):
    case = build(name, scrambled=True)
    result = ported(case)
    assert result.ok, str(result)
    assert wrong(case, case.read(result.model)) == []
    assert sum(rule.action != "drop" for rule in result.recipe.rules) < 40


def test_half_precision():
    case = build("llama", dtype="bfloat16", reference_dtype="float32", scrambled=True)
    result = ported(case)
    assert result.ok and wrong(case, case.read(result.model)) == []


@pytest.mark.parametrize(
    ("architecture", "source", "target"),
    [
        (Architecture(kv_heads=1), Style(), Style(("vkq",), names=1)),
        (Architecture(kv_heads=1), Style(("kvq",)), Style(("v", "q", "k"), names=2)),
        (Architecture(), Style(), Style(("qkv",), by_head=True, names=3)),
        (Architecture(rotary=True), Style(("qkv",), by_head=True), Style(neighbours=True, names=4)),
        (Architecture(), Style(("qkv",), by_head=True), Style(("qkv",), names=5)),
        (Architecture(gated=True), Style(feed_forward=("gu",)), Style(feed_forward=("ug",), names=6)),
        (Architecture(rotary=True, head_norms=True), Style(), Style(("k", "v", "q"), neighbours=True, names=7)),
        (Architecture(layer_scale=True, tied=True), Style(), Style(("v", "q", "k"), linear="raw", names=8)),
        (Architecture(), Style(linear="transposed"), Style(gain_less_one=True, names=9)),
        (Architecture(rotary=True, rotated=4), Style(), Style(neighbours=True, names=1)),
        (
            Architecture(rotary=True, rotated=4),
            Style(("qkv",), by_head=True, neighbours=True),
            Style(("qkv",), names=2),
        ),
        (Architecture(rotary=True, kv_heads=1), Style(("q", "kv")), Style(("vqk",), neighbours=True, names=3)),
        (Architecture(rotary=True), Style(("qkv",)), Style(("q", "vk"), neighbours=True, names=4)),
        (Architecture(kv_heads=1), Style(("q", "kv")), Style(("q", "vk"), names=5)),
        (Architecture(), Style(("qkv",), by_head=True), Style(("kvq",), names=6)),
        (Architecture(rotary=True), Style(("q", "kv")), Style(("v", "q", "k"), neighbours=True, names=1)),
    ],
    ids=[
        "fused in unequal parts",
        "split in unequal parts",
        "fused per head",
        "split per head and rotary",
        "fused on both sides",
        "halves swapped",
        "rotary with norms per head",
        "raw parameters",
        "gains less one",
        "rotary in half of each head",
        "rotary in half of each head, fused per head",
        "two layers joined in another order",
        "one layer cut in two in another order",
        "few keys and values in another order",
        "fused on both sides, per head and in another order",
        "keys and values dealt to unnamed layers, and rotary",
    ],
)
def test_ways_to_write_a_transformer(architecture, source, target):
    result = wp.port(trained(architecture, source), fresh(architecture, target), run_reference=run, run=run)
    assert differing(result.model, trained(architecture, target)) == []


@settings(max_examples=8)
@given(designs.architectures, designs.styles, designs.styles)
def test_a_wrong_mapping_is_never_a_success(architecture, source, target):
    result = attempt(trained(architecture, source), fresh(architecture, target))
    assert not result.ok or differing(result.model, trained(architecture, target)) == []


@settings(max_examples=3)
@given(designs.architectures, designs.styles, st.integers(0, 9))
def test_one_token_cannot_tell_queries_from_keys(architecture, style, names):
    def run_short(model):
        return model(designs.TOKENS[:, :1]).detach()

    target = replace(style, attention=("k", "q", "v"), names=names)
    result = attempt(
        trained(architecture, Style()), fresh(architecture, target), run_reference=run_short, run=run_short
    )
    assert not result.ok


def test_what_a_run_cannot_confirm_is_settled_by_hints():
    def run_short(model):
        return model(designs.TOKENS[:, :1]).detach()

    architecture, runs = Architecture(), {"run_reference": run_short, "run": run_short}
    with pytest.raises(wp.PortError, match=r"The outputs agree, but this run cannot confirm(.|\n)*attn.q"):
        wp.port(trained(architecture, Style()), fresh(architecture, Style()), **runs)
    hints = {"from": "blocks.{i}.attn.{q,k}.{leaf}", "to": "blocks.{i}.attn.{q,k}.{leaf}"}
    result = wp.port(trained(architecture, Style()), fresh(architecture, Style()), **runs, hints=hints)
    assert differing(result.model, trained(architecture, Style())) == []


@pytest.mark.parametrize("fault", ["epsilon", "gelu_for_silu", "default_rope_base"])
def test_wrong_code_is_named_and_the_model_is_unchanged(fault):
    case = build("llama").with_fault(fault)
    model = case.fresh()
    before = copy.deepcopy(case.read(model))
    with pytest.raises(wp.PortError, match=case.fault.path) as caught:
        wp.port(case.reference, model, run_reference=case.run_reference, run=case.run)
    result = caught.value.result
    assert (result.comparison.first.path, result.comparison.first.fault) == (case.fault.path, "code")
    assert wrong(case, case.read(result.model)) == []
    assert all(np.array_equal(value, before[name]) for name, value in case.read(model).items())


def test_a_mutable_model_is_filled_in_place_by_port_and_left_alone_by_infer():
    reference, model = trained(Architecture(), Style()), fresh(Architecture(), Style(names=1))
    recipe = wp.infer(reference, model, reference=wp.trace(reference, run), run=run)
    assert differing(model, fresh(Architecture(), Style(names=1))) == []
    result = wp.port(reference, model, run_reference=run, run=run)
    assert result.model is model and result.recipe.text == recipe.text


def test_the_recipe_is_for_the_names_in_the_file(tmp_path, command):
    architecture, style = Architecture(tied=True), Style(("qkv",), names=1)
    reference = trained(architecture, Style())
    stored = {f"old.{name.replace('attn', 'mha')}": tensor for name, tensor in reference.state_dict().items()}
    del stored["old.head.weight"]
    wp.save(stored | {"old.pooler.weight": torch.ones(16, 16)}, tmp_path / "hub.safetensors")
    wp.trace(reference, run).save(tmp_path / "trace.safetensors")

    recipe = wp.infer(
        tmp_path / "hub.safetensors", fresh(architecture, style), reference=tmp_path / "trace.safetensors", run=run
    )
    recipe.save(tmp_path / "recipe.yaml")
    assert "# The reference's run does not use these.\n  - drop: old.pooler.weight" in recipe.text
    command("convert", tmp_path / "hub.safetensors", tmp_path / "out.safetensors", "--recipe", tmp_path / "recipe.yaml")
    assert wp.diff(tmp_path / "out.safetensors", trained(architecture, style)).ok


def test_the_number_of_trial_runs_barely_grows_with_depth(monkeypatch):
    runs, real = [], Runner.run
    monkeypatch.setattr(Runner, "run", lambda *args: runs.append(1) or real(*args))
    counts = []
    for depth in (3, 15):
        architecture = Architecture(depth, rotary=True)
        result = attempt(trained(architecture, Style()), fresh(architecture, Style(("vkq",), neighbours=True, names=1)))
        assert result.ok and len(result.recipe.rules) < 15
        counts.append(len(runs) - sum(counts))
    assert counts[1] <= counts[0] + 4


def test_different_inputs_are_reported_as_that():
    reference, model = trained(Architecture(), Style()), fresh(Architecture(), Style())
    with pytest.raises(wp.PortError, match="different inputs"):
        wp.port(reference, model, run_reference=run, run=lambda model: model(designs.TOKENS.flip(1)))


def test_arguments_that_do_not_go_together(tmp_path):
    model = fresh(Architecture(), Style())
    with pytest.raises(wp.WeightportError, match="Give both `reference`"):
        wp.infer(model, model, run=run)
    with pytest.raises(wp.WeightportError, match="must be a live model"):
        wp.infer(model, wp.open(model), reference=wp.trace(model, run), run=run)
    with pytest.raises(wp.WeightportError, match="holds no tensors"):
        wp.infer(model, {})
    with pytest.raises(wp.InferenceError, match=r"reference must be a trace .* not Model"):
        wp.infer(model, model, reference=model, run=run)
    with pytest.raises(wp.InferenceError, match="run_reference must be a function"):
        wp.port(model, model, run_reference=designs.TOKENS, run=run)
    with pytest.raises(TypeError, match="hint"):
        wp.infer(model, model, hint=[])


def test_the_proof_is_of_the_weights_that_the_recipe_gives(monkeypatch):
    def load_badly(*args, **options):
        model, report = wp.load(*args, **options)
        model["norm"].weight.data += 1
        return model, report

    monkeypatch.setattr(sys.modules[wp.port.__module__], "load", load_badly)
    assert not attempt(trained(Architecture(), Style()), fresh(Architecture(), Style())).ok


def test_experts_that_the_library_stacks_as_it_loads_beside_a_shared_one(tmp_path):
    pytest.importorskip("mlx_lm")
    twin = Twin.build("deepseek_v2", tmp_path)
    result = wp.port(twin.reference, twin.fresh(), source=tmp_path, run_reference=twin.run_reference, run=twin.run)
    assert wrong(twin, wp.open(result.model)) == []


@pytest.mark.parametrize("name", ["wav2vec2", "vit"])
def test_the_recipe_converts_what_transformers_saves(name, tmp_path):
    case = build(name)
    case.reference.save_pretrained(tmp_path)
    result = wp.port(case.reference, case.fresh(), run_reference=case.run_reference, run=case.run, source=tmp_path)
    assert wrong(case, result.recipe.plan(tmp_path).checkpoint) == []
