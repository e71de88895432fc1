from functools import partial

import pytest
import torch
from torch import nn

import weightport as wp
from examples import tribev2_burn
from examples.tribev2_burn import SubjectLayers, Tribe
from tests.examples.tables import spelt_out
from tests.recipes.helpers import assert_same_bits, headers, shapes_of, without_record

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

RECIPE = wp.Recipe.open("tribev2-burn")
ORDER = {"modalities": "text,audio,video"}
H, ATTENTION, FEED = 1152, "encoder.layers.{0,2,4,6,8,10,12,14}", "encoder.layers.{1,3,5,7,9,11,13,15}"
RELEASED = spelt_out(
    {
        **{f"projectors.{m}.weight": (384, 2 * n) for m, n in [("text", 3072), ("audio", 1024), ("video", 1408)]},
        "projectors.{text,audio,video}.bias": (384,),
        "time_pos_embed": (1, 1024, H),
        "encoder.layers.{0..15}.0.0.g": (1,),
        "encoder.layers.{0..15}.2.residual_scale": (H,),
        ATTENTION + ".1.to_{q,k,v,out}.weight": (H, H),
        FEED + ".1.ff.0.0.weight": (4 * H, H),
        FEED + ".1.ff.0.0.bias": (4 * H,),
        FEED + ".1.ff.2.weight": (H, 4 * H),
        FEED + ".1.ff.2.bias": (H,),
        "encoder.final_norm.g": (1,),
        "encoder.rotary_pos_emb.inv_freq": (36,),
        "low_rank_head.weight": (2048, H),
        "predictor.weights": (1, 2048, 20484),
        "predictor.bias": (1, 20484),
    }
)


def mlp(inputs, outputs, hidden=(), norm=False):
    """As torchvision builds it."""
    layers = []
    for size in hidden:
        layers += [nn.Linear(inputs, size), *[nn.LayerNorm(size)] * norm, nn.GELU(), nn.Dropout(0)]
        inputs = size
    return nn.Sequential(*layers, nn.Linear(inputs, outputs), nn.Dropout(0))


PLAIN, NORMED = partial(mlp, hidden=(9, 10, 11)), partial(mlp, hidden=(9, 10, 11), norm=True)


def weights_of(model):
    return {name: tensor for name, tensor in model.state_dict().items() if "inv_freq" not in name}


def test_the_example():
    assert tribev2_burn.main() < 1e-5


def test_full_size_from_headers():
    assert len(RELEASED) == 108
    plan = RECIPE.plan(headers({f"model.{name}": shape for name, shape in RELEASED.items()}), ORDER)
    assert plan.report.dropped == ["model.encoder.rotary_pos_emb.inv_freq"]
    assert shapes_of(plan.checkpoint) == spelt_out(
        {
            **{f"projectors.{k}.Mlp.layers.0.linear.weight": (n, 384) for k, n in enumerate([6144, 2048, 2816])},
            "projectors.{0..2}.Mlp.layers.0.linear.bias": (384,),
            "time_pos_embed": (1, 1024, H),
            "encoder.{attn,ff}_norms.{0..7}.g": (1,),
            "encoder.{attn,ff}_residuals.{0..7}.residual_scale": (H,),
            "encoder.attns.{0..7}.to_qkv.weight": (H, 3 * H),
            "encoder.attns.{0..7}.to_out.weight": (H, H),
            "encoder.ffs.{0..7}.fc1.weight": (H, 4 * H),
            "encoder.ffs.{0..7}.fc1.bias": (4 * H,),
            "encoder.ffs.{0..7}.fc2.weight": (4 * H, H),
            "encoder.ffs.{0..7}.fc2.bias": (H,),
            "encoder.final_norm.g": (1,),
            "low_rank_head.weight": (H, 2048),
            "predictor.weights": (1, 2048, 20484),
            "predictor.bias": (1, 20484),
            "predictor.w_avg_t": (1, 20484, 2048),
        }
    )


@pytest.mark.parametrize(
    ("projector", "combiner"), [(mlp, nn.Linear), (PLAIN, NORMED), (NORMED, PLAIN), (SubjectLayers, mlp)]
)
def test_every_kind_of_projector_and_optional_part(tmp_path, projector, combiner):
    model = Tribe(projector, combiner, extras=True)
    tribev2_burn.save_as_lightning(model, tmp_path / "best.ckpt")
    wp.convert(tmp_path / "best.ckpt", converted := tmp_path / "tribe.bpk", recipe=RECIPE)
    assert tribev2_burn.difference(model, converted) < 1e-5

    back = RECIPE.inverse().plan(converted)
    with back.checkpoint:
        assert_same_bits(back.checkpoint.subtree("state_dict.model"), weights_of(model))
    assert ["inv_freq" in sentence for sentence in back.lossy] == [True]


@pytest.mark.parametrize(("projector", "combiner"), [(nn.Linear, NORMED), (PLAIN, nn.Linear), (SubjectLayers, None)])
def test_weights_trained_in_burn_go_back_without_a_record(projector, combiner):
    model = Tribe(projector, combiner)
    trained = without_record(RECIPE.plan(model, ORDER).checkpoint)
    assert_same_bits(RECIPE.inverse().plan(trained, ORDER).checkpoint, weights_of(model))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_export_in_half_precision_is_widened(tmp_path, dtype):
    model = Tribe().to(dtype)
    wp.save(model, export := tmp_path / "model.safetensors")
    wp.save_config({"feature_dims": tribev2_burn.FEATURE_DIMS}, tmp_path / "build_args.json")
    plan = RECIPE.plan(export, config=tmp_path / "build_args.json")
    with plan.checkpoint:
        assert {str(tensor.type) for tensor in plan.checkpoint.values()} == {"float32"}
        assert_same_bits(RECIPE.inverse().plan(plan.checkpoint).checkpoint, weights_of(model))
        assert tribev2_burn.difference(model.float(), plan.checkpoint) < 2e-3  # Its rotary table was rounded too.


def test_the_order_of_modalities_is_never_assumed():
    with pytest.raises(wp.RecipeError, match="--set modalities=VALUE"):
        RECIPE.plan(headers(RELEASED))
    plan = RECIPE.plan(headers(RELEASED), {"modalities": "video,text,audio"})
    assert plan.sources["projectors.0.Mlp.layers.0.linear.weight"] == ("projectors.video.weight",)


@pytest.mark.parametrize(
    "missing", ["encoder.layers.6.1.to_k.weight", "encoder.layers.14.1.to_out.weight", "projectors.audio.bias"]
)
def test_a_missing_tensor_is_named(missing):
    with pytest.raises(wp.RecipeError, match=f"'{missing}'.* is missing"):
        RECIPE.plan(headers({name: shape for name, shape in RELEASED.items() if name != missing}), ORDER)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (headers({}), "matches nothing"),
        (headers(RELEASED, "float64"), "expects dtype in"),
        (headers(RELEASED | {"model.time_pos_embed": (1, 2, 3)}), "turn both"),
        (headers(RELEASED | {"encoder.final_norm.g": (H,)}), "expects fits"),
    ],
)
def test_what_the_port_cannot_hold_is_refused(source, message):
    with pytest.raises(wp.RecipeError, match=message):
        RECIPE.plan(source, ORDER)


@pytest.mark.parametrize("part", ["time_pos_embed", "low_rank_head", "audio"])
def test_a_whole_part_cannot_be_missing(part):
    with pytest.raises(wp.RecipeError, match=part):
        RECIPE.plan(headers({name: shape for name, shape in RELEASED.items() if part not in name}), ORDER)


def test_an_order_that_contradicts_the_build_args_is_refused():
    config = {"feature_dims": {"text": [2, 3], "audio": [2, 3], "video": [2, 3]}}
    assert RECIPE.plan(headers(RELEASED), ORDER, config).params["modalities"] == ["text", "audio", "video"]
    with pytest.raises(wp.RecipeError, match=r"contradicts the source's config, which says \['text', 'audio', 'video'"):
        RECIPE.plan(headers(RELEASED), {"modalities": "audio,text,video"}, config)
