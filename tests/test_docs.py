"""Every Python example in the manual runs, and every link in it leads somewhere."""

import re
import sys
from pathlib import Path
from types import ModuleType

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def examples(page):
    """Each block's code, preceded by as many empty lines as make a traceback cite the page's own line."""
    text = page.read_text()
    blocks = re.finditer(r"(<!-- not run: .*-->\n)?```python\n((?s:.*?))```", text)
    return ["\n" * text.count("\n", 0, block.start(2)) + block[2] for block in blocks if not block[1]]


def cases(pages):
    return [
        pytest.param(
            page, id=str(page.relative_to(ROOT)), marks=[pytest.mark.hub] * ("hf://" in "".join(examples(page)))
        )
        for page in pages
    ]


@pytest.mark.parametrize("page", cases(filter(examples, PAGES)))
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "example", module := ModuleType("example"))
    for code in examples(page):
        exec(compile(code, str(page), "exec"), vars(module))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files(page):
    prose = re.sub(r"(?s)```.*?```|`.*?`", "", page.read_text())
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_reference_has_every_public_name_and_option():
    import weightport
    from weightport.cli.main import cli

    api, commands = ((ROOT / "docs" / name).read_text() for name in ("api.md", "commands.md"))
    assert [name for name in weightport.__all__ if name not in api or not getattr(weightport, name)] == []
    context = cli.context_class(cli)
    options = {param.opts[-1] for name in cli.commands for param in cli.resolve_command(context, [name])[1].params}
    assert [option for option in options if option.startswith("--") and option not in commands] == []


def test_type_checkers_see_every_public_name():
    import weightport

    stub = Path(weightport.__file__).with_suffix(".pyi").read_text()
    assert sorted(re.findall(r" as (\w+)", stub)) == sorted(weightport.__all__)


def test_the_readme_shows_what_its_example_prints(capsys):
    namespace, printed = {"__name__": __name__}, set()
    for code in examples(ROOT / "README.md"):
        exec(code, namespace)
        printed.add(capsys.readouterr().out.strip())
    assert printed == set(re.findall(r"(?s)```(?:text|yaml)\n(.*?)\n```", (ROOT / "README.md").read_text()))
