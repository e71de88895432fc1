import pytest

import weightport as wp
from weightport.recipes.expressions import parse_expression

SCOPE = {"heads": 8, "shape": [4, 6], "kind": "rope", "size": None}.__getitem__


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("shape[-1] * heads // 3 - 1", 15),
        ("(heads / 2) ** -0.5", 0.5),
        ("sqrt(max(heads, 16))", 4),
        ("1 < len(shape) <= 2 and kind in ['rope', 'alibi']", True),
        ("size != null and size > 0", False),
        ("shape[1:] == [6] and kind[:2]", "ro"),
        ("size or heads", 8),
        ("heads and shape[0]", 4),
        ("1 if not true else -heads % 3", 1),
        ("fits(shape, [null, 6])", True),
        ("fits(shape, [4])", False),
    ],
)
def test_values(text, value):
    assert parse_expression(text)(SCOPE) == value


@pytest.mark.parametrize(
    "text",
    [
        *("__import__('os')", "kind.upper()", "(lambda: 1)()", "[x for x in shape]", "f'{heads}'", "max(*shape)"),
        *("9**9**9**9", "1 << 10**9", "'a' * 10**9", "shape * 10**9", "1e308 * 10", "(-1) ** 0.5 < 1"),
        *("1 // 0", "shape[2]", "heads +", "(" * 300 + "1", "-" * 399 + "kind", "1+" * 1000 + "1"),
    ],
)
def test_what_is_not_arithmetic_or_runs_away_is_refused(text):
    with pytest.raises(wp.RecipeError):
        parse_expression(text)(SCOPE)
