"""The other built-in recipes, each against a real consumer: on a small random model, and on pretrained weights."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp
import mlx.core as mx
import numpy as np
import pytest
import torch
import transformers as hf
from mlx_lm.models import gpt2, llama
from mlx_whisper import whisper

import weightport as wp
from tests.examples.tables import randomized
from tests.recipes.helpers import assert_same_bits, without_record

IDS = np.array([[5, 17, 2, 29, 11, 3, 23]])
SIZES = {"hidden_size": 24, "intermediate_size": 28, "num_hidden_layers": 3}
SMALL = {
    "llama": partial(hf.LlamaConfig, **SIZES, vocab_size=31, num_attention_heads=8, num_key_value_heads=2, head_dim=4),
    "gpt2": partial(hf.GPT2Config, vocab_size=31, n_embd=12, n_head=3, n_layer=2, n_positions=9),
    "vit": partial(hf.ViTConfig, **SIZES, num_attention_heads=4, image_size=6, patch_size=2, num_labels=5),
    "whisper": partial(
        hf.WhisperConfig,
        **{f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in [("layers", 2), ("ffn_dim", 48)]},
        vocab_size=31,
        d_model=12,
        num_mel_bins=5,
        max_source_positions=8,
        pad_token_id=0,
    ),
}
PRETRAINED = {
    "llama": (hf.LlamaForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"),
    "gpt2": (hf.GPT2LMHeadModel, "openai-community/gpt2"),
    "vit": (hf.ViTForImageClassification, "google/vit-base-patch16-224"),
    "whisper": (hf.WhisperForConditionalGeneration, "openai/whisper-tiny"),
}


@pytest.fixture(params=["small", pytest.param("pretrained", marks=pytest.mark.hub)])
def port(request, tmp_path):
    """Converts a family's weights, checks the way back, and gives the reference model with the converted file."""

    def convert(family, recipe):
        kind, hub = PRETRAINED[family]
        if request.param == "small":
            reference, source = randomized(kind(SMALL[family]())), tmp_path / "source"
            reference.save_pretrained(source)
        else:
            reference, source = kind.from_pretrained(hub, dtype=torch.float32), f"hf://{hub}"
        report = wp.convert(source, converted := tmp_path / "converted.safetensors", recipe=recipe)
        with wp.open(source) as original, wp.Recipe.open(recipe).inverse().plan(converted).checkpoint as back:
            assert wp.diff(wp.Checkpoint({n: t for n, t in original.items() if n not in report.dropped}), back).ok
        return reference.eval().requires_grad_(False), converted

    yield convert
    (tmp_path / "converted.safetensors").unlink(missing_ok=True)


def error(found, expected):
    return np.abs(np.asarray(found) - expected.numpy()).max() / np.abs(expected.numpy()).max()


def test_llama_in_metas_layout_suits_a_model_that_rotates_neighbours(port):
    reference, converted = port("llama", "llama-meta")
    config = reference.config.to_dict()
    config |= {"rope_theta": config["rope_parameters"]["rope_theta"], "tie_word_embeddings": False}
    names = {"tok_embeddings": "embed_tokens", "attention": "self_attn", "feed_forward": "mlp"}
    names |= {"attention_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}
    names |= {f"w{x}": f"{x}_proj" for x in "qkvo"} | {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
    rules = [{"from": "output.weight", "to": "lm_head.weight"}, {"from": "{name...}", "to": "model.{name...}"}]
    errors = []
    for neighbours in (True, False):
        model = llama.Model(llama.ModelArgs.from_dict(config | {"rope_traditional": neighbours}))
        wp.load(converted, into=model, recipe={"replace": names, "rules": rules})
        errors.append(error(model(mx.array(IDS)), reference(torch.tensor(IDS)).logits))
    assert errors[0] < 1e-5 < 1e-4 < errors[1]


@pytest.mark.parametrize("config", [{"n_heads": 8, "n_kv_heads": 2}, {"n_heads": 8}])
def test_metas_own_files_go_to_transformers(config):
    reference = randomized(hf.LlamaForCausalLM(SMALL["llama"](attention_bias=True)))
    recipe = wp.Recipe.open("llama-meta")
    meta = without_record(recipe.plan(reference, config=reference.config.to_dict()).checkpoint).arrays()
    assert_same_bits(recipe.inverse().plan(meta | {"rope.freqs": np.ones(2)}, config=config).checkpoint, reference)


def test_llama_stacked_runs_under_scan(port):
    reference, converted = port("llama", "llama-scan")
    config, length = reference.config, IDS.shape[1]
    with wp.open(converted) as checkpoint:
        params = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.float32), checkpoint.tree())
    half = config.head_dim // 2
    angles = np.outer(np.arange(length), config.rope_parameters["rope_theta"] ** (-np.arange(half) / half))[:, None]

    def norm(p, x):
        return x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + config.rms_norm_eps) * p["scale"]

    def rotate(x):
        u, w = jnp.split(x, 2, -1)
        return jnp.concatenate([u * np.cos(angles) - w * np.sin(angles), w * np.cos(angles) + u * np.sin(angles)], -1)

    def layer(x, p):
        kernels = {name[:-5]: module["kernel"] for name, module in (p["self_attn"] | p["mlp"]).items()}
        q, k, v = ((norm(p["input_layernorm"], x) @ kernels[n]).reshape(length, -1, 2 * half) for n in "qkv")
        x += jax.nn.dot_product_attention(rotate(q), rotate(k), v, is_causal=True).reshape(length, -1) @ kernels["o"]
        normed = norm(p["post_attention_layernorm"], x)
        return x + (jax.nn.silu(normed @ kernels["gate"]) * (normed @ kernels["up"])) @ kernels["down"], None

    table = params["embed_tokens"]["embedding"]
    x, _ = jax.lax.scan(layer, table[IDS[0]], params["layers"])
    logits = norm(params["norm"], x) @ (params["lm_head"]["kernel"] if "lm_head" in params else table.T)
    assert error(logits, reference(torch.tensor(IDS)).logits[0]) < 1e-5


def test_gpt2_runs_in_mlx_lm(port):
    reference, converted = port("gpt2", "gpt2-mlx")
    model = gpt2.Model(gpt2.ModelArgs.from_dict({"n_ctx": 1024, **reference.config.to_dict()}))
    model.load_weights(list(model.sanitize(mx.load(str(converted))).items()))
    assert error(model(mx.array(IDS)), reference(torch.tensor(IDS)).logits) < 1e-5


def test_whisper_runs_in_mlx_whisper(port):
    reference, converted = port("whisper", "whisper-mlx")
    c = reference.config
    audio = (c.num_mel_bins, c.max_source_positions, c.d_model, c.encoder_attention_heads, c.encoder_layers)
    text = (c.vocab_size, c.max_target_positions, c.d_model, c.decoder_attention_heads, c.decoder_layers)
    model = whisper.Whisper(whisper.ModelDimensions(*audio, *text), mx.float32)
    model.load_weights([*mx.load(str(converted)).items(), ("alignment_heads", model.alignment_heads)])
    # The port computes its sinusoids; the released file has them rounded, and the random model has none.
    reference.model.encoder.embed_positions.weight.copy_(torch.tensor(np.array(model.encoder._positional_embedding)))
    mel = np.random.default_rng(0).standard_normal((1, c.num_mel_bins, 2 * c.max_source_positions), np.float32)
    expected = reference(torch.tensor(mel), decoder_input_ids=torch.tensor(IDS)).logits
    assert error(model(mx.array(mel.swapaxes(1, 2)), mx.array(IDS)), expected) < 1e-5


def test_vit_runs_in_flax_modules(port):
    reference, converted = port("vit", "vit-flax")
    c = reference.config

    def run(params, images):
        def call(module, p, x):
            return module.apply({"params": p}, x)

        norm, encoder = nn.LayerNorm(c.layer_norm_eps, use_fast_variance=False), params["Transformer"]
        x = call(nn.Conv(c.hidden_size, (c.patch_size,) * 2, c.patch_size), params["embedding"], images)
        x = (
            jnp.concatenate([params["cls"], x.reshape(1, -1, c.hidden_size)], 1)
            + encoder["posembed_input"]["pos_embedding"]
        )
        for p in (encoder[f"encoderblock_{i}"] for i in range(c.num_hidden_layers)):
            attention, mlp = nn.MultiHeadDotProductAttention(c.num_attention_heads), p["MlpBlock_3"]
            x += call(attention, p["MultiHeadDotProductAttention_1"], call(norm, p["LayerNorm_0"], x))
            hidden = call(nn.Dense(c.intermediate_size), mlp["Dense_0"], call(norm, p["LayerNorm_2"], x))
            x += call(nn.Dense(c.hidden_size), mlp["Dense_1"], nn.gelu(hidden, approximate=False))
        return call(nn.Dense(c.num_labels), params["head"], call(norm, encoder["encoder_norm"], x)[:, 0])

    images = np.random.default_rng(0).standard_normal((1, 3, c.image_size, c.image_size), np.float32)
    with wp.open(converted) as checkpoint:
        logits = jax.jit(run)(checkpoint.tree(), images.transpose(0, 2, 3, 1))
        assert wp.diff(reference, checkpoint, recipe="vit-flax", params={"heads": c.num_attention_heads}).ok
    assert error(logits, reference(torch.tensor(images)).logits) < 1e-5


@pytest.mark.parametrize(
    ("family", "recipe"), [("Roberta", "flaxbert"), ("GPTBigCode", "gpt2-mlx"), ("Helium", "llama-meta")]
)
def test_another_model_with_the_same_names_is_refused(tmp_path, family, recipe):
    sizes = {"vocab_size": 11, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 0}
    config = getattr(hf, f"{family}Config")(**sizes, intermediate_size=8, num_key_value_heads=2, head_dim=4)
    build = hf.AutoModelForCausalLM if recipe == "llama-meta" else hf.AutoModel
    build.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(wp.WeightportError, match=f"model_type={config.model_type}"):
        wp.Recipe.open(recipe).plan(tmp_path)
