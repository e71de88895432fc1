"""The summary, the JSON, the page and the command."""

import json
import os
import pickle
import shutil
import subprocess
from collections import OrderedDict
from html.parser import HTMLParser

import pytest
from click.testing import CliRunner
from torch import nn

import weightport as wp
from tests.comparison.models import Encoder, EncoderPort, compare, noise, randomized, text
from weightport.cli.main import cli

MARKUP = "<img src=x onerror=alert(1)>&amp;$chart\x1b[31m"


def model(epsilon, name="norm"):
    layers = OrderedDict(first=nn.Linear(8, 8), **{name: nn.LayerNorm(8, eps=epsilon)}, last=nn.Linear(8, 2))
    return randomized(nn.Sequential(layers))


@pytest.fixture
def wrong():
    return compare(model(1e-5), model(1e-3, MARKUP), noise(4, 8))


def test_assert_ok_raises_with_the_summary(wrong):
    with pytest.raises(AssertionError, match=r"Wrong epsilon: the port uses 0\.001 and the reference 1e-05"):
        wrong.assert_ok()


def test_the_summary_fits_on_a_screen_and_cannot_steer_it():
    reference = randomized(Encoder())
    port = EncoderPort(reference)
    port.blocks[1].attn.scale = 1
    port.register_parameter(MARKUP, nn.Parameter(noise(3)))
    lines = str(compare(reference, port, *text())).splitlines()
    assert lines[0] == "The port first differs in blocks.1.attn (Attention)."
    assert len(lines) <= 24
    assert all(len(line) <= 110 and line.isprintable() for line in lines)
    assert "weights only in the port  <img" in lines[-1]


def test_json(wrong):
    data = json.loads(wrong.json())
    assert (data["ok"], data["coverage"]) == (False, 1)
    assert (data["first"]["path"], data["first"]["kind"]) == (MARKUP, "epsilon")
    assert data["first"]["cause"] == wrong.first.cause
    assert [module["status"] for module in data["modules"]] == ["agrees", "first", "differs", "differs"]


def test_a_pass_says_what_precision_it_proves():
    full, half = (compare(model(1e-5), port, noise(4, 8)) for port in (model(1e-5), model(1e-5).bfloat16()))
    assert (full.precision, half.precision) == ("float32", "bfloat16")
    assert full.resolution < 2e-5 < 2e-2 < half.resolution
    assert str(full).startswith("The port matches the reference.")
    assert str(half).startswith("The port matches the reference, as far as bfloat16 can show.")


def test_a_comparison_can_be_sent_to_another_process(wrong):
    assert pickle.loads(pickle.dumps(wrong)).first.cause.kind == "epsilon"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes).get("class")))

    def handle_data(self, data):
        self.text += data


def check(page):
    assert page.elements.count(("circle", "first")) == page.elements.count(("details", "first")) == 1
    assert sum(tag == "circle" for tag, _ in page.elements) == 4
    assert not {"img", "script", "link"} & {tag for tag, _ in page.elements}
    assert r"first divergence: <img src=x onerror=alert(1)>&amp;$chart\x1b[31m" in page.text


def test_names_stay_text_in_the_page(wrong, tmp_path):
    check(Page(wrong.html(tmp_path / "new" / "page.html").read_text()))


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on PATH")
def test_the_page_in_a_browser(wrong, tmp_path):
    quiet = "gpu quic background-networking component-update sync"
    flags = [f"--disable-{feature}" for feature in quiet.split()] + [f"--user-data-dir={tmp_path / 'profile'}"]
    flags += ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [
        "chromium",
        "--headless",
        "--no-first-run",
        *flags,
        "--dump-dom",
        wrong.html(tmp_path / "a.html").as_uri(),
    ]
    check(Page(subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout))


def test_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, epsilon in (("reference", 1e-5), ("right", 1e-5), ("wrong", 1e-3)):
        wp.trace(model(epsilon), lambda model: model(noise(4, 8))).save(f"{name}.trace")
    wp.save(model(1e-5), "weights.safetensors")

    def run(*words):
        result = CliRunner().invoke(cli, ["compare", "reference.trace", *words])
        return result.exit_code, result.output

    assert run("right.trace")[0] == 0
    status, output = run("wrong.trace", "--html", "page.html")
    assert status == 1
    assert output.startswith("The port first differs in norm (LayerNorm).")
    assert "Wrong epsilon" in (tmp_path / "page.html").read_text()
    assert json.loads(run("wrong.trace", "--json")[1])["first"]["kind"] == "epsilon"
    status, output = run("weights.safetensors")
    assert status == 2
    assert "is not a trace" in output
    assert run("absent.trace")[0] == 2
