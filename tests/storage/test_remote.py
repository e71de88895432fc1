import os
import traceback

import numpy as np
import pytest
import s3fs

import weightport as wp
from tests.servers import web_server
from weightport.storage import stores
from weightport.storage.remote import RemoteLocation

ARRAYS = {"big": np.arange(3_000_000, dtype=np.int32).reshape(1000, 3000), "b": np.ones(5), "c": np.zeros((2, 2))}
OTHERS = {name: array + 1 for name, array in ARRAYS.items()}


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "RETRY_PAUSES", (0, 0, 0))
    wp.save(ARRAYS, tmp_path / "w.safetensors")
    with web_server(tmp_path) as server:
        yield server


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize("name", ["é b.safetensors", "a.npz", "a.pt", "a.msgpack"])
def test_a_url_reads_like_a_file_whether_or_not_the_server_has_ranges(web, tmp_path, name, ranges):
    wp.save(ARRAYS, tmp_path / name)
    web.ranges = ranges
    assert wp.diff(f"http://{web.host}/{name}?signature=1", ARRAYS).ok
    assert web.sent < 2.5 * ARRAYS["big"].nbytes


def test_inspect_fetches_only_the_header(web, command):
    assert "[1000, 3000]" in command("inspect", f"http://{web.host}/w.safetensors").output
    assert web.sent < 70_000


def test_columns_do_not_take_a_request_a_row(web):
    assert np.array_equal(wp.open(f"http://{web.host}/w.safetensors")["big"][:, 5:9], ARRAYS["big"][:, 5:9])
    assert web.requests < 40


def test_shards_and_config_in_a_folder_that_the_server_does_not_list(web, tmp_path):
    wp.save(ARRAYS, tmp_path / "model", max_shard_size=1000)
    (tmp_path / "model" / "config.json").write_text('{"heads": 2}')
    checkpoint = wp.open(f"http://{web.host}/model/")
    assert wp.diff(checkpoint, ARRAYS).ok
    assert checkpoint.config() == {"heads": 2}


@pytest.mark.parametrize("ranges", [True, False])
def test_dropped_connections_are_retried_and_never_give_short_data(web, ranges):
    web.ranges, web.drops = ranges, 2
    assert wp.diff(f"http://{web.host}/w.safetensors", ARRAYS, verify=False).ok
    web.drops = 1000
    with pytest.raises(wp.StorageError, match=r"w\.safetensors"):
        wp.open(f"http://{web.host}/w.safetensors", verify=False).arrays()


@pytest.mark.parametrize(("status", "cause"), [(403, "denied"), (404, "does not exist"), (500, "answered 500")])
def test_refusals_are_explained_without_a_credential(web, command, status, cause):
    web.refusal = status
    url = f"http://user:hunter2@{web.host}/w.safetensors?signature=hunter2"
    with pytest.raises(wp.WeightportError, match=rf"{web.host}/w\.safetensors.*{cause}") as caught:
        wp.open(url)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))
    result = command("verify", url)
    assert (result.exit_code, "hunter2" in result.output) == (2, False)


def test_no_credential_reaches_an_output(web, command, tmp_path):
    url = f"http://user:hunter2@{web.host}/%s.safetensors?signature=hunter2"
    said = command("convert", url % "w", url % "copy").output + command("inspect", "--json", url % "copy").output
    assert wp.diff(tmp_path / "copy.safetensors", ARRAYS).ok
    assert b"hunter2" not in said.encode() + (tmp_path / "copy.safetensors").read_bytes()


def test_a_file_that_is_replaced_while_it_is_open(web, tmp_path):
    checkpoint = wp.open(f"http://{web.host}/w.safetensors", verify=False)
    wp.save(OTHERS, tmp_path / "w.safetensors")
    with pytest.raises(wp.StorageError, match="changed after it was opened"):
        checkpoint["big"].numpy()


def listed(s3, folder):
    return sorted(map(os.path.basename, s3fs.S3FileSystem(**s3).find(folder.removeprefix("s3://"), refresh=True)))


def test_an_object_store_holds_the_same_bytes_as_a_folder(s3, tmp_path):
    folder = f"s3://weights/{tmp_path.name}"
    wp.save(ARRAYS, tmp_path, max_shard_size=1000)
    wp.convert(tmp_path, folder, max_shard_size=1000, storage_options=s3)
    assert listed(s3, folder) == sorted(os.listdir(tmp_path))
    for path in tmp_path.iterdir():
        assert s3fs.S3FileSystem(**s3).cat_file(f"{folder}/{path.name}") == path.read_bytes()
    with pytest.raises(wp.StorageError, match="exists"):
        wp.convert(OTHERS, folder, storage_options=s3)
    wp.convert(folder, folder, dtype="float32", overwrite=True, storage_options=s3)
    assert listed(s3, folder) == ["model.safetensors"]
    assert wp.diff(folder, ARRAYS, atol=0, storage_options=s3).ok


def test_a_missing_object_or_bucket(s3):
    with pytest.raises(wp.NotFoundError, match="s3://weights/nothing does not exist"):
        wp.open("s3://weights/nothing", storage_options=s3)
    with pytest.raises(wp.WeightportError, match=r"Cannot write s3://no-bucket/a\.npz"):
        wp.save(ARRAYS, "s3://no-bucket/a.npz", storage_options=s3)


def test_a_failed_upload_leaves_the_old_output_and_nothing_else(s3, tmp_path):
    folder, options = f"s3://weights/{tmp_path.name}", {"max_shard_size": 10, "storage_options": s3}
    small = {"a": np.ones(4), "b": np.ones(4)}
    wp.save(small, folder, **options)
    before = listed(s3, folder)
    with pytest.raises(wp.CastError):
        wp.save({**small, "b": np.full(4, 1e9)}, folder, dtype="float16", **options)
    assert listed(s3, folder) == before
    assert wp.diff(folder, small, storage_options=s3).ok


def test_of_two_writers_on_a_store_the_overtaken_one_stops(monkeypatch, tmp_path):
    folder, upload = f"memory://{tmp_path.name}", RemoteLocation.upload

    def overtaken(location, source):
        upload(location, source)
        if "00001-of" in location.name:
            monkeypatch.undo()
            wp.save(OTHERS, folder, max_shard_size=1000)

    monkeypatch.setattr(RemoteLocation, "upload", overtaken)
    with pytest.raises(wp.StorageError, match="Another writer"):
        wp.save(ARRAYS, folder, max_shard_size=1000)
    assert wp.diff(folder, OTHERS).ok


def test_an_unknown_scheme():
    with pytest.raises(wp.StorageError, match="Cannot reach nope://host/a"):
        wp.open("nope://user:secret@host/a")
