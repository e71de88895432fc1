import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

import weightport as wp
from examples import sam3_mlx
from tests.examples.tables import spelt_out
from tests.recipes.helpers import assert_same_bits, headers, named, shapes_of, without_record

RECIPE = wp.Recipe.open("sam3-mlx")
VISION = "detector.backbone.vision_backbone"
NECKS, MEMORY = VISION + ".{convs,sam2_convs}", "tracker.maskmem_backbone"
DECONVS = spelt_out(
    {
        NECKS + ".{0.dconv_2x2_0,1.dconv_2x2}.weight": (1024, 512, 2, 2),
        NECKS + ".0.dconv_2x2_1.weight": (512, 256, 2, 2),
        "tracker.sam_mask_decoder.output_upscaling.0.weight": (256, 64, 2, 2),
        "tracker.sam_mask_decoder.output_upscaling.3.weight": (64, 32, 2, 2),
    }
)
CONVS = spelt_out(
    {
        VISION + ".trunk.patch_embed.proj.weight": (1024, 3, 14, 14),
        **{f"{NECKS}.{j}.conv_1x1.weight": (256, width, 1, 1) for j, width in enumerate([256, 512, 1024, 1024])},
        NECKS + ".{0..3}.conv_3x3.weight": (256, 256, 3, 3),
        "detector.geometry_encoder.boxes_pool_project.weight": (256, 256, 7, 7),
        "detector.segmentation_head.pixel_decoder.conv_layers.{0..2}.weight": (256, 256, 3, 3),
        "detector.segmentation_head.semantic_seg_head.weight": (1, 256, 1, 1),
        "detector.segmentation_head.instance_seg_head.weight": (256, 256, 1, 1),
        "tracker.sam_mask_decoder.conv_s0.weight": (32, 256, 1, 1),
        "tracker.sam_mask_decoder.conv_s1.weight": (64, 256, 1, 1),
        "tracker.sam_prompt_encoder.mask_downscaling.0.weight": (4, 1, 2, 2),
        "tracker.sam_prompt_encoder.mask_downscaling.3.weight": (16, 4, 2, 2),
        "tracker.sam_prompt_encoder.mask_downscaling.6.weight": (256, 16, 1, 1),
        **{f"{MEMORY}.mask_downsampler.encoder.{3 * j}.weight": (4 ** (j + 1), 4**j, 3, 3) for j in range(4)},
        MEMORY + ".{mask_downsampler.encoder.12,pix_feat_proj}.weight": (256, 256, 1, 1),
        MEMORY + ".out_proj.weight": (64, 256, 1, 1),
        MEMORY + ".fuser.layers.{0,1}.dwconv.weight": (256, 1, 7, 7),
        "tracker.mask_downsample.weight": (1, 1, 4, 4),
    }
)
OTHERS = spelt_out(
    {
        "tracker.maskmem_tpos_enc": (7, 1, 1, 64),
        "tracker.sam_mask_decoder.output_upscaling.1.weight": (64,),  # Norms between the kernels.
        "tracker.sam_prompt_encoder.mask_downscaling.{1,4}.weight": (4,),
        VISION + ".trunk.pos_embed": (1, 577, 1024),
        VISION + ".trunk.{ln_pre,blocks.0.norm1}.{weight,bias}": (1024,),
        VISION + ".trunk.blocks.{0..31}.attn.qkv.weight": (3072, 1024),
        VISION + ".trunk.blocks.{0..31}.attn.freqs_cis": (576, 32),
        "detector.transformer.encoder.layers.0.self_attn.out_proj.weight": (256, 256),
    }
)


def in_mlx(shapes, convs, deconvs):
    def moved(name, shape):
        return tuple(shape[axis] for axis in ((0, 2, 3, 1) if name in convs else (1, 2, 3, 0)))

    return {n.replace(".trunk", ""): moved(n, s) if n in (*convs, *deconvs) else s for n, s in shapes.items()}


def test_the_example():
    assert sam3_mlx.main() < 1e-5


def test_metas_tree_at_full_size_from_headers():
    assert (len(CONVS), len(DECONVS)) == (38, 8)
    shapes = CONVS | DECONVS | OTHERS
    plan = RECIPE.plan(headers({f"model.{name}": shape for name, shape in shapes.items()}))
    assert shapes_of(plan.checkpoint) == in_mlx(shapes, CONVS, DECONVS)


def test_every_kernel_of_transformers_tree_follows_its_layer_type():
    with torch.device("meta"):
        model = transformers.Sam3VideoModel(transformers.Sam3VideoConfig())
    convs, deconvs = (
        [f"{name}.weight" for name, module in model.named_modules() if isinstance(module, kind)]
        for kind in (torch.nn.Conv2d, torch.nn.ConvTranspose2d)
    )
    assert (len(convs), len(deconvs)) == (38, 8)
    full = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    unequal = {name: (2, 3, 4, 5) if len(shape) == 4 else shape for name, shape in full.items()}
    for shapes in (full, unequal):
        assert shapes_of(RECIPE.plan(headers(shapes)).checkpoint) == in_mlx(shapes, convs, deconvs)


@pytest.mark.parametrize("suffix", [".npz", ".safetensors"])
def test_every_kernel_of_metas_tree_computes_the_same_in_mlx(tmp_path, suffix):
    torch.manual_seed(0)
    state = {name: torch.randn(3, 3, 3, 2) for name in CONVS | DECONVS}  # Shapes that tell nothing.
    untouched = {
        "tracker.maskmem_tpos_enc": torch.randn(7, 1, 1, 4),
        "a.freqs_cis": torch.randn(4, 2, dtype=torch.cfloat),
    }
    torch.save({"model": state | untouched}, tmp_path / "sam3.pt")
    wp.convert(tmp_path / "sam3.pt", out := tmp_path / f"sam3{suffix}", recipe=RECIPE)
    weights, x = mx.load(str(out)), torch.randn(1, 3, 5, 6)
    for name, kernel in state.items():
        reference, port = (torch.conv2d, mx.conv2d) if name in CONVS else (torch.conv_transpose2d, mx.conv_transpose2d)
        found = port(mx.array(x.movedim(1, -1).numpy()), weights[name.replace(".trunk", "")], stride=2)
        assert_allclose(found, reference(x, kernel, stride=2).movedim(1, -1), atol=1e-5)
    assert_same_bits({name: weights[name] for name in untouched}, untouched)
    with RECIPE.inverse().plan(out).checkpoint as back:
        assert_same_bits(back, {"model": state | untouched})


def test_complex_tables_are_never_cast_and_can_be_dropped(tmp_path):
    source = {"attn.freqs_cis": np.ones(2, np.complex64), "attn.bias": np.ones(2, np.float32)}
    assert wp.convert(source, tmp_path / "a.npz", recipe=RECIPE, dtype="float16").cast == ["attn.bias"]
    assert RECIPE.plan(source, {"drop_freqs": True}).report.dropped == ["attn.freqs_cis"]


def test_renames_take_whole_segments():
    source = named("image_encoder.trunk.w", "my_trunk.w", "my_image_encoder.w")
    assert list(RECIPE.plan(source).checkpoint) == ["vision_encoder.w", "my_trunk.w", "my_image_encoder.w"]
    with pytest.raises(wp.RecipeError, match="turn both"):
        RECIPE.plan(named("trunk.w", "w"))


def test_an_unclassified_tensor_with_four_axes_is_an_error():
    with pytest.raises(wp.RecipeError, match=r"no rule takes 1 .*\n  tracker\.new\.weight"):
        RECIPE.plan(headers(CONVS | {"tracker.new.weight": (8, 3, 3, 3)}))


def test_a_model_saved_from_mlx_loads_again_and_goes_back_to_torch(tmp_path):
    reference = sam3_mlx.small_reference()
    model, report = wp.load(reference, into=sam3_mlx.VisionEncoder(reference.config), recipe=RECIPE)
    assert len(report.loaded) == len(reference.state_dict())
    wp.save(model, saved := tmp_path / "tuned.npz")
    assert_same_bits(wp.load(saved, into=sam3_mlx.VisionEncoder(reference.config))[0], model)
    with pytest.raises(wp.RecipeError, match="in the mlx layout already"):
        RECIPE.plan(saved)
    with wp.open(saved) as checkpoint:
        assert_same_bits(RECIPE.inverse().plan(without_record(checkpoint)).checkpoint, reference)
