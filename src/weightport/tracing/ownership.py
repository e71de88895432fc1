"""Works out which weights each call owns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from weightport.tracing.recording import Visit
from weightport.tracing.stacks import Index, Stacks, family
from weightport.tracing.traces import Weight

# Haiku nests its modules with slashes.
_SEPARATOR = re.compile(r"[./]")


def splits(name: str) -> Iterator[tuple[str, str]]:
    """Each way to read a name as a module's path and a name within that module."""
    for separator in _SEPARATOR.finditer(name):
        yield name[: separator.start()], name[separator.end() :]


def holdings_by_path(names: Mapping[str, str]) -> dict[str, dict[str, str]]:
    """For every path, the stored names of the weights beneath it. `names` has them by their path from the root."""
    holdings: dict[str, dict[str, str]] = {"": dict(names)}
    for address, name in names.items():
        for path, local in splits(address):
            holdings.setdefault(path, {})[local] = name
    return holdings


def innermost(holdings: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Narrow each module's holdings to what it owns: the weights that no module inside it holds."""
    distinct = {id(held): held for held in holdings}
    shortest: dict[str, int] = {}
    for held in distinct.values():
        for local, name in held.items():
            shortest[name] = min(len(local), shortest.get(name, len(local)))
    owned = {
        key: {local: name for local, name in held.items() if len(local) == shortest[name]}
        for key, held in distinct.items()
    }
    return [owned[id(held)] for held in holdings]


def owned_weights(visits: Sequence[Visit], stacks: Stacks) -> dict[Visit, dict[str, Weight]]:
    """The weights of each visit, with the slices that it used."""
    modules = [visit for visit in visits if visit.site.framework]
    narrowed = dict(zip(modules, innermost([visit.site.holdings for visit in modules]), strict=True))
    indices: dict[Visit, dict[str, Index]] = {}
    owned = {}
    for visit in visits:
        # The module around this one saw more weights, so it knows better which layer this is.
        outer = visit.parent if visit.parent in indices else None
        known = {n: indices[outer][n] for n, part in visit.seen.items() if outer and outer.seen.get(n) == part}
        found = indices[visit] = known | stacks.locate({n: part for n, part in visit.seen.items() if n not in known})
        names = narrowed.get(visit, visit.site.holdings)
        owned[visit] = {local: Weight(name, found.get(name, ())) for local, name in names.items()}
    return owned


def correct_repeats(visits: Sequence[Visit], weights: Mapping[str, Any], stacks: Stacks) -> None:
    """Rename the visits that ran with the weights of a numbered sibling.

    That happens when a model stacks its list of layers to scan them, or `jax.checkpoint` reuses one layer's code.
    """
    holdings = holdings_by_path({name: name for name in weights})
    siblings: dict[str, list[str]] = {}
    for path in holdings:
        siblings.setdefault(family(path), []).append(path)

    def has_seen_weights(path: str, visit: Visit) -> bool:
        seen = {local: visit.seen[name] for local, name in visit.site.holdings.items() if name in visit.seen}
        theirs = holdings[path]
        return all(local in theirs and stacks.matches(theirs[local], part) for local, part in seen.items())

    moves: dict[Visit | None, tuple[str, str]] = {}
    for visit in visits:
        path = visit.site.path
        old, new = moves.get(visit.parent, (path, path))
        expected = new + path.removeprefix(old) if f"{path}.".startswith(f"{old}.") else path
        if visit.seen and expected in holdings and len(siblings[family(path)]) > 1:
            candidates = (expected, *siblings[family(path)])
            expected = next((sibling for sibling in candidates if has_seen_weights(sibling, visit)), expected)
        if expected != path:
            moves[visit] = path, expected
            _move(visit, expected, holdings.get(expected, {}))


def _move(visit: Visit, path: str, holdings: Mapping[str, str]) -> None:
    before = visit.site.holdings
    visit.seen = {
        name: visit.seen[before[local]] for local, name in holdings.items() if before.get(local) in visit.seen
    }
    visit.site = replace(visit.site, path=path, holdings=holdings)
