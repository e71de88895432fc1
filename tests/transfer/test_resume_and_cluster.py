import os
import signal

import numpy as np
import pytest
import s3fs

import weightport as wp
from weightport.transfer import outputs

RECIPE = {
    "rules": [
        {"from": "w{i}", "to": "layer.{i}.kernel", "ops": ["transpose", {"scale": 2}]},
    ]
}
OPTIONS = {"recipe": RECIPE, "dtype": "float16", "max_shard_size": 1200}


def weights(seed=0):
    return {f"w{i}": np.random.default_rng([seed, i]).random((20, 30), np.float32) for i in range(6)}


def contents(folder, s3=None):
    if isinstance(folder, str):
        system = s3fs.S3FileSystem(**s3, use_listings_cache=False)
        return {os.path.basename(path): system.cat_file(path) for path in system.find(folder)}
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def source(tmp_path):
    wp.save(weights(), tmp_path / "source.safetensors")
    return tmp_path / "source.safetensors"


@pytest.fixture(params=["folder", "s3"])
def output(request, tmp_path):
    return tmp_path / "out" if request.param == "folder" else f"s3://weights/{tmp_path.name}"


@pytest.mark.parametrize(
    ("change", "rewritten"),
    [(None, 2), ("source", 6), ("recipe", 6), ("overflow", 6)],
)
def test_an_interrupted_conversion_resumes_only_if_nothing_changed(source, output, s3, monkeypatch, change, rewritten):
    write_file, written, options = outputs.write_file, [], {**OPTIONS, "storage_options": s3, "verify": False}

    def write_four(*args):
        if len(written) == 4 and interrupting:
            raise KeyboardInterrupt
        written.append(write_file(*args))

    monkeypatch.setattr(outputs, "write_file", write_four)
    interrupting = True
    with pytest.raises(KeyboardInterrupt):
        wp.convert(source, output, **options)
    interrupting = False
    with pytest.raises(wp.WeightportError):
        wp.open(output, storage_options=s3)
    if change == "source":
        before = source.stat()
        source.write_bytes(source.read_bytes()[:-1000] + bytes(1000))
        os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "recipe":
        options["recipe"] = {"rules": [{**RECIPE["rules"][0], "ops": ["transpose", {"scale": 3}]}]}
    elif change == "overflow":
        options["overflow"] = "saturate"
    wp.convert(source, output, **options)
    assert len(written) == 4 + rewritten
    wp.convert(source, source.parent / "at-once", **options)
    assert contents(output, s3) == contents(source.parent / "at-once")


@pytest.fixture(scope="module")
def client():
    from distributed import Client, LocalCluster

    settings = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": "CRITICAL"}
    with LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster, Client(cluster) as client:
        yield client


def test_workers_write_the_same_bytes_and_the_client_reads_no_tensor(client, source, output, s3, monkeypatch):
    wp.convert(source, source.parent / "local", **OPTIONS)
    if isinstance(output, str):
        wp.convert(source, stored := f"{output}-source.safetensors", storage_options=s3)
    monkeypatch.setattr(outputs, "write_file", None)
    options = {**OPTIONS, "storage_options": s3, "scheduler": client}
    wp.convert(stored if isinstance(output, str) else source, output, **options)
    assert contents(output, s3) == contents(source.parent / "local")


@pytest.mark.parametrize("suffix", [".pt", ".npz", ".msgpack", ".bpk"])
def test_the_command_takes_a_schedulers_address_and_any_plain_format(client, command, tmp_path, suffix):
    wp.save(weights(), tmp_path / f"a{suffix}")
    result = command(
        "convert", tmp_path / f"a{suffix}", tmp_path / f"b{suffix}", "--scheduler", client.scheduler.address
    )
    assert result.exit_code == 0
    assert wp.diff(tmp_path / f"b{suffix}", weights()).ok


def test_a_source_that_workers_cannot_open_is_refused(client, tmp_path):
    np.savez_compressed(tmp_path / "a.npz", w=np.ones(1 << 20))
    with pytest.raises(wp.WeightportError, match="without a scheduler"):
        wp.convert(tmp_path / "a.npz", tmp_path / "out", scheduler=client)


def test_a_workers_error_arrives_as_ours(client, tmp_path):
    wp.save({**weights(), "w5": np.full((20, 30), 1e9, np.float32)}, tmp_path / "a.safetensors")
    with pytest.raises(wp.CastError, match=r"layer\.5\.kernel"):
        wp.convert(tmp_path / "a.safetensors", tmp_path / "out", scheduler=client, **OPTIONS)
    assert not os.listdir(tmp_path / "out")


def test_a_worker_killed_midway_costs_only_its_shard(client, source, tmp_path):
    log, fuse = tmp_path / "log", tmp_path / "fuse"

    def die_on_the_third_shard():
        from weightport.transfer import outputs

        write_file = outputs.write_file

        def logged(layout, path):
            write_file(layout, path)
            with log.open("a") as file:
                file.write("x")
            if log.stat().st_size >= 3:
                try:
                    fuse.touch(exist_ok=False)
                except FileExistsError:
                    return
                os.kill(os.getpid(), signal.SIGKILL)

        outputs.write_file = logged

    wp.convert(source, tmp_path / "local", **OPTIONS)
    client.run(die_on_the_third_shard)
    wp.convert(source, tmp_path / "out", scheduler=client, **OPTIONS)
    assert fuse.exists()
    assert log.stat().st_size <= 7
    assert contents(tmp_path / "out") == contents(tmp_path / "local")
