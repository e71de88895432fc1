import json
import re
import subprocess
import sys

import jsonschema
import pytest
from ruamel.yaml import YAML

import weightport as wp
from tests.recipes.helpers import named, recipe, rules
from weightport.recipes import as_recipe
from weightport.recipes.recipe import builtin_recipes
from weightport.recipes.record import Step

TEXT = """\
# Größe: a remark at the top.
version: 1
rules:
  - from: "{x}.w"  # Beside a key.
    to: "{x}.kernel"
    ops: [transpose, scale: 5e-1]
    guessed: true
  # Between rules.
  - {drop: mask, optional: true}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_is_saved_as_it_was_written(tmp_path, encoding, newline):
    (tmp_path / "in.txt").write_text(TEXT, encoding, newline=newline)
    wp.Recipe.open(tmp_path / "in.txt").save(tmp_path / "out.yaml")
    assert (tmp_path / "out.yaml").read_text("utf-8") == TEXT


def test_accepting_and_inverting_keep_the_comments():
    changed = recipe(TEXT).accept().inverse()
    assert re.findall("#.*", changed.text) == re.findall("#.*", TEXT)
    reopened = recipe(changed.text)
    assert not reopened.guessed
    assert list(reopened.plan(recipe(TEXT).plan(named("a.w")).checkpoint).checkpoint) == ["a.w"]


def test_a_chain_is_one_file_of_several_documents():
    chain = as_recipe([recipe("---\nrules: [{from: a, to: b}]  # One."), {"rules": [{"from": "b", "to": "c"}]}])
    reopened = recipe(chain.text)
    assert list(reopened.plan(named("a")).checkpoint) == ["c"]
    assert list(recipe(reopened.inverse().text).plan(named("c")).checkpoint) == ["a"]
    assert "# One." in reopened.inverse().text


@pytest.mark.parametrize("between", ["---\n", "---\n---\n", "...\n--- # Two.\n", "...\n"])
def test_documents_are_told_apart_however_they_are_separated(between):
    chain = recipe(f"rules:\n  - {{from: a, to: b}}\n{between}rules: [{{from: b, to: c}}]\n")
    assert list(recipe(chain.inverse().text).plan(named("c")).checkpoint) == ["a"]


def test_an_edit_clears_the_mark_of_a_guess(tmp_path):
    inferred = rules(
        {"from": "{x}.w", "to": "{x}.k", "ops": ["transpose"], "guessed": True, "comment": "Square.\nrules: []"},
        {"from": "0.10", "to": "true", "guessed": True},
    )
    assert "  # Square.\n  # rules: []\n" in inferred.text
    assert [rule.index for rule in recipe(inferred.text.replace("Square", "Hm")).guessed] == [0, 1]
    assert [rule.index for rule in recipe(inferred.text.replace("[transpose]", "[]")).guessed] == [1]
    assert [rule.index for rule in wp.Recipe.from_data(inferred.data).guessed] == [0, 1]
    assert "guessed" not in inferred.accept().text

    with pytest.raises(wp.RecipeError, match=r"(?s)2 of the recipe's rules are guesses.*--accept-guesses"):
        inferred.plan(named("a.w", "0.10")).require_accepted()
    recipe(inferred.accept().text).plan(named("a.w", "0.10")).require_accepted()


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}]\n" for i in range(60))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [*a{i}, *a{i}]}}\n" for i in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rules:\n  - from: {path...}.weight\n", "line 2: not valid YAML.*in quotes"),
        ("rules:\n  - from: a\n    to: {name}\n", "line 3: `to` is wrong.*in quotes"),
        ("rules:\n  - {from: a.{i}.w, to: b}\n", "line 2: not valid YAML.*in quotes"),
        ("rules:\n  - from: a\n    to: 0.10\n", "line 3: .*reads this name as a number"),
        ("rules:\n  - from: [a, 1]\n", "line 2: .*reads this name as a number"),
        ("rules:\n  - from: a\n    to:\n", "line 3: `to` is wrong"),
        ("replace: {0: first}\n", "line 1: .*as a number"),
        ("rules:\n  - from: a\n    from: b\n", "line 3: .*duplicate key"),
        ("rules:\n  - from: a\n    op: [transpose]\n", "line 3: unknown key 'op'. Did you mean 'ops'"),
        ("rules:\n  - from: a\n    ops: 3\n", "line 3: `ops` is wrong"),
        ("rules:\n  - from: a\n    ops: [squeeze: 0]\n", "line 2: .*Write `rearrange: 1 ... -> ...`"),
        ("rules:\n  - a.weight: b.kernel\n", "line 2: .*Each rule is a list item"),
        ("rules:\n  - {from: a, optional: yes}\n", "line 2: .*true or false"),
        ("rules:\n  - drop: *.bias\n", "line 2: .*no wildcard"),
        ("rules:\n  - drop: a.{...}\n", "line 2: .*Braces hold a capture"),
        ("params:\n  heads: {confg: n}\n", "line 2: unknown key 'confg'"),
        ("params:\n  shape: 1\n", "line 2: a param cannot be named 'shape'"),
        ("otherwise: skip\n", "line 1: `otherwise` is wrong"),
        ("rules: []\nversion: 2\nnew_key: 1\n", "line 2: .*version 1, not 2"),
        ("rules: !!python/object/apply:os.getcwd []\n", "line 1: not valid YAML"),
        ("# Nothing.\n", "is empty"),
        ("<html></html>", "not a recipe"),
        ("rules: []\0", "not valid YAML"),
        ("version: " + "9" * 5000, "not valid YAML"),
        ("rules: " + "[" * 200, "not valid YAML"),
        ("rules: &a [*a]\n", "aliases"),
        (BOMB, "aliases"),
        (MERGES, "aliases"),
    ],
    ids=lambda text: repr(text[:30]),
)
def test_mistakes_in_a_file_are_explained(text, message):
    with pytest.raises(wp.RecipeError, match=f"^test.yaml.*{message}"):
        recipe(text)


def test_what_is_no_recipe_file(tmp_path):
    (tmp_path / "big.yaml").write_bytes(b"#" * 1_000_001)
    (tmp_path / "binary.yaml").write_bytes(b"PK\x03\x04\xff\xfe")
    for source, message in [
        ("flaxbret", "Did you mean 'flaxbert'"),
        (tmp_path, "Cannot read"),
        (tmp_path / "big.yaml", "larger than"),
        (tmp_path / "binary.yaml", "not UTF-8"),
        (3, "not a recipe"),
    ]:
        with pytest.raises(wp.WeightportError, match=message):
            as_recipe(source)


def test_the_command_lists_prints_and_checks(command, tmp_path):
    assert [line.split()[0] for line in command("recipes").output.splitlines()] == list(builtin_recipes())
    assert command("recipes", "FlaxBERT").output == builtin_recipes()["flaxbert"].read_text()
    (tmp_path / "bad.yaml").write_text("rules: [{form: a}]")
    result = command("recipes", tmp_path / "bad.yaml")
    assert (result.exit_code, "Did you mean 'from'" in result.output) == (2, True)


def test_the_schema_takes_the_builtins_and_refuses_mistakes(command):
    schema = json.loads(command("recipes", "--schema").output)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for path in builtin_recipes().values():
        for document in YAML(typ="safe").load_all(path):
            validator.validate(document)
    validator.validate({"rules": [{"ops": [{"split": [2, 1]}, {"stack": "i"}, {"flip": {"dim": 0, "only": 1}}]}]})
    for rule in [{"form": "a"}, {"ops": ["tranpose"]}, {"ops": ["cast"]}, {"ops": [{"concat": {"axes": 0}}]}]:
        assert not validator.is_valid({"rules": [rule]})


def test_a_plain_recipe_imports_nothing_heavy():
    code = (
        "import sys, weightport as wp; wp.Recipe.from_text('rules: [{from: a, ops: [transpose]}]');"
        "print(*{'einops', 'ml_dtypes', 'rich', 'torch', 'fsspec', 'difflib'} & set(sys.modules))"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


RELEASED_DIGESTS = {
    "flaxbert": ["xec1a9afd25df647f"],
    "flaxbert-finetune": ["x9e46268ba5f32643"],
    "gencast": ["xdfeec6c6cf9e8743"],
    "gencast-torch": ["xffc3f46fdbcb6866"],
    "gpt2-mlx": ["xda7ff5430b3f13ed"],
    "llama-meta": ["xf046c7200e0d8940"],
    "llama-scan": ["xae5ce9342ae64054"],
    "osf-burn": ["xbb5f5df7f89159ad", "x2ec7e2f28941d047"],
    "sam3-mlx": ["x415328a3bfcd8c50"],
    "tribev2-burn": ["x9941411a40b5535c", "x2ec7e2f28941d047"],
    "vit-flax": ["x766ca1e97d557f2c"],
    "whisper-mlx": ["x5418f4eef40905cb"],
}


@pytest.mark.parametrize(("name", "digests"), RELEASED_DIGESTS.items())
def test_a_builtin_knows_the_outputs_of_its_released_editions(name, digests):
    for stage, digest in zip(wp.Recipe.open(name).stages, digests, strict=True):
        assert stage.made(Step(name, digest))
