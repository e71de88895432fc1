import jax
import numpy as np
import pytest
import torch
import transformers
from flax import serialization
from numpy.testing import assert_allclose, assert_array_equal

import weightport as wp
from examples import flaxbert
from tests.examples.tables import randomized, spelt_out
from tests.recipes.helpers import assert_same_bits, headers, shapes_of, without_record
from weightport.recipes import as_recipe

SIZES = {"vocab_size": 31, "hidden_size": 12, "num_attention_heads": 3, "intermediate_size": 20}
CONFIG = transformers.BertConfig(**SIZES, num_hidden_layers=2, max_position_embeddings=17, num_labels=5)
HEADS = {"heads": 3}
IDS = np.arange(18).reshape(2, 9)
RECIPE, FINETUNE = wp.Recipe.open("flaxbert"), wp.Recipe.open("flaxbert-finetune")


@pytest.fixture(scope="module")
def model():
    return randomized(transformers.BertForPreTraining(CONFIG))


@pytest.fixture(scope="module")
def converted(model):
    return RECIPE.plan(model, HEADS).checkpoint


def encoded(params):
    return flaxbert.encode(params["bert"], IDS, 0 * IDS, np.ones_like(IDS))


def test_the_example_on_a_folder(model, tmp_path):
    model.save_pretrained(tmp_path)
    assert flaxbert.main(str(tmp_path)) < 1e-5


@pytest.mark.hub
def test_the_example_on_the_released_weights():
    assert flaxbert.main() < 1e-4


@pytest.mark.hub
def test_the_released_weights_come_back_bit_for_bit(command, tmp_path):
    source, there, back = "hf://google-bert/bert-base-uncased", tmp_path / "bert.npz", tmp_path / "bert.safetensors"
    assert "206 tensors" in command("convert", source, there, "--recipe", "flaxbert").output
    assert command("convert", there, back, "--recipe", "flaxbert", "--inverse", "--set", "heads=12").exit_code == 0
    assert command("diff", source, back).exit_code == 0


def test_full_size_from_headers():
    with torch.device("meta"):
        state = transformers.BertForPreTraining(transformers.BertConfig()).state_dict()
    plan = RECIPE.plan(headers(shapes_of(state)), {"heads": 12})
    layer = "bert.encoder_layer_{0..11}"
    assert shapes_of(plan.checkpoint) == spelt_out(
        {
            "bert.word_embeddings.embedding": (30522, 768),
            "bert.type_embeddings.embedding": (2, 768),
            "bert.position_embeddings.embedding": (1, 512, 768),
            "{bert.embeddings_layer_norm,predictions_transform_layernorm}.{scale,bias}": (768,),
            layer + ".self_attention.attn.{query,key,value}.kernel": (12, 768, 64),
            layer + ".self_attention.attn.{query,key,value}.bias": (12, 64),
            layer + ".self_attention.attn.output.kernel": (12, 64, 768),
            layer + ".self_attention.attn.output.bias": (12, 768),
            layer + ".{self_attention,output}_layer_norm.{scale,bias}": (768,),
            layer + ".feed_forward.intermediate.kernel": (768, 3072),
            layer + ".feed_forward.intermediate.bias": (3072,),
            layer + ".feed_forward.output.kernel": (3072, 768),
            layer + ".feed_forward.output.bias": (768,),
            "{bert.pooler,predictions_transform_dense}.kernel": (768, 768),
            "{bert.pooler,predictions_transform_dense}.bias": (768,),
            "classification.kernel": (2, 768),
            "classification.bias": (2,),
            "predictions_output.bias": (30522,),
        }
    )
    assert plan.checkpoint.extras == {"GatherIndexes_0": {}}


@pytest.mark.parametrize("old_spelling", [False, True])
def test_a_torch_file_comes_back_with_its_spelling_ties_and_signed_zeros(model, tmp_path, old_spelling):
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    state["bert.encoder.layer.0.attention.output.dense.bias"][:2] = torch.tensor([-0.0, 0.0])
    if old_spelling:
        state = {n.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): t for n, t in state.items()}
    torch.save(state, tmp_path / "pytorch_model.bin")
    CONFIG.save_pretrained(tmp_path)
    wp.convert(tmp_path, flax := tmp_path / "out" / "flax.npz", recipe="flaxbert")
    with RECIPE.inverse().plan(flax).checkpoint as back:
        assert_same_bits(back, state)


def test_the_inverse_sums_the_biases_that_training_spread_over_the_heads(converted):
    random = np.random.default_rng(0)
    trained = jax.tree.map(lambda leaf: leaf + 0.1 * random.standard_normal(leaf.shape, np.float32), converted.tree())
    back, _ = wp.load(trained, into=transformers.BertForPreTraining(CONFIG).eval(), recipe=RECIPE.inverse())
    expected = back(torch.tensor(IDS)).prediction_logits.detach()
    assert_allclose(flaxbert.predict_tokens(trained, encoded(trained)), expected, atol=1e-5)


def test_an_unprefixed_model_converts_and_comes_back_unprefixed(model):
    plan = RECIPE.plan(model.bert, HEADS)
    assert_allclose(encoded(plan.checkpoint.tree()), model.bert(torch.tensor(IDS))[0].detach(), atol=1e-5)
    assert_same_bits(RECIPE.inverse().plan(plan.checkpoint).checkpoint, model.bert)


def test_an_untied_decoder_is_not_dropped(model, tmp_path):
    state = model.state_dict()
    state["cls.predictions.decoder.weight"] = state["cls.predictions.decoder.weight"] + 1
    with pytest.raises(wp.RecipeError, match="should be a copy"):
        wp.convert(state, tmp_path / "out.npz", recipe=RECIPE, params=HEADS)


def test_no_gap_is_left_in_the_tree(model):
    state = shapes_of(model.state_dict())
    for missing in (name for name in state if ".encoder." in name):
        with pytest.raises(wp.RecipeError, match=missing.removeprefix("bert.")):
            RECIPE.plan(headers({name: shape for name, shape in state.items() if name != missing}), HEADS)


def test_the_head_count_is_never_guessed(model):
    with pytest.raises(wp.RecipeError, match="--set heads=VALUE"):
        RECIPE.plan(model)


def test_a_trained_classifier_stays_unless_its_size_changes():
    tuned = randomized(transformers.BertForSequenceClassification(CONFIG))
    chain = as_recipe([RECIPE, FINETUNE])
    params = chain.plan(tuned, {**HEADS, "num_classes": 5}).checkpoint.tree()
    assert_allclose(flaxbert.classify(params, encoded(params)), tuned(torch.tensor(IDS)).logits.detach(), atol=1e-5)
    assert chain.plan(tuned, {**HEADS, "num_classes": 4}).checkpoint["classification.kernel"].shape == (4, 12)


@pytest.mark.parametrize("keep", [False, True])
def test_a_pretrained_model_gets_a_new_seeded_head(converted, keep):
    params = {"num_classes": 2, "keep_masked_lm_head": keep}
    plan = FINETUNE.plan(converted, params)
    assert plan.report.initialized == ["classification.kernel", "classification.bias"]
    tree = plan.checkpoint.tree()
    assert (tree["GatherIndexes_0"], "predictions_output" in tree) == ({}, keep)
    assert 0.01 < tree["classification"]["kernel"].std() < 0.03
    assert_array_equal(tree["classification"]["bias"], np.zeros(2, np.float32), strict=True)
    assert_same_bits(FINETUNE.plan(converted, params).checkpoint, plan.checkpoint)


def test_absent_heads_need_no_removing(model):
    bare = without_record(RECIPE.plan(model.bert, HEADS).checkpoint)
    assert list(FINETUNE.plan(bare).checkpoint) == list(bare)
    assert FINETUNE.plan(bare, {"num_classes": 7}).checkpoint["classification.kernel"].shape == (7, 12)


def test_the_latest_native_checkpoint_gives_its_parameters(converted, tmp_path):
    for step, name in [(9, "9"), (10, "10"), (11, "tmp")]:
        params = jax.tree.map(lambda leaf, step=step: leaf + step, converted.tree())
        state = {"target": {"params": params}, "state": {"step": np.array(step), "param_states": {"params": params}}}
        (tmp_path / f"checkpoint_{name}").write_bytes(serialization.msgpack_serialize(state))
    with FINETUNE.plan(tmp_path, {"keep_masked_lm_head": True}).checkpoint as latest:
        assert_same_bits(latest, jax.tree.map(lambda leaf: leaf + 10, converted.tree()))
        assert latest.tree()["GatherIndexes_0"] == {}
