import re
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from weightport import WeightportError
from weightport.core.names import fold, natural_key, printable
from weightport.core.sizes import parse_size


def expand(label):
    def numbers(runs):
        return [str(n) for run in runs.split(",") for n in range(int(run.split("..")[0]), int(run.split("..")[-1]) + 1)]

    parts = re.split(r"\{(.*?)\}", label)
    return {"".join(words) for words in product(*(numbers(p) if i % 2 else [p] for i, p in enumerate(parts)))}


@given(st.sets(st.builds("h.{}.e.{}.fc{}".format, st.integers(0, 11), st.integers(0, 3), st.integers(1, 2))))
def test_a_folded_label_stands_for_exactly_its_names(names):
    groups = fold(names)
    assert sorted(name for group in groups.values() for name in group) == sorted(names)
    assert all(expand(label) == set(group) for label, group in groups.items())


def test_repeated_layers_fold_into_one_line():
    assert list(fold(f"h.{i}.e.{e}.w" for i in range(12) for e in range(4))) == ["h.{0..11}.e.{0..3}.w"]


def test_natural_order():
    assert sorted(["a10", "a9", "1", "a" + "9" * 5000], key=natural_key)[:3] == ["1", "a9", "a10"]


def test_control_characters_are_spelt_out():
    assert printable("é\x1b[2J\n") == "é\\x1b[2J\\n"


def test_sizes():
    assert [parse_size(s) for s in (7, "5GB", "1.5 kb", "2MiB", "3g")] == [7, 5 * 10**9, 1500, 2 << 20, 3 * 10**9]
    for bad in ("", "0", "-1", "five"):
        with pytest.raises(WeightportError, match="not a size"):
            parse_size(bad)
