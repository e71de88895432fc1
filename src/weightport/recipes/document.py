"""A recipe as it was written: plain data, with the YAML text and line numbers if it came from a file."""

import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import msgspec

from weightport.core.errors import RecipeError
from weightport.core.yaml import YamlError, read_documents
from weightport.recipes.messages import choices
from weightport.recipes.ops import Op
from weightport.recipes.spec import VERSION, ParamSpec, RecipeSpec, RuleSpec, Value
from weightport.storage.checksums import xxh3

MAX_BYTES = 1_000_000

_MARKER = re.compile(r"^---[ \t]*\n?", re.MULTILINE)
_QUOTE_BRACES = 'YAML reads a bare { as a mapping, so put the pattern in quotes: "{path...}.weight".'
_RULE_FORM = "Each rule is a list item such as `- {from: old.name, to: new.name}`."
# By what "key: problem" holds.
_HINTS = {
    "^otherwise:": "Write error, keep or drop.",
    "^rules:": _RULE_FORM,
    "^to: .*`null`$": "To leave tensors out, write `drop` in place of `from`.",
    "Expected `bool": "Write true or false.",
    "Expected `str.*`object`$": _QUOTE_BRACES,
    "Expected `str.*`(int|float)`$": 'YAML reads this name as a number, so put it in quotes: "0.1".',
    "Expected `str.*(?<!`null`)$": "Put a name that is not plain text in quotes.",
}
# By what a line holds that is not valid YAML.
_LINE_HINTS = {
    "\t": "Use spaces, not tabs.",
    r" \*\.": "A pattern has no wildcard *: {x} stands for one segment, and {x...} for several.",
    r"\{[^{}:]*(:[0-9d]+)?\}": _QUOTE_BRACES,
}
_KEYS = {"rules": RuleSpec, "params": ParamSpec}
_MAY_BE_BLANK = ("description", "comment", "params", "strip", "replace", "rules", "metadata", "ops")


class Document(msgspec.Struct, frozen=True):
    data: Any
    origin: str
    text: str | None = None
    node: Any = None

    def cite(self, *path: str | int) -> str:
        """The place of a key, for messages."""
        if self.node is None:
            return f"{self.origin}, rule {int(path[1]) + 1}" if path[:1] == ("rules",) and path[1:] else self.origin
        node = place = self.node
        for key in path:
            children = {str(i): (item, item) for i, item in enumerate(node.value)} if node.id == "sequence" else {}
            if node.id == "mapping":
                children = {str(name.value): (name, value) for name, value in node.value}
            place, node = children.get(str(key), (place, node))
        return f"{self.origin}, line {place.start_mark.line + 1}"

    def rule_places(self) -> list[str]:
        nodes = [] if self.node is None else [value for name, value in self.node.value if name.value == "rules"]
        if nodes:
            return [f"{self.origin}, line {rule.start_mark.line + 1}" for rule in nodes[0].value]
        return [self.cite("rules", index) for index in range(len(self.data.get("rules", ())))]

    def validate(self) -> RecipeSpec:
        if not isinstance(self.data, Mapping):
            raise RecipeError(f"{self.origin} is not a recipe: it should be a mapping with the key `rules`.")
        version = self.data.get("version", VERSION)
        if isinstance(version, int) and version != VERSION:
            raise RecipeError(
                f"{self.cite('version')}: this weightport reads recipes of version {VERSION}, not {version}. "
                "Upgrade it if the recipe is newer."
            )
        try:
            return msgspec.convert(self.data, RecipeSpec)
        except msgspec.ValidationError as error:
            raise self._explained(str(error)) from error

    def _explained(self, complaint: str) -> RecipeError:
        problem, _, place = complaint.partition(" - at ")
        path = re.findall(r"\w+", place.partition("$")[2])
        if path[:1] == ["params"] and isinstance(params := self.data["params"], Mapping):
            # msgspec does not say under which key of a mapping it failed.
            path[1:1] = [name for name, spec in params.items() if not _is_param(spec)][:1]
        if unknown := re.match(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
            known = (_KEYS[path[0]] if path else RecipeSpec).__struct_encode_fields__
            advice = _RULE_FORM if path[:1] == ["rules"] and "." in unknown[1] else choices(unknown[1], known)
            return RecipeError(f"{self.cite(*path, unknown[1])}: unknown key {unknown[1]!r}. {advice}")
        key = next((key for key in reversed(path) if not str(key).isdecimal()), "the recipe")
        hint = next((f" {hint}" for sign, hint in _HINTS.items() if re.search(sign, f"{key}: {problem}")), "")
        return RecipeError(f"{self.cite(*path)}: `{key}` is wrong: {problem[0].lower()}{problem[1:]}.{hint}")


def _is_param(spec: Any) -> bool:
    try:
        msgspec.convert(spec, ParamSpec | Value)
    except msgspec.ValidationError:
        return False
    return True


def fingerprint(data: Mapping[str, Any], ignored: Sequence[str]) -> str:
    """A short mark of what a rule or a recipe says. It starts with a letter, so YAML takes it for text."""
    said = {key: data[key] for key in sorted(data) if key not in ignored}
    return f"x{xxh3(memoryview(json.dumps(said, default=_written).encode())):016x}"


def _written(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    return value.written() if isinstance(value, Op) else repr(value)


def parse_documents(text: str, origin: str) -> Iterator[Document]:
    """Each YAML document in a text. Several make a chain."""
    text = io.StringIO(text, newline=None).read()
    try:
        documents = read_documents(text)
    except YamlError as error:
        raise _malformed(error, text, origin) from error
    if not documents:
        raise RecipeError(f"{origin} is empty. A recipe is a YAML mapping with the key `rules`.")
    nodes = [node for _, node in documents]
    cuts = [_between(text, before.end_mark.index, after.start_mark.index) for before, after in pairwise(nodes)]
    starts, ends = [0, *(start for _, start in cuts)], [*(end for end, _ in cuts), None]
    for (data, node), start, end in zip(documents, starts, ends, strict=True):
        yield Document(_without_blanks(data), origin, text[start:end], node)


def _without_blanks(data: Any) -> Any:
    """A key with nothing after it, as when its lines are commented out, is as good as absent."""
    if not isinstance(data, dict):
        return data
    data = {key: value for key, value in data.items() if value is not None or key not in _MAY_BE_BLANK}
    if isinstance(data.get("rules"), list):
        data["rules"] = [_without_blanks(rule) for rule in data["rules"]]
    return data


def _between(text: str, start: int, end: int) -> tuple[int, int]:
    """Where one document's text ends and the next one's begins."""
    marker = _MARKER.search(text, start, end)
    return marker.span() if marker else (start, end)


def _malformed(error: YamlError, text: str, origin: str) -> RecipeError:
    if error.line is None:
        return RecipeError(f"{origin} is not valid YAML: {error.problem}.")
    line = "".join(text.split("\n")[error.line - 1 : error.line])
    hint = next((f" {hint}" for sign, hint in _LINE_HINTS.items() if re.search(sign, line)), "")
    return RecipeError(f"{origin}, line {error.line}: not valid YAML: {error.problem}.{hint}")
