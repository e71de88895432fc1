"""Loading onto a GPU and saving from it give what the host's path gives, bit for bit."""

import jax
import numpy as np
import pytest
import torch

import weightport as wp

SHAPES = {"large": (2100, 1100), "kernel": (5, 4, 3, 2), "vector": (7,), "scalar": (), "empty": (0, 3)}
RULES = [
    {"from": "large", "ops": ["transpose"]},
    {"from": "kernel", "ops": [{"transpose": [2, 3, 1, 0]}, {"flip": [0, 1]}]},
]
RECIPE = {"rules": RULES, "otherwise": "keep"}


def has_gpu(library):
    return jax.default_backend() == "gpu" if library == "jax" else torch.cuda.is_available()


@pytest.fixture(params=["cuda", "cpu"])
def device(request, monkeypatch):
    """Without a GPU, the CPU goes through the GPU's staging, though not through pinned memory."""
    if request.param == "cpu":
        monkeypatch.setattr("weightport.frameworks.torch._is_host", lambda place: False)
        monkeypatch.setattr("weightport.frameworks.accelerators.cuda._synchronize", lambda place: None)
        monkeypatch.setattr("weightport.frameworks.jax._is_accelerator", lambda place: True)
    return request.param


@pytest.fixture(params=["torch", "torch-meta", "jax"])
def load(request, device):
    """Loads into a tree of arrays on the device that has the shapes of `like`."""
    if device == "cuda" and not has_gpu(request.param):
        pytest.skip("needs a GPU")

    def zeros(like):
        if request.param == "jax":
            return jax.device_put(np.zeros_like(like), jax.devices(device)[0])
        place = "meta" if request.param == "torch-meta" else device
        return torch.zeros(like.shape, dtype=getattr(torch, like.dtype.name), device=place)

    def load(source, like, **options):
        load.into = {name: zeros(array) for name, array in like.items()}
        tree, _ = wp.load(source, into=load.into, device=device, **options)
        assert all(device in str(array.device).lower() for array in tree.values())
        return tree

    return load


def assert_same_bits(found, expected):
    for name, array in wp.open(found).arrays().items():
        assert (array.dtype, array.shape, array.tobytes()) == (
            expected[name].dtype,
            expected[name].shape,
            expected[name].tobytes(),
        )


@pytest.mark.parametrize("recipe", [None, RECIPE])
@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        ("bfloat16", "bfloat16"),
        ("bfloat16", "float16"),
        ("float32", "bfloat16"),
        ("float16", "float32"),
        ("float64", "float16"),
    ],
)
def test_transposes_and_casts_equal_the_hosts(tmp_path, load, recipe, stored, wanted):
    generator = np.random.default_rng(0)
    values = {
        name: generator.normal(size=shape) * 10.0 ** generator.integers(-9, 4, shape) for name, shape in SHAPES.items()
    }
    wp.save(values, tmp_path / "m.safetensors", dtype=stored)
    wp.convert(tmp_path / "m.safetensors", tmp_path / "host.safetensors", recipe=recipe, dtype=wanted)
    expected = wp.open(tmp_path / "host.safetensors").arrays()
    tree = load(tmp_path / "m.safetensors", expected, recipe=recipe)
    assert_same_bits(tree, expected)

    wp.convert(tree, tmp_path / "back.safetensors", recipe=RECIPE, dtype="float32")
    wp.convert(expected, tmp_path / "host.safetensors", recipe=RECIPE, dtype="float32", overwrite=True)
    assert wp.diff(tmp_path / "back.safetensors", tmp_path / "host.safetensors").ok


def test_overflow_keeps_its_rules(load):
    like = {"a": np.zeros(2, np.float16), "b": np.zeros(2, np.float16)}
    source = {"a": np.float32([1, -np.inf]), "b": np.float32([2, 70000])}
    with pytest.raises(wp.CastError, match=r"'b' does not fit float16.* 70000"):
        load(source, like)
    assert not any(array.any() for array in load.into.values() if "meta" not in str(array.device))
    assert_same_bits(
        load(source, like, overflow="saturate"), {"a": np.float16([1, -np.inf]), "b": np.float16([2, 65504])}
    )


def test_damage_is_found_before_the_first_write(tmp_path, load):
    like, path = {"a": np.ones(4, np.float32), "b": np.ones(4, np.float32)}, tmp_path / "m.safetensors"
    wp.save(like, path)
    path.write_bytes(path.read_bytes()[:-1] + b"\x55")
    with pytest.raises(wp.ChecksumError):
        load(path, like)
    assert not any(array.any() for array in load.into.values() if "meta" not in str(array.device))


def test_a_model_on_the_device_can_be_its_own_source(device):
    if device == "cuda" and not has_gpu("torch"):
        pytest.skip("needs a GPU")
    model = torch.nn.ParameterDict({name: torch.randn(1500, 1500, device=device) for name in "ab"})
    before = wp.open(model).arrays()
    wp.load(
        model, into=model, recipe={"rules": [{"from": "a", "to": "b", "ops": ["transpose"]}, {"from": "b", "to": "a"}]}
    )
    assert_same_bits(model, {"a": before["b"], "b": before["a"].T})
