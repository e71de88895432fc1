import pytest

import weightport as wp

pytestmark = pytest.mark.hub

MODEL = "hf://timm/resnet18.a1_in1k"


def test_only_the_weights_are_fetched_and_then_serve_offline(tmp_path):
    with pytest.raises(wp.NotFoundError, match="not in the cache"):
        wp.open(MODEL, cache_dir=tmp_path, offline=True)
    online = wp.open(MODEL, cache_dir=tmp_path, revision="main")
    assert online["fc.bias"].numpy().shape == (1000,)
    assert [path.name for path in tmp_path.glob("*/snapshots/*/*")] == ["model.safetensors"]
    assert online.config()["architecture"] == "resnet18"
    assert wp.diff(online, f"{MODEL}/model.safetensors", cache_dir=tmp_path, offline=True).ok

    (cached,) = tmp_path.glob("*/snapshots/*/model.safetensors")
    assert wp.diff(online, cached.parent).ok
    cached.resolve().unlink()
    cached.write_bytes(b"spoilt")
    assert wp.diff(online, MODEL, cache_dir=tmp_path, force_download=True).ok


def test_a_file_that_the_repository_lacks():
    with pytest.raises(
        wp.NotFoundError, match=r"modle\.safetensors does not exist\. Did you mean 'model\.safetensors'"
    ):
        wp.open(f"{MODEL}/modle.safetensors")


def test_inspect_downloads_nothing(tmp_path, command):
    assert "fc.weight" in command("inspect", MODEL, "--cache-dir", tmp_path).output
    assert not list(tmp_path.rglob("*.safetensors"))
