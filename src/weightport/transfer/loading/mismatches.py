"""Says what keeps a source from filling a model, and what would probably help."""

from collections import Counter
from collections.abc import Iterator, Sequence

from weightport.core.names import closest, fold, listing, printable
from weightport.frameworks import Template
from weightport.tensors.regions import Shape, squeezed
from weightport.transfer.loading.renaming import without_segments
from weightport.transfer.loading.supply import Supply

_MAX_LINES = 10
_MAX_SUGGESTIONS = 5


def explain(
    supply: Supply,
    template: Template,
    missing: Sequence[str],
    unused: Sequence[str],
    misshapen: Sequence[str],
    *,
    matched_nothing: bool = False,
) -> str:
    if not template.slots:
        advice = "Build it first. For Linen and Haiku, give the parameters that `init` returns."
        return f"The model has no arrays to fill from {supply.origin}. {advice}"
    lines = [
        f"No tensor in {supply.origin} matches the model."
        if matched_nothing
        else f"{supply.origin} does not fit the model."
    ]
    if misshapen:
        lines += [f"Wrong shape ({len(misshapen):,}):", *_shape_lines(supply, template, misshapen)]
    if missing:
        lines += [f"Missing from the source ({len(missing):,}):", listing(missing, _MAX_LINES)]
    if unused:
        lines += [f"Unused, with no place in the model ({len(unused):,}):", listing(unused, _MAX_LINES)]
    lines += filter(None, [supply.advice, *(_extra_segments(missing, unused) or _near_misses(missing, unused))])
    if unstored := set(template.unstored()).intersection(missing):
        lines.append(f"No file has a buffer that is not persistent, such as {min(unstored)!r}. Give it values first.")
    options = [option for option, names in (("allow_missing=", missing), ("allow_unused=", unused)) if names]
    leniency = f", or accept them by pattern with {' and '.join(options)}" if options and not matched_nothing else ""
    return "\n".join([*lines, f"Change names and layouts with a recipe (`weightport infer` drafts one){leniency}."])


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


def _near_misses(missing: Sequence[str], unused: Sequence[str]) -> list[str]:
    samples = [names[0] for names in fold(missing).values()][:_MAX_SUGGESTIONS]
    return [f"Did you mean {near!r} for {name!r}?" for name in samples if (near := closest(name, unused))]
