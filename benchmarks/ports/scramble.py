"""Rewrite a port so that its names mean nothing and its declarations come in no useful order.

Names that the framework gives (`weight`, `kernel`, the members of a standard attention layer) stay, as do indexes.
"""

import ast
import hashlib
import random
import re

_CONSTRUCTORS = {"__init__", "setup"}
_PARAMETER_MAKERS = {"param", "get_parameter"}
# A name without the index that may follow it: `block` in `block_3`.
_WORD = re.compile(r"[A-Za-z][A-Za-z0-9]*(?:_[A-Za-z][A-Za-z0-9]*)*")


def scramble(source: str) -> tuple[str, dict[str, str]]:
    """Return the new source, and the new word for each of the port's own."""
    tree = ast.parse(source)
    classes = [node for node in tree.body if isinstance(node, ast.ClassDef)]
    attributes = {node.attr for node in ast.walk(tree) if _is_declared(node)}
    class_names = {node.name for node in classes}
    labels = [label for node in ast.walk(tree) for label in _labels(node)]
    names = attributes | class_names | {label.value for label in labels}
    words = {word: _meaningless(word) for name in names for word in _WORD.findall(name)}

    for label in labels:
        label.value = rename(label.value, words)
    for node in ast.walk(tree):
        if _is_own(node) and node.attr in attributes:
            node.attr = rename(node.attr, words)
        elif isinstance(node, ast.Name) and node.id in class_names:
            node.id = rename(node.id, words)
        elif isinstance(node, ast.AnnAssign) and node.target.id in attributes:
            node.target.id = rename(node.target.id, words)
    for node in classes:
        node.name = rename(node.name, words)
        _shuffle_declarations(node)
    return ast.unparse(tree), words


def rename(name: str, words: dict[str, str]) -> str:
    """Translate a tensor's name or a module's path."""
    return _WORD.sub(lambda match: words.get(match[0], match[0]), name)


def _meaningless(word: str) -> str:
    digest = hashlib.sha256(word.encode()).digest()
    return "".join("bcdfghjklmnprstz"[byte % 16] for byte in digest[:6])


def _is_declared(node: ast.AST) -> bool:
    """Whether this is the target in `self.name = value`."""
    return _is_own(node) and isinstance(node.ctx, ast.Store) and isinstance(node.value, ast.Name)


def _is_own(node: ast.AST) -> bool:
    """Whether this is an attribute reached from `self` or `model`."""
    if not isinstance(node, ast.Attribute):
        return False
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return isinstance(node, ast.Name) and node.id in ("self", "model")


def _labels(node: ast.AST) -> list[ast.Constant]:
    """The strings with which a call names a module or a parameter, as in Linen, Haiku and Keras."""
    if not isinstance(node, ast.Call):
        return []
    values = [keyword.value for keyword in node.keywords if keyword.arg == "name"]
    if isinstance(node.func, ast.Attribute) and node.func.attr in _PARAMETER_MAKERS:
        values.append(node.args[0])
    return [part for value in values for part in ast.walk(value) if isinstance(getattr(part, "value", None), str)]


def _shuffle_declarations(definition: ast.ClassDef) -> None:
    rng = random.Random(definition.name)
    constructors = [node for node in definition.body if getattr(node, "name", None) in _CONSTRUCTORS]
    for constructor in constructors:
        # Declarations go after the local variables that they use, and before the statements that use them.
        free = [node for node in constructor.body if _is_free_declaration(node)]
        rest = [node for node in constructor.body if node not in free]
        dependent = [node for node in rest if any(map(_is_own, ast.walk(node)))]
        constructor.body = [node for node in rest if node not in dependent] + rng.sample(free, len(free)) + dependent
        if constructor.name == "__init__":  # Without one, the order of the fields is the order of the arguments.
            fields = [node for node in definition.body if isinstance(node, ast.AnnAssign)]
            definition.body = rng.sample(fields, len(fields)) + [node for node in definition.body if node not in fields]


def _is_free_declaration(node: ast.stmt) -> bool:
    """Whether this is `self.name = value`, with a value that needs no other attribute."""
    if not isinstance(node, ast.Assign) or not _is_own(node.targets[0]):
        return False
    return sum(_is_own(part) for part in ast.walk(node)) == 1
