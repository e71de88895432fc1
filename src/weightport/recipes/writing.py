"""Recipes as YAML text. Text that was read comes back as it was, comments and all."""

import io
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedMap, CommentedSeq

from weightport.core.errors import RecipeError
from weightport.core.names import printable
from weightport.recipes.ops import OPS, Op
from weightport.recipes.spec import VERSION
from weightport.recipes.stages import Stage


def stage_text(stage: Stage) -> str:
    text = stage.document.text
    if text is None:
        return _fresh_text(stage.data)
    stale = [rule.index for rule in stage.rules if stage.spec.rules[rule.index].guessed and not rule.guessed]
    if stage.inverted == stage.spec.inverse and not stale:
        return text if text.endswith("\n") else f"{text}\n"
    tree = _yaml().load(text)
    if stage.inverted != stage.spec.inverse:
        tree.insert(int("version" in tree), "inverse", stage.inverted)
    for index in stale:
        tree["rules"][index]["guessed"] = False  # Deleting the key would take the comments after it along.
    return _dumped(tree)


def _fresh_text(data: dict[str, Any]) -> str:
    head = {key: value for key, value in data.items() if key not in ("rules", "otherwise", "comment")}
    text = _commented(data.get("comment", ""), "") + _dumped(_styled({"version": VERSION, **head}))
    if data["rules"]:
        text += "rules:\n"
    for rule in data["rules"]:
        keys = {key: value for key, value in rule.items() if key != "comment"}
        text += _commented(rule.get("comment", ""), "  ") + _dumped([_styled(keys)])
    return text + (f"otherwise: {data['otherwise']}\n" if "otherwise" in data else "")


def _commented(comment: str, indent: str) -> str:
    return "".join(f"{indent}# {printable(line)}".rstrip() + "\n" for line in comment.splitlines())


def _styled(value: Any, depth: int = 0) -> Any:
    """Plain data, set out as a person would: ops one a line, and their arguments on that line."""
    if isinstance(value, Op):
        if OPS.get(value.name) is not type(value):
            raise RecipeError(f"The op `{value}` cannot be saved, since files cannot name it. Call Op.register on it.")
        value = value.written()
    styled: Any
    if isinstance(value, Mapping):
        styled = CommentedMap({key: _styled(child, depth + 1) for key, child in value.items()})
        inline = depth > 2
    elif isinstance(value, list | tuple):
        styled = CommentedSeq(_styled(child, depth + 1) for child in value)
        inline = depth > 1 or all(isinstance(child, str) and "{" not in child for child in value)
    else:
        return value
    if inline:
        styled.fa.set_flow_style()
    return styled


def _yaml() -> YAML:
    yaml = YAML()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.preserve_quotes, yaml.width = True, 1 << 20
    return yaml


def _dumped(tree: Any) -> str:
    stream = io.StringIO()
    _yaml().dump(tree, stream)
    return stream.getvalue()
