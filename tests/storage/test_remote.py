import os
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import fsspec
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


@pytest.mark.parametrize("query", ["", "?signature=a/b"])
@pytest.mark.parametrize("listing", [None, "refused", "page"])
def test_shards_and_config_in_a_folder_whether_or_not_the_server_lists_it(web, tmp_path, listing, query):
    web.listing = listing
    wp.save(ARRAYS, tmp_path / "model", max_shard_size=1000)
    (tmp_path / "model" / "config.json").write_text('{"heads": 2}')
    checkpoint = wp.open(f"http://{web.host}/model/{query}")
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


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("s3://key:se/cr+et@bucket/a@b", "s3://bucket/a@b"),
        ("https://me:p#s?s@w@host:8080/a?key=x@y", "https://host:8080/a"),
        ("https://token@host/a#key", "https://host/a"),
        ("https://host?key=x@y", "https://host"),
        ("https://host:8080/a@b", "https://host:8080/a@b"),
        ("zip://a::https://me:pass@host/b.zip", "zip://a::https://host/b.zip"),
    ],
)
def test_an_address_is_shown_without_its_secrets(url, shown):
    assert stores.without_secrets(url) == shown


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("way", ["address", "bearer", "header", "session header", "session auth"])
def test_a_credential_follows_a_redirect_only_on_its_own_server(web, tmp_path, way):
    auth = aiohttp.BasicAuth("user", "hunter2")
    options = {
        "bearer": {"headers": {"Authorization": "Bearer hunter2"}},
        "header": {"headers": {"PRIVATE-TOKEN": "hunter2"}},
        "session header": {"client_kwargs": {"headers": {"X-Api-Key": "hunter2"}}},
        "session auth": {"client_kwargs": {"auth": auth}},
    }
    with web_server(tmp_path) as other:
        targets = {"/first": "/second", "/second": f"http://{other.host}/w.safetensors"}
        web.redirect = lambda _, path: (302, targets[path])
        url = f"http://{'user:hunter2@' * (way == 'address')}{web.host}/first"
        assert wp.diff(url, ARRAYS, storage_options=options.get(way)).ok
    own, others = (heard.replace(auth.encode(), "hunter2").count("hunter2") for heard in (web.heard, other.heard))
    assert (own, others) == (web.heard.count("Host:"), 0)


def test_a_signed_address_reaches_the_server_letter_for_letter(web):
    query = "?name=UTF-8%27%27a%2Fb%3A&signature=%7E"
    web.redirect = lambda _, path: path.startswith("/first") and (302, f"/w.safetensors{query}")
    wp.open(f"http://{web.host}/first{query}")
    assert {line.partition("?")[2] for line in web.heard.splitlines() if line.startswith("/")} == {query[1:]}


def test_an_address_with_an_unescaped_password_is_refused_without_it(web):
    with pytest.raises(wp.StorageError, match="no valid address") as caught:
        wp.open(f"http://user:hunter/hunter@{web.host}/w.safetensors")
    assert "hunter" not in str(caught.value)


def test_shards_are_written_and_replaced_on_a_web_server(web, tmp_path):
    for arrays in (ARRAYS, OTHERS):
        wp.save(arrays, f"http://{web.host}/out/", max_shard_size=1000)
    assert wp.diff(tmp_path / "out", OTHERS).ok
    assert len(os.listdir(tmp_path / "out")) == 3


def test_an_upload_that_is_sent_to_a_login_page_is_no_success(web, tmp_path):
    (tmp_path / "login").write_text("Who are you?")
    web.redirect = lambda method, _: method == "PUT" and (303, "/login")
    with pytest.raises(wp.StorageError, match="redirects"):
        wp.save({"a": np.ones(1)}, f"http://{web.host}/a.safetensors")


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


def version(number):
    return {name: np.full(4, number) for name in "abc"}


@pytest.mark.parametrize("held", ["-00001-of", "-00003-of", "index.json"])
@pytest.mark.parametrize("lands_before", ["-00001-of", "-00002-of", "index.json"])
def test_an_overtaken_writers_last_upload_never_spoils_the_output(monkeypatch, tmp_path, held, lands_before):
    folder, upload = f"memory://{tmp_path.name}", RemoteLocation.upload
    in_flight, may_land = threading.Event(), threading.Event()

    def slow_upload(location, source):
        if threading.current_thread() is not threading.main_thread():
            if held in location.name:
                in_flight.set()
                may_land.wait(30)
        elif lands_before in location.name:
            may_land.set()
            assert "Another writer" in str(overtaken.exception())
            assert wp.diff(folder, version(1 if held == "index.json" else 0)).ok
        upload(location, source)

    wp.save(version(0), folder, max_shard_size=40)
    monkeypatch.setattr(RemoteLocation, "upload", slow_upload)
    with ThreadPoolExecutor() as pool:
        overtaken = pool.submit(wp.save, version(1), folder, max_shard_size=40)
        in_flight.wait(30)
        wp.save(version(2), folder, max_shard_size=40)
    assert wp.diff(folder, version(2)).ok
    assert len(fsspec.filesystem("memory").ls(folder)) == 4


def test_a_store_that_shows_partial_uploads_gets_files_by_renaming(tmp_path):
    options = {"path": str(tmp_path), "target_protocol": "file"}
    for number in (1, 2):
        wp.save(version(number), "dir://é [a]", max_shard_size=40, storage_options=options)
    assert wp.diff("dir://é [a]", version(2), storage_options=options).ok
    assert len(os.listdir(tmp_path / "é [a]")) == 4


@pytest.mark.parametrize("options", [{"storage_options": "anon"}, {"revision": 2}, {"cache_dir": 1}, {"token": b"a"}])
def test_wrongly_typed_options_are_refused(options):
    with pytest.raises(wp.WeightportError, match=f"`{next(iter(options))}` must be"):
        wp.open("hf://org/name", offline=True, **options)


@pytest.mark.parametrize("address", [None, 1, b"a"])
def test_an_address_is_text_or_a_path(address):
    with pytest.raises(wp.WeightportError, match="must be text or a Path"):
        wp.CheckpointManager(address)


def test_a_token_in_a_hub_address_is_not_repeated():
    with pytest.raises(wp.NotFoundError, match="names no repository") as caught:
        wp.open("hf://user:hunter2@org/name", offline=True)
    assert "hunter2" not in str(caught.value)


def test_an_unknown_scheme():
    with pytest.raises(wp.StorageError, match="Cannot reach nope://host/a"):
        wp.open("nope://user:secret@host/a")
