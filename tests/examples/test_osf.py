import pytest
import torch

import weightport as wp
from examples import osf_burn
from examples.osf_burn import SMALL, Osf
from tests.examples.tables import spelt_out
from tests.recipes.helpers import assert_same_bits, headers, shapes_of, without_record

RECIPE = wp.Recipe.open("osf-burn")
PRESETS = {
    "nano": (128, 6, 4, 512),
    "tiny": (192, 12, 3, 768),
    "small": (384, 12, 6, 1536),
    "middle": (512, 12, 8, 2048),
    "base": (768, 12, 12, 3072),
    "large": (1024, 24, 16, 4096),
    "xl": (1536, 24, 24, 6144),
}


def test_the_example():
    assert osf_burn.main() < 1e-5


@pytest.mark.parametrize("preset", PRESETS)
def test_every_preset_at_full_size_from_headers(preset):
    width, depth, heads, mlp = PRESETS[preset]
    with torch.device("meta"):
        source = headers(shapes_of(Osf(width, depth, heads, 64, mlp, 12, 1920, (4, 64)).state_dict()))
    if preset == "base":
        assert (len(source), sum(tensor.size for tensor in source.values())) == (150, 85_325_568)
    block, inner = f"blocks.{{0..{depth - 1}}}", 64 * heads
    assert shapes_of(RECIPE.plan(source).checkpoint) == spelt_out(
        {
            "patch_embed.conv2d.weight": (width, 1, 4, 64),
            "cls_token": (1, 1, width),
            "pos_embedding": (1, 91, width),
            "lead_emb.weight": (3, width),
            block + ".{attn,ff}_norm.inner.{gamma,beta}": (width,),
            block + ".attn.to_qkv.weight": (width, 3 * inner),
            block + ".attn.to_qkv.bias": (3 * inner,),
            block + ".attn.to_out.weight": (inner, width),
            block + ".ff.fc1.weight": (width, mlp),
            block + ".ff.fc1.bias": (mlp,),
            block + ".ff.fc2.weight": (mlp, width),
            block + ".{attn.to_out,ff.fc2}.bias": (width,),
            "norm.inner.{gamma,beta}": (width,),
        }
    )


@pytest.mark.parametrize("suffix", [".bpk", ".mpk"])
@pytest.mark.parametrize(("lead_wise", "qkv_bias"), [(0, True), (1, False)])
def test_both_convolutions_to_both_formats_and_back(tmp_path, suffix, lead_wise, qkv_bias):
    model = Osf(**SMALL, lead_wise=lead_wise, qkv_bias=qkv_bias)
    osf_burn.save_as_released(model, tmp_path / "osf.pth")
    wp.convert(tmp_path / "osf.pth", converted := tmp_path / f"osf{suffix}", recipe=RECIPE)
    assert osf_burn.difference(model, converted) < 1e-5

    assert not wp.convert(converted, tmp_path / "back.pth", recipe=RECIPE, inverse=True).lossy
    assert_same_bits(torch.load(tmp_path / "back.pth"), {"state_dict": model.state_dict()})
    with wp.open(converted) as checkpoint:
        assert_same_bits(RECIPE.inverse().plan(without_record(checkpoint), {"lead_wise": lead_wise}).checkpoint, model)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_widened(dtype):
    model = Osf(**SMALL).to(dtype)
    converted = RECIPE.plan(model).checkpoint
    assert {str(tensor.type) for tensor in converted.values()} == {"float32"}
    assert osf_burn.difference(Osf(**SMALL).to(dtype).float(), converted) < 1e-5


@pytest.mark.parametrize(("lead_wise", "params"), [(0, {}), (1, {"lead_wise": 0})])
def test_a_wrong_lead_wise_is_an_error(lead_wise, params):
    with pytest.raises(wp.RecipeError, match=r"to_patch_embedding\.weight' is float32 .* with lead_wise="):
        RECIPE.plan(Osf(**SMALL, lead_wise=lead_wise), params)


def test_no_tensor_can_be_missing():
    state = shapes_of(Osf(**SMALL).state_dict())
    for missing in state:
        with pytest.raises(wp.RecipeError, match=missing):
            RECIPE.plan(headers({name: shape for name, shape in state.items() if name != missing}))


def test_a_fine_tuned_head_is_dropped_only_on_request():
    source = Osf(**SMALL).state_dict() | {"head.weight": torch.zeros(2, 20)}
    with pytest.raises(wp.RecipeError, match=r"head\.weight"):
        RECIPE.plan(source)
    assert RECIPE.plan(source, {"drop_head": True}).report.dropped == ["head.weight"]
