"""Arithmetic and conditions in Python's notation. They are interpreted here, so none can run code or run away."""

import ast
import math
import operator
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from msgspec import Struct

from weightport.core.errors import RecipeError, WeightportError

Scope = Callable[[str], Any]

MAX_LENGTH = 400
MAX_NUMBER = 2**63


def _power(base: float, exponent: float) -> float:
    math.pow(base, exponent)  # Overflows at once where an exact power would take for ever.
    return base**exponent


def _fits(shape: Sequence[int], sizes: Sequence[int | None]) -> bool:
    return len(shape) == len(sizes) and all(size in (None, found) for found, size in zip(shape, sizes, strict=True))


_ARITHMETIC: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.USub: operator.neg,
}
_COMPARISONS: dict[type, Callable[..., Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.In: lambda item, items: item in items,
    ast.NotIn: lambda item, items: item not in items,
}
_FUNCTIONS: dict[str, Callable[..., Any]] = {"len": len, "min": min, "max": max, "sqrt": math.sqrt, "fits": _fits}
_SOURCE_FUNCTIONS = ("has", "shape_of")  # The scope supplies these.
_CONSTANTS = {"true": True, "false": False, "null": None}
_NODES = (
    *(ast.Constant, ast.Name, ast.Load, ast.List, ast.Tuple, ast.Subscript, ast.Slice, ast.Call, ast.IfExp),
    *(ast.BinOp, ast.UnaryOp, ast.Not, ast.BoolOp, ast.And, ast.Or, ast.Compare, *_ARITHMETIC, *_COMPARISONS),
)


class Expression(Struct, frozen=True, dict=True):
    text: str

    @cached_property
    def tree(self) -> ast.expr:
        with warnings.catch_warnings(action="ignore"):  # Python warns of escapes such as '\d' in quoted text.
            return ast.parse(self.text.strip(), mode="eval").body

    @cached_property
    def functions(self) -> frozenset[str]:
        calls = (node for node in ast.walk(self.tree) if isinstance(node, ast.Call))
        return frozenset(getattr(call.func, "id", "") for call in calls)

    @cached_property
    def names(self) -> frozenset[str]:
        found = frozenset(node.id for node in ast.walk(self.tree) if isinstance(node, ast.Name))
        return found.difference(self.functions, _CONSTANTS)

    @property
    def reads_source(self) -> bool:
        """Whether it asks about other tensors than the rule's own."""
        return not self.functions.isdisjoint(_SOURCE_FUNCTIONS)

    def __call__(self, scope: Scope) -> Any:
        try:
            return _evaluate(self.tree, scope)
        except WeightportError:
            raise
        except (ArithmeticError, ValueError, TypeError, LookupError, RecursionError) as error:
            raise RecipeError(f"{self.text!r} cannot be worked out: {error}.") from error

    def is_affine_in(self, name: str) -> bool:
        return _degree(self.tree, name) == 1


@lru_cache(maxsize=4096)
def parse_expression(text: str) -> Expression:
    if len(text) > MAX_LENGTH:
        raise RecipeError(f"an expression has at most {MAX_LENGTH} characters, and {text[:40]!r}... has {len(text):,}.")
    expression = Expression(text)
    try:
        nodes = list(ast.walk(expression.tree))
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise RecipeError(f"{text!r} is not an expression such as `2 * heads` or `ndim == 4`.") from error
    functions = (*_FUNCTIONS, *_SOURCE_FUNCTIONS)
    if not all(isinstance(node, _NODES) for node in nodes) or not expression.functions.issubset(functions):
        raise RecipeError(
            f"{text!r} is not allowed. An expression holds numbers, names, quoted text, lists, arithmetic, "
            f"comparisons and the functions {', '.join(functions)}."
        )
    return expression


def as_integer(value: Any, what: object) -> int:
    if not isinstance(value, int | float) or not abs(value) < MAX_NUMBER or value != int(value):
        raise RecipeError(f"`{what}` must be a whole number, but it is {value!r}.")
    return int(value)


def _evaluate(node: ast.expr, scope: Scope) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return _CONSTANTS[name] if name in _CONSTANTS else scope(name)
        case ast.List(items) | ast.Tuple(items):
            return [_evaluate(item, scope) for item in items]
        case ast.Subscript(value, index):
            return _evaluate(value, scope)[_evaluate(index, scope)]
        case ast.Slice(start, stop, step):
            return slice(*(part and _evaluate(part, scope) for part in (start, stop, step)))
        case ast.Call(ast.Name(name), arguments):
            return (_FUNCTIONS.get(name) or scope(name))(*(_evaluate(argument, scope) for argument in arguments))
        case ast.IfExp(test, body, otherwise):
            return _evaluate(body if _evaluate(test, scope) else otherwise, scope)
        case ast.UnaryOp(ast.Not(), operand):
            return not _evaluate(operand, scope)
        case ast.UnaryOp(op, operand):
            return _calculate(op, _evaluate(operand, scope))
        case ast.BinOp(left, op, right):
            return _calculate(op, _evaluate(left, scope), _evaluate(right, scope))
        case ast.BoolOp(op, [*leading, last]):
            for operand in leading:
                if bool(value := _evaluate(operand, scope)) == isinstance(op, ast.Or):
                    return value
            return _evaluate(last, scope)
        case ast.Compare(left, ops, rest):
            values = [_evaluate(operand, scope) for operand in (left, *rest)]
            return all(_COMPARISONS[type(op)](*values[i : i + 2]) for i, op in enumerate(ops))
    raise AssertionError(node)


def _calculate(op: ast.AST, *operands: Any) -> Any:
    for operand in operands:
        if not isinstance(operand, int | float):
            raise TypeError(f"{operand!r} is not a number")
    result = _ARITHMETIC[type(op)](*operands)
    if not abs(result) < MAX_NUMBER:
        raise OverflowError("the result is too large")
    return result


def _degree(node: ast.expr, name: str) -> float:
    """The degree of an expression as a polynomial in `name`; infinite if it is none."""
    match node:
        case ast.Name(found):
            return found == name
        case ast.UnaryOp(ast.USub(), operand):
            return _degree(operand, name)
        case ast.BinOp(left, ast.Add() | ast.Sub(), right):
            return max(_degree(left, name), _degree(right, name))
        case ast.BinOp(left, ast.Mult(), right):
            return _degree(left, name) + _degree(right, name)
    return math.inf if any(getattr(child, "id", None) == name for child in ast.walk(node)) else 0
