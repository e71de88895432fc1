import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

import weightport as wp
from tests.recipes.helpers import named, rules
from weightport.core.names import fold
from weightport.recipes.patterns import escape

PARAMS = {"depth": 3, "order": ["text", "audio"], "root": "model"}


def renamed(source, target, *names):
    plan = rules({"from": source, "to": target, "optional": True}, params=PARAMS, otherwise="drop").plan(named(*names))
    return {sources[0]: name for name, sources in plan.sources.items()}


@pytest.mark.parametrize(
    ("source", "target", "name", "result"),
    [
        ("a.{x}", "b.{x}", "a.w", "b.w"),
        ("a.{x}", "b.{x}", "a.w.v", None),
        ("a.{x}", "b.{x}", "za.w", None),
        ("a.{x}.w", "b.{x}", "a.1.weight", None),
        ("{p...}.w", "m.{p...}", "a.b.c.w", "m.a.b.c"),
        ("{p...}.l.{q...}", "{q...}/{p...}", "a.l.b.l.c", "b.l.c/a"),
        ("block{i}.w", "blocks.{i}", "block12.w", "blocks.12"),
        ("l.{2*i+1}", "ff.{i}", "l.7", "ff.3"),
        ("l.{2*i+1}", "ff.{i}", "l.6", None),
        ("l.{i+1}", "l.{i}", "l.0", None),
        ("l.{i}", "l.{i+1}", "l.norm", None),
        ("l.{i}", "l.{i+1}", "l.07", None),
        ("l.{i}", "l.{depth-1-i}", "l.0", "l.2"),
        ("l.{i}", "s.{i//2}.{i%2}", "l.5", "s.2.1"),
        ("b_{i:02}/b_{i:02}_n", "b.{i}", "b_07/b_07_n", "b.7"),
        ("b_{i:02}/b_{i:02}_n", "b.{i}", "b_07/b_08_n", None),
        ("b.{i}", "b_{i:03}", "b.7", "b_007"),
        ("p.{k}", "{root}.{order[k]}", "p.0", "model.text"),
        ("{bert.|}x.{weight|gamma}", "x", "x.gamma", "x"),
        ("a.w | b.w", "c", "b.w", "c"),
        ("a+(b).{x}", "100%s.{x}", "a+(b).\n", "100%s.\n"),
    ],
)
def test_names_are_matched_whole_and_rewritten(source, target, name, result):
    assert renamed(source, target, name).get(name) == result


def test_groups_pair_up_in_order():
    found = renamed("{q,k}.{weight,bias}", ["query.{w,b}", "key_{08..09}"], "k.bias", "q.bias", "k.weight", "q.weight")
    assert found == {"q.weight": "query.w", "q.bias": "query.b", "k.weight": "key_08", "k.bias": "key_09"}


@given(st.text("ab.{}|\\ ,*\n", max_size=8), st.text("ab.{}|\\ %", max_size=8))
def test_any_name_can_be_escaped(old, new):
    assert renamed(escape(old), escape(new), old) == {old: new}


@given(st.lists(st.sampled_from(["a", "_", ".", "{}", "{...}"]), min_size=1, max_size=7), st.data())
def test_matching_agrees_with_a_backtracking_regex(parts, data):
    pattern = "".join(part.replace("{", f"{{x{position}") for position, part in enumerate(parts))
    regex = "".join({"{}": "[^.]+", "{...}": ".+"}.get(part, re.escape(part)) for part in parts)
    names = {data.draw(st.from_regex(regex.replace("[^.]", "[a_]").replace(".+", "[a_.]+"), fullmatch=True))}
    names |= data.draw(st.sets(st.text("a_.", max_size=9), max_size=20))
    assert renamed(pattern, pattern, *names) == {name: name for name in names if re.fullmatch(regex, name)}


@pytest.mark.parametrize("wildcard", ["{x%d...}a", "{x%d}a", "{x%d}{i%d:d}", "{x%d}{y%d...}"])
def test_many_wildcards_do_not_backtrack_for_ever(wildcard):
    pattern = "".join(wildcard.replace("%d", str(position)) for position in range(40)) + "b"
    assert renamed(pattern, "out", "b" + "a1" * 1000) == {}


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("a.{i", "b", "do not pair up"),
        ("a.{i}", "b.{j}", "{j} in 'b.{j}' has no value"),
        ("a.{i} | b", "c", "same captures"),
        ("a.{q,k} | b", "c.{q,k}", "different numbers of tensors"),
        ("a.{i*i}", "b.{i}", "cannot be read from a name"),
        ("a.{0*i}", "b.{i}", "whatever i is"),
        ("a.{i}", "b.{i-5}", "cannot be negative"),
        ("a.{depth[i]}", "b.{i}", "needs a list"),
        ("a.{}", "b", "not an expression"),
        ("a.{3..1}", "b", "is empty"),
        ("{0..999999999}", "b", "more than 4,096 names"),
        ("{a,b}" * 40, "b", "more than 4,096 names"),
    ],
)
def test_malformed_patterns_are_refused(source, target, message):
    with pytest.raises(wp.RecipeError, match=re.escape(message)):
        renamed(source, target, "a.1")


def test_a_member_of_a_list_gives_its_position():
    found = renamed("p.{order[k]}.w", "p.{k}", "p.audio.w", "p.text.w", "p.video.w")
    assert found == {"p.audio.w": "p.1", "p.text.w": "p.0"}


def test_the_labels_that_inspect_prints_are_patterns():
    names = [f"h.{i}.w" for i in (0, 1, 2, 5, 7, 8, 9)]
    (label,) = fold(names)
    assert rules({"drop": label}, otherwise="keep").plan(named(*names, "h.3.w")).report.loaded == ["h.3.w"]


@pytest.mark.parametrize(
    ("pattern", "hint"),
    [
        ("h.{i}.{rest}", "{rest} stops at a dot"),
        ("bias", "must match the whole name"),
        (r"h.(\d+).bias", r"A \d is plain text"),
        ("model.h.{i}.fc.bias", "after `strip`"),
    ],
)
def test_a_pattern_that_matches_nothing_gets_a_likely_reason(pattern, hint):
    with pytest.raises(wp.RecipeError, match=re.escape(hint)):
        rules({"drop": pattern}, strip="model").plan(named("model.h.0.fc.bias", "model.h.0.attn.q.bias"))
