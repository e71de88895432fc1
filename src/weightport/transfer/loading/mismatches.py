"""Says what keeps a source from filling a model, and what would probably help."""

import glob
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from math import prod

from weightport.core.names import closest, fold, listing, printable
from weightport.frameworks import Template
from weightport.tensors.regions import Shape, squeezed
from weightport.transfer.loading.origins import stated_convention
from weightport.transfer.loading.renaming import without_segments
from weightport.transfer.loading.supply import Supply

_MAX_LINES = 10
_MAX_PATTERNS = 20
_MAX_SUGGESTIONS = 5

Allowed = tuple[Sequence[str], Sequence[str]]
"""The patterns given as `allow_missing` and `allow_unused`."""


def explain(
    supply: Supply,
    template: Template,
    missing: Sequence[str],
    unused: Sequence[str],
    misshapen: Sequence[str],
    allowed: Allowed | None,
) -> str:
    """`allowed` is None if no name matched at all, which nothing can allow."""
    if not template.slots:
        advice = "Build it first. For Linen and Haiku, give the parameters that `init` returns."
        return f"The model has no arrays to fill from {supply.origin}. {advice}"
    lines = [
        f"{supply.origin} does not fit the model." if allowed else f"No tensor in {supply.origin} matches the model."
    ]
    if misshapen:
        lines += [f"Wrong shape ({len(misshapen):,}):", *_shape_lines(supply, template, misshapen)]
    if missing:
        lines += [f"Missing from the source ({len(missing):,}):", listing(missing, _MAX_LINES)]
    if unused:
        lines += [f"Unused, with no place in the model ({len(unused):,}):", listing(unused, _MAX_LINES)]
    cures = _extra_segments(missing, unused) or _near_misses(supply, template, missing, unused)
    lines += filter(None, [supply.advice, *cures])
    if unstored := set(template.unstored()).intersection(missing):
        lines.append(f"No file has a buffer that is not persistent, such as {min(unstored)!r}. Give it values first.")
    lines.append("Change names and layouts with a recipe (`weightport infer` drafts one).")
    if allowed and misshapen:
        lines += _leaving_out(supply, template, misshapen, allowed[0])
    if allowed and (missing or unused):
        lines += _leniency(supply, template, missing, unused, allowed)
    return "\n".join(lines)


def _leniency(
    supply: Supply, template: Template, missing: Sequence[str], unused: Sequence[str], allowed: Allowed
) -> Iterator[str]:
    matched = supply.tensors.keys() & template.slots.keys()
    common = {segment for name in [*matched, *supply.sources(matched)] for segment in name.split(".")}
    options = [
        f"{option}={[*given, *_patterns(names, common)]}"
        for option, names, given in zip(("allow_missing", "allow_unused"), (missing, unused), allowed, strict=True)
        if names
    ]
    yield f"If the model is right without them, give {', '.join(options)}."
    if any(name not in template.slots or template.slots[name].is_abstract for name in missing):
        yield "What is missing then stays abstract. To keep initial values there, load into a concrete model."


def _patterns(names: Sequence[str], common: Collection[str]) -> list[str]:
    """Few patterns for these names, each by a segment that sets it apart if it has one."""

    def pattern(name: str) -> str:
        segments = name.split(".")
        for index, segment in enumerate(segments):
            if segment not in common:
                return "*." * (index > 0) + glob.escape(segment) + ".*" * (index < len(segments) - 1)
        return ".".join("*" if segment.isdecimal() else glob.escape(segment) for segment in segments)

    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(pattern(name), []).append(name)
    patterns = [shared if others else glob.escape(first) for shared, (first, *others) in groups.items()]
    return patterns if len(patterns) <= _MAX_PATTERNS else ["*"]


def _leaving_out(supply: Supply, template: Template, names: Sequence[str], allowed: Sequence[str]) -> list[str]:
    """The options for a model whose head has another size."""
    from weightport.recipes.patterns import escape

    is_layout = any(supply.tensors[name].size == prod(template.slots[name].shape) for name in names)
    if is_layout or supply.plan or len(names) > _MAX_SUGGESTIONS:
        return []
    recipe = {"rules": [{"drop": escape(name)} for name in supply.sources(names)], "otherwise": "keep"}
    options = f"recipe={recipe}, allow_missing={[*allowed, *map(glob.escape, names)]}"
    if convention := stated_convention(supply.checkpoint):
        options += f", convention={convention!r}"
    return [f"To keep the model's own values where the sizes differ, as in a new head, give {options}."]


def _shape_lines(supply: Supply, template: Template, names: Sequence[str]) -> list[str]:
    alike: dict[tuple[Shape, Shape], list[str]] = {}
    for name in names:
        alike.setdefault((supply.tensors[name].shape, template.slots[name].shape), []).append(name)
    lines = [
        f"  {printable(label)} is {list(found)}, but the model expects {list(wanted)}{_shape_hint(found, wanted)}"
        for (found, wanted), group in alike.items()
        for label in fold(group)
    ]
    return lines[:_MAX_LINES] + ["  and more"] * (len(lines) > _MAX_LINES)


def _shape_hint(found: Shape, wanted: Shape) -> str:
    if squeezed(found) == squeezed(wanted):
        return " (a reshape would fit)"
    return " (a transpose would fit)" if sorted(found) == sorted(wanted) else ""


def _extra_segments(missing: Sequence[str], unused: Sequence[str]) -> list[str]:
    """Wrappers such as `torch.compile` and `DataParallel` add segments, at the front or in the middle."""
    for side, longer, shorter in (("source", unused, missing), ("model", missing, unused)):
        wanted = set(shorter)
        for segments, _ in Counter(_surplus(longer, shorter[:_MAX_SUGGESTIONS])).most_common(_MAX_SUGGESTIONS):
            matched = [name for name in longer if without_segments(name, segments) in wanted]
            if 2 * len(matched) <= min(len(longer), len(shorter)):
                continue
            prefix, extra = ".".join(segments), list(dict.fromkeys(segments))
            if side == "source" and all(name.removeprefix(f"{prefix}.") in wanted for name in matched):
                return [f"The source's names have the extra prefix {prefix + '.'!r}. Try subtree={prefix!r}."]
            return [f"The {side}'s names have the extra segments {extra}. Ignore them with strip={extra}."]
    return []


def _surplus(longer: Sequence[str], shorter: Sequence[str]) -> Iterator[tuple[str, ...]]:
    """For each pair of names of which one is the other with more segments, those segments."""
    for short in shorter:
        for name in longer:
            remaining, extra = short.split("."), []
            for segment in reversed(name.split(".")) if name.endswith(remaining[-1]) else ():
                if remaining and segment == remaining[-1]:
                    remaining.pop()
                else:
                    extra.append(segment)
            if extra and not remaining:
                yield tuple(reversed(extra))


def _near_misses(supply: Supply, template: Template, missing: Sequence[str], unused: Sequence[str]) -> list[str]:
    """Pairs of one size, in which each name is the nearest to the other."""
    sizes = {name: supply.tensors[name].size for name in unused if name in supply.tensors}
    lines = []
    for name, *_ in list(fold(filter(template.slots.__contains__, missing)).values())[:_MAX_SUGGESTIONS]:
        size = prod(template.slots[name].shape)
        near = closest(name, [other for other, found in sizes.items() if found == size])
        if near and closest(near, missing) == name:
            lines.append(f"Did you mean {near!r} for {name!r}?")
    return lines
