import dataclasses
import enum
import json
import math
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from ruamel.yaml import YAML

import weightport as wp
from weightport.core.configs import format_config, parse_config, plain_config

CONFIG = {"model": {"width": 8, "name": "café"}, "rate": 1e-4, "betas": [0.9, 0.999], "most": math.inf}
TEXTS = {
    "json": '{\n"model": {"width": 8, "name": "café"},\n"rate": 1e-4,\n"betas": [0.9, 0.999], "most": 1e999}\n',
    "yaml": "# A run.\nmodel:\n  width: 8\n  name: café\nrate: 1e-4\nbetas: [0.9, 0.999]\nmost: .inf\n",
    "toml": '# A run.\nrate = 1e-4\nbetas = [0.9, 0.999]\nmost = inf\n[model]\nwidth = 8\nname = "café"\n',
}


def written(folder, name, text):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder / name


@pytest.mark.parametrize("syntax", TEXTS)
@pytest.mark.parametrize("suffix", [".json", ".YAML", ".toml", ".txt", ""])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_content_decides_whatever_the_suffix_encoding_and_line_ends(tmp_path, syntax, suffix, encoding):
    text = TEXTS[syntax]
    assert wp.load_config(written(tmp_path, f"run{suffix}", text.replace("\n", "\r\n").encode(encoding))) == CONFIG


@pytest.mark.parametrize("syntax", TEXTS)
def test_saved_configs_come_back(tmp_path, syntax):
    config = {**CONFIG, "least": -math.inf, "words": ["Infinity", "1e-4", "no", "null", "09", "2020-01-01"]}
    wp.save_config(config, path := tmp_path / "new" / f"run.{syntax}")
    assert wp.load_config(path) == config
    assert [entry.name for entry in path.parent.iterdir()] == [path.name]


def test_infinity_is_written_as_valid_json(tmp_path):
    wp.save_config(CONFIG, tmp_path / "run.json")
    assert json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail) == CONFIG


values = st.recursive(
    st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@pytest.mark.parametrize("syntax", TEXTS)
@given(config=st.dictionaries(st.text(), values, max_size=4))
def test_any_config_round_trips(syntax, config):
    assert parse_config(format_config(config, syntax.upper(), "run"), f".{syntax}", "run") == config


@pytest.mark.parametrize(
    ("name", "text", "line"),
    [
        ("run.json", '{"a": 1,\n"b": }', 2),
        ("run.json", '{"a": 1,\n"b": 2,\n"c"}', 3),
        ("run.yaml", "a: 1\nb: [1, 2\nc: 3\n", 2),
        ("run.yaml", "a: 1\nb: 2\na: 3\n", 3),
        ("run.yaml", "a:\n\tb: 2\n", 2),
        ("run.toml", "a = 1\n\nb = = 2\n", 3),
        ("run.toml", "a = 1\nb = [1,", 2),
        ("run.yaml", b"a: 1\nb: caf\xe9\n", 2),
    ],
)
def test_a_syntax_error_gives_file_and_line(tmp_path, name, text, line):
    with pytest.raises(wp.ConfigError, match=rf"{name}.*line {line}\b"):
        wp.load_config(written(tmp_path, name, text))


def test_python_tags_run_nothing(tmp_path):
    text = f"a: !!python/object/apply:os.mkdir [{str(tmp_path / 'made')!r}]\n"
    with pytest.raises(wp.ConfigError, match=r"python/object.*line 1"):
        wp.load_config(written(tmp_path, "run.yaml", text))
    assert not (tmp_path / "made").exists()


ALIASES = "a0: &a0 [1]\n" + "".join(f"a{i + 1}: &a{i + 1} [{', '.join([f'*a{i}'] * 9)}]\n" for i in range(12))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": 1, "a": 2}', "'a' appears twice"),
        ("\n", "is empty"),
        ("- 1\n- 2\n", "holds a list"),
        ("a: &a [*a]\n", "aliases"),
        ("a: " + "[" * 600, "not valid YAML"),
        (ALIASES, "over 200,000 values"),
    ],
    ids=["duplicate", "empty", "list", "cycle", "deep", "aliases"],
)
def test_what_is_no_config_is_refused(tmp_path, text, message):
    with pytest.raises(wp.ConfigError, match=message):
        wp.load_config(written(tmp_path, "run.cfg", text))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(wp.NotFoundError, match=r"absent\.yaml"):
        wp.load_config(tmp_path / "absent.yaml")


def test_paths_start_at_the_root_and_not_at_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    data = {"a_dir": "x/../stats", "b_dir": "~/era5", "c_dir": "gs://bucket/x", "d_dir": None, "e_dir": ["p"], "n": "x"}
    wp.save_config({"data": data}, "configs/run.yaml")
    root = tmp_path / "project"
    assert wp.load_config("configs/run.yaml", paths="data.*_dir", root=root)["data"] == data | {
        "a_dir": str(root / "stats"),
        "b_dir": str(tmp_path / "home" / "era5"),
        "e_dir": [str(root / "p")],
    }
    assert wp.load_config("configs/run.yaml", paths=["data.n"])["data"]["n"] == str(tmp_path / "configs" / "x")
    with pytest.raises(wp.ConfigError, match=r"no key that matches 'data\.stats'"):
        wp.load_config("configs/run.yaml", paths=["data.stats"])
    with pytest.raises(wp.ConfigError, match="needs `paths`"):
        wp.load_config("configs/run.yaml", root=root)


def test_the_usual_config_objects_become_plain_data():
    class Mode(enum.Enum):
        FAST = "fast"

    @dataclasses.dataclass
    class Model:
        sizes: tuple
        mode: Mode

    config = Namespace(model=Model((1, 2), Mode.FAST), out=Path("a"), rate=np.float64(0.5), levels=np.arange(2))
    plain = plain_config(config)
    assert plain == {"model": {"sizes": (1, 2), "mode": "fast"}, "out": "a", "rate": 0.5, "levels": [0, 1]}
    assert type(plain["rate"]) is float


@pytest.mark.parametrize(
    ("config", "name", "message"),
    [
        ({"a": {"b": None}}, "run.toml", r"'a\.b' is None"),
        ({"a": {1: 1, "1": 2}}, "run.json", r"both 'a\.1'"),
        ({"a": [print]}, "run.yaml", r"'a\.0' is a builtin"),
        ({}, "run.ini", "choose the syntax"),
    ],
)
def test_a_refused_save_leaves_the_old_file(tmp_path, config, name, message):
    path = written(tmp_path, name, "old")
    with pytest.raises(wp.ConfigError, match=message):
        wp.save_config(config, path)
    assert path.read_text() == "old"


def test_written_yaml_means_the_same_to_pyyaml():
    config = {"no": "yes", "time": "1:30", "octal": "0o7", "small": 1e-5, "large": 1e20, "infinite": float("inf")}
    text = format_config(config, "YAML", "here")
    assert yaml.safe_load(text) == parse_config(text, ".yaml", "here") == config


def test_subclasses_of_scalars_are_written_as_plain_ones():
    config = YAML().load("rate: 1.50\nmask: 0x10\nnote: |\n  text\n")
    assert yaml.safe_load(format_config(config, "YAML", "here")) == {"rate": 1.5, "mask": 16, "note": "text\n"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(60)), "aliases"),
        ("model:\n\xa0\xa0width: 1\n", r"no-break space .*line 2"),
    ],
    ids=["merges", "pasted"],
)
def test_yaml_that_would_hang_or_lose_its_nesting_is_refused(text, message):
    with pytest.raises(wp.ConfigError, match=message):
        parse_config(text, ".yaml", "here")


def test_broken_unicode_is_refused():
    with pytest.raises(wp.ConfigError, match="cannot be written as TOML"):
        format_config({"name": "\ud800"}, "TOML", "here")
