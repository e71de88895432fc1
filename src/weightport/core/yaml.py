"""Plain data from and to YAML 1.2, for recipes and configs. ruamel is imported on use, since that takes long."""

import io
import re
from typing import Any

from weightport.core.limits import MAX_DEPTH

MAX_NODES = 200_000

_MIN_CHARACTERS = 4_000_000
_NO_BREAK_SPACE = re.compile(r"^ *(?:-|[\w.-]+:)?\xa0", re.MULTILINE)
# YAML 1.1, which PyYAML reads, takes some of these for booleans and numbers.
_RISKY_TEXT = re.compile(r"(?i)(y|n|yes|no|on|off)\Z|[-+.]?[0-9]")


class YamlError(ValueError):
    """`line` counts from 1, and is None if the problem has no place."""

    def __init__(self, problem: str, line: int | None = None) -> None:
        super().__init__(problem if line is None else f"{problem} (line {line})")
        self.problem, self.line = problem, line


def read_documents(text: str) -> list[tuple[Any, Any]]:
    """The data of each document that is not empty, with ruamel's node, which knows the lines."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import MarkedYAMLError, YAMLError

    if pasted := _NO_BREAK_SPACE.search(text):  # YAML would take it for a part of the key, and lose the nesting.
        raise YamlError("a no-break space stands for a plain one", text.count("\n", 0, pasted.end()) + 1)
    yaml = YAML(typ="safe", pure=True)
    yaml.max_depth = MAX_DEPTH
    try:
        nodes = [node for node in yaml.compose_all(io.StringIO(text)) if node.value != ""]
        if _is_too_large(nodes, max(len(text), _MIN_CHARACTERS)):
            raise ValueError(f"it is too large, or has over {MAX_NODES:,} values, once its aliases are spelt out")
        return [(yaml.constructor.construct_document(node), node) for node in nodes]
    except MarkedYAMLError as error:
        mark, opened = error.problem_mark, error.context_mark
        context = f"{error.context} from line {opened.line + 1}, " if error.context and opened else ""
        raise YamlError(f"{context}{error.problem}"[:300], mark and mark.line + 1) from error
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError, RecursionError) as error:
        raise YamlError(str(error).partition("\n")[0].rstrip(".")) from error


def _is_too_large(nodes: list[Any], max_characters: int) -> bool:
    """Count as if aliases were spelt out: a few lines of them can stand for billions."""
    waiting, characters = list(nodes), 0
    for _ in range(MAX_NODES):
        if not waiting or characters > max_characters:
            break
        node = waiting.pop()
        characters += len(node.value)
        if node.id != "scalar":
            waiting += node.value if node.id == "sequence" else [part for pair in node.value for part in pair]
    return bool(waiting) or characters > max_characters


def write_document(data: Any) -> str:
    """Text that means the same in YAML 1.1 and 1.2."""
    from ruamel.yaml import YAML
    from ruamel.yaml.representer import SafeRepresenter

    class Representer(SafeRepresenter):
        """A subclass keeps these changes from other users of ruamel."""

    Representer.add_representer(str, _text_node)
    Representer.add_representer(float, _float_node)
    yaml = YAML(typ="safe", pure=True)
    yaml.Representer = Representer
    yaml.default_flow_style = False
    yaml.width = 1 << 30  # A folded key cannot be read back.
    yaml.allow_unicode = False  # Unescaped, some characters are read back as line breaks.
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.dump(data, text := io.StringIO())
    return text.getvalue()


def _text_node(representer: Any, text: str) -> Any:
    return representer.represent_scalar("tag:yaml.org,2002:str", text, style='"' if _RISKY_TEXT.match(text) else None)


def _float_node(representer: Any, number: float) -> Any:
    node = representer.represent_float(number)
    if "." not in node.value:  # YAML 1.1 takes 1e-05 for text.
        node.value = node.value.replace("e", ".0e")
    return node
