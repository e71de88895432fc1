import json
import os
import pty
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import weightport as wp

PROGRAM = [sys.executable, "-m", "weightport"]
ARRAYS = {f"h.{i}.weight": np.full((2, 3), i, np.float32) for i in range(12)} | {"steps": np.arange(4)}
RECIPE = """
params: {factor: {default: 1}}
rules:
  - from: h.{i}.weight
    to: layer_{i}.kernel
    ops: [transpose, scale: factor]
otherwise: keep
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    wp.save(ARRAYS, "a.safetensors")
    (tmp_path / "r.yaml").write_text(RECIPE)


def test_inspect_folds_layers_and_totals_by_dtype(command):
    lines = [" ".join(line.split()) for line in command("inspect", "a.safetensors").output.splitlines()]
    assert "h.{0..11}.weight float32 [2, 3] x12" in lines
    assert "float32: 12 tensors, 72 values, 288 B" in lines
    assert "h.10.weight" in command("inspect", "a.safetensors", "--all").output


def test_inspect_as_json(command):
    wp.save({"w": np.ones((2, 3), np.float16), "config": {"lr": float("inf"), "betas": (1, 2)}}, "b.safetensors")
    found = json.loads(command("inspect", "b.safetensors", "--json").output, parse_constant=pytest.fail)
    assert (found["format"], found["tensors"]) == ("safetensors", [{"name": "w", "shape": [2, 3], "dtype": "float16"}])
    assert found["totals"] == {"float16": {"tensors": 1, "values": 6, "bytes": 12}}
    assert found["extras"] == {"config": {"lr": "inf", "betas": [1, 2]}}


def test_names_cannot_steer_the_terminal(command):
    name = "w\x1b]0;title\x07\nforged line"
    wp.save({name: np.float32([np.nan, 1e9]), f"{name}!": name}, "b.safetensors", metadata={name: name})
    for words in (
        ["inspect"],
        ["verify"],
        ["diff", "a.safetensors"],
        ["convert", "--recipe", "r.yaml", "a.safetensors"],
    ):
        output = command(*words, "b.safetensors").output
        assert not {"\x1b", "\x07"} & set(output)
        assert "\nforged" not in output


def test_convert_through_a_recipe_and_back(command):
    assert command("convert", "a.safetensors", "b.npz", "--recipe", "r.yaml", "--set", "factor=2").exit_code == 0
    assert np.load("b.npz")["layer_5.kernel"].tolist() == [[10, 10]] * 3
    assert command("diff", "a.safetensors", "b.npz").exit_code == 1
    assert command("diff", "a.safetensors", "b.npz", "--recipe", "r.yaml", "--set", "factor=2").exit_code == 0
    assert command("diff", "b.npz", "a.safetensors", "--recipe", "r.yaml", "--inverse").exit_code == 0
    assert command("convert", "b.npz", "back", "--recipe", "r.yaml", "--inverse").exit_code == 0
    assert command("diff", "a.safetensors", "back").output == "All 13 tensors agree.\n"


def test_a_dry_run_prints_the_plan_and_writes_nothing(command):
    output = command("convert", "a.safetensors", "b", "--recipe", "r.yaml", "--dtype", "bf16", "--dry-run").output
    assert "layer_{0..11}.kernel  bfloat16 [3, 2]" in output
    assert "transpose" in output
    assert sorted(os.listdir()) == ["a.safetensors", "r.yaml"]


def test_convert_needs_force_to_replace(command):
    words = "convert", "a.safetensors", "a.safetensors", "--subtree", "h", "--dtype", "bf16"
    assert (command(*words).exit_code, len(wp.open("a.safetensors"))) == (2, 13)
    assert (command(*words, "--force").exit_code, wp.open("a.safetensors")["3.weight"].dtype.name) == (0, "bfloat16")


def test_diff_and_verify_as_json(command):
    wp.save(ARRAYS | {"steps": np.float32([0, 1, 2, np.nan])}, "b.npz")
    differences = json.loads(command("diff", "a.safetensors", "b.npz", "--json").output)["differences"]
    sides = {"a": {"shape": [4], "dtype": "int64"}, "b": {"shape": [4], "dtype": "float32"}}
    assert differences == [{"name": "steps", "kind": "dtype", **sides, "count": 1, "max_error": "inf"}]
    verified = json.loads(command("verify", "b.npz", "--json").output)
    assert (verified["ok"], verified["nan"], verified["infinite"]) == (False, {"steps": 1}, {})


def test_verify_exits_0_1_or_2(command, tmp_path):
    wp.save({"w": np.float32([np.inf])}, "b.safetensors")
    (tmp_path / "c").write_bytes((tmp_path / "a.safetensors").read_bytes()[:-1] + b"\x01")
    assert [command("verify", name).exit_code for name in ("a.safetensors", "b.safetensors", "c")] == [0, 1, 2]
    assert command("verify", "c", "--no-verify").exit_code == 0


@pytest.mark.parametrize(
    "words", [["inspect", "nothing"], ["verify", "r.yaml"], ["convert", "a.safetensors", "r.yaml/b"]]
)
def test_an_error_is_one_line_and_status_2(words):
    done = subprocess.run([*PROGRAM, *words], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert words[-1] in done.stderr


def test_help_imports_no_array_library():
    done = subprocess.run([sys.executable, "-X", "importtime", *PROGRAM[1:], "--help"], capture_output=True, text=True)
    assert "convert" in done.stdout
    assert "numpy" not in done.stderr


@pytest.mark.parametrize(
    ("line", "offered"),
    [
        ("co", "plain,convert plain,compare"),
        ("convert --dr", "plain,--dry-run"),
        ("inspect a.", "file,a."),
        ("convert a b --recipe wh", "plain,whisper-mlx"),
        ("convert a b --recipe ./r", "file,./r"),
    ],
)
def test_shell_completion(command, monkeypatch, line, offered):
    monkeypatch.setenv("_CLI_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", f"weightport {line}")
    monkeypatch.setenv("COMP_CWORD", str(len(line.split())))
    assert command().output.split() == offered.split()


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_an_unforeseen_failure_is_not_taken_for_a_difference():
    with open("/dev/full", "w") as full:
        done = subprocess.run([*PROGRAM, "verify", "a.safetensors"], stdout=full, stderr=subprocess.PIPE)
    assert (done.returncode, b"No space left" in done.stderr) == (2, True)


def test_names_that_the_terminal_cannot_encode_are_spelt_out():
    wp.save({"\u6743\u91cd": np.ones(1)}, "b.npz")
    output = subprocess.check_output([*PROGRAM, "inspect", "b.npz"], env=os.environ | {"PYTHONIOENCODING": "cp1252"})
    assert rb"\u6743\u91cd" in output


def test_a_closed_pipe_is_quiet_and_is_not_taken_for_a_difference():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*PROGRAM, "inspect", "a.safetensors"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")


def test_a_terminal_gets_a_progress_bar():
    screen, terminal = pty.openpty()
    subprocess.run([*PROGRAM, "convert", "a.safetensors", "b"], stderr=terminal, env=os.environ | {"TERM": "xterm"})
    assert b"320/320 bytes" in os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)


@pytest.mark.parametrize("interrupt", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_leaves_the_old_output_and_no_litter(tmp_path, interrupt):
    size = 1 << 32
    header = json.dumps({"w": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    (tmp_path / "huge").write_bytes(len(header).to_bytes(8, "little") + header)
    os.truncate("huge", 8 + len(header) + size)
    with subprocess.Popen([*PROGRAM, "convert", "huge", "a.safetensors", "--force"], stderr=subprocess.PIPE) as process:
        while process.poll() is None and not list(tmp_path.glob(".*/.part-*")):
            time.sleep(0.005)
        process.send_signal(interrupt)
        assert (process.wait(), process.stderr.read()) == (130, b"Interrupted.\n")
    assert sorted(os.listdir()) == ["a.safetensors", "huge", "r.yaml"]
    assert wp.diff("a.safetensors", ARRAYS).ok
