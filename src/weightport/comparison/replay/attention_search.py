"""Searches the arrays of a step for the attention that made its output."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, permutations, product

import numpy as np

from weightport.comparison.arrays.layouts import Shape, Window, divisors, squeezed
from weightport.comparison.arrays.numerics import is_float, single
from weightport.comparison.replay.attention import Attention, Mask, Projection, Rope
from weightport.comparison.replay.steps import Step, Table, round_numbers

Triple = tuple[Projection, Projection, Projection]

CAUSAL, UNLIMITED = (None, 0), (None, None)
BASES = (10_000.0, *round_numbers(1, 7))
_USUAL_BASES = (1e4, 5e5)
FRACTIONS = (1.0, 0.5, 0.25, 0.75, 0.4)
_ORDERS_BY_RANK = {2: ["tokens"], 3: ["tokens", "time first"], 4: ["split", "heads first"]}
_USUAL_HEAD_SIZES = (64, 128, 32, 16, 8)
_MOST_MASKS = 5
_FINALISTS = 3
# No wrong choice of projections and heads comes within this many times of an exact fit.
_NEARLY = 8


def fit_attention(step: Step, fresh: Sequence[int], numbers: Sequence[float], exact: float) -> Attention | None:
    """`fresh` are the sources that may be projections, and `numbers` the module's settings, which are tried first."""
    finalists = []
    for outline in _outlines(step, fresh, numbers):
        if form := step.best(_usual_settings(step, outline), exact):
            finalists.append(form)
            if step.residual(form) <= _NEARLY * exact:
                break
    refined = (_refine(step, form, numbers, exact) for form in sorted(finalists, key=step.residual)[:_FINALISTS])
    return step.best(refined, _NEARLY * exact)


def triples(step: Step, fresh: Sequence[int], width: int) -> Iterator[Triple]:
    """Each way to read queries `width` wide, keys and values out of the sources, in the order of their calls first."""
    orders = {
        at: _ORDERS_BY_RANK.get(step.sources[at].ndim, []) for at in reversed(fresh) if is_float(step.sources[at])
    }
    wholes = [Projection(at, order) for at, options in orders.items() for order in options]
    separate = permutations(wholes, 3)
    fused = (parts for whole in wholes for parts in _fused(step, whole, width))
    paired = ((query, *parts) for query, whole in permutations(wholes, 2) for parts in _halves(step, whole))
    for query, key, value in (*separate, *fused, *paired):
        readings = {(step.sources[part.source].ndim, part.order) for part in (query, key, value)}
        is_read_one_way = len(readings) == len({rank for rank, _ in readings})
        if is_read_one_way and fit_together(step, (query, key, value), width):
            yield query, key, value


def head_counts(step: Step, key: Projection, width: int) -> list[int]:
    sizes = [size for size in divisors(math.gcd(width, key.read(step).shape[-1])) if size > 1]
    usual = [size for size in _USUAL_HEAD_SIZES if size in sizes]
    return [width // size for size in dict.fromkeys([*usual, *reversed(sizes)])]


def masks(step: Step, form: Attention, sources: Sequence[int]) -> Iterator[Mask]:
    """Each reading of a source as a mask or a bias."""
    (examples, queries, _), keys = form.query.read(step).shape, form.key.read(step).shape[1]
    shapes = [(*shape, keys) for shape in product((1, examples), (1, form.heads), (1, queries))]
    for at in sources:
        source = step.sources[at]
        if at in form.operands or not source.ndim:
            continue
        if source.shape[-3:] == (queries, keys, form.heads) and source.size == queries * keys * form.heads:
            yield Mask(at, (1, form.heads, queries, keys), "add", heads_last=True)
        for shape in dict.fromkeys(shapes):
            if _is_squeezed_alike(source.shape, shape) and source.min() != source.max():
                if np.isin(source, (0, 1)).all():
                    yield from (Mask(at, shape, "keep"), Mask(at, shape, "hide"))
                elif is_float(source):
                    yield Mask(at, shape, "add")


def caps(numbers: Sequence[float]) -> list[float]:
    """The settings that may be a soft cap on the logits."""
    return [number for number in numbers if isinstance(number, float) and number > 1]


def mask_sets(options: Sequence[Mask]) -> list[tuple[Mask, ...]]:
    sets = (chosen for count in range(3) for chosen in combinations(options[:_MOST_MASKS], count))
    return [chosen for chosen in sets if len({mask.source for mask in chosen}) == len(chosen)]


def _is_squeezed_alike(shape: Shape, other: Shape) -> bool:
    is_merged = len(shape) == 3 and shape == (other[0] * other[1], *other[2:])
    return is_merged or squeezed(shape) == squeezed(other)


def _outlines(step: Step, fresh: Sequence[int], numbers: Sequence[float]) -> Iterator[Attention]:
    """Choices of projections and heads."""
    shape = step.output.shape
    tables = [Table(shape[-1])] if len(shape) in (2, 3) else []
    if len(shape) == 4:
        tables = [Table(shape[2] * shape[3]), Table(shape[1] * shape[3], heads_first=True)]
    for table in tables:
        width = table.width or 0
        for triple in triples(step, fresh, width):
            counts = head_counts(step, triple[1], width)
            declared = [count for count in counts if count in numbers or (count > 1 and width // count in numbers)]
            for heads in [width // shape[3]] if len(shape) == 4 else declared or counts:
                form = Attention(*triple, table, heads, scale=(width // heads) ** -0.5)
                if heads in counts and step.remember((triple[2], table, heads), lambda: _is_an_average(step, form)):  # noqa: B023
                    yield form


def _is_an_average(step: Step, form: Attention) -> bool:
    """Whether the output lies within the range of the values, as it must. This rules out most guesses cheaply."""
    values = form.value.read(step)
    copies = form.heads * form.head_size // values.shape[-1]
    low, high = (
        np.repeat(extreme(values, axis=(0, 1)).reshape(-1, form.head_size), copies, axis=0).ravel()
        for extreme in (np.min, np.max)
    )
    output, slack = single(form.table.of(step.output)), 0.02 * (np.abs(low) + np.abs(high))
    return bool(((output.min(axis=0) >= low - slack) & (output.max(axis=0) <= high + slack)).mean() > 0.95)


def _usual_settings(step: Step, form: Attention) -> Iterator[Attention]:
    chosen = mask_sets(list(masks(step, form, range(len(step.sources)))))
    ropes = (None, Rope(interleaved=False), Rope(interleaved=True))
    for scale, rope, masking, sees in product((form.scale, 1.0), ropes, chosen, (UNLIMITED, CAUSAL)):
        yield replace(form, scale=scale, rope=rope, masks=masking, sees=sees)


def _refine(step: Step, form: Attention, numbers: Sequence[float], exact: float) -> Attention:
    """Try the rarer settings one at a time, keeping each that fits clearly better."""

    def improve(variants: Iterator[Attention]) -> Attention:
        best = step.best(variants, exact) if step.residual(form) > exact else None
        return best if best and step.residual(best) < 0.8 * step.residual(form) else form

    scales = [1.0, form.head_size**-0.5, 1 / form.head_size, *(number for number in numbers if 0 < number < 1)]
    form = improve(replace(form, scale=scale, cap=cap) for scale, cap in product(scales, (None, *caps(numbers))))
    # A larger base looks much like a smaller fraction, so the two are tried together.
    ropes = product((False, True), _USUAL_BASES, FRACTIONS)
    form = improve(replace(form, rope=Rope(*settings)) for settings in ropes)
    if rope := form.rope:
        bases = [*(number for number in numbers if number >= 100), *BASES]
        form = improve(replace(form, rope=replace(rope, base=base)) for base in bases)
    return form


def fit_together(step: Step, triple: Triple, width: int) -> bool:
    query, key, value = (part.read(step).shape for part in triple)
    is_output_sized = math.prod(query) == step.output.size and query[-1] == width
    return is_output_sized and key == value and key[0] == query[0] and width % key[-1] == 0 and key[1] > 1


def _fused(step: Step, whole: Projection, width: int) -> Iterator[Triple]:
    """Queries, keys and values side by side in any order, or side by side within each head."""
    shared, odd = divmod(whole.read(step).shape[-1] - width, 2)
    if shared <= 0 or odd or width % shared:
        return
    for groups in (count for count in divisors(shared) if count < shared):
        widths = [width // groups, shared // groups, shared // groups]
        for order in permutations(range(3)) if groups == 1 else [(0, 1, 2)]:
            starts = {role: sum(widths[other] for other in order[: order.index(role)]) for role in order}
            query, key, value = (Window(2, starts[role], starts[role] + widths[role], groups) for role in range(3))
            yield replace(whole, window=query), replace(whole, window=key), replace(whole, window=value)


def _halves(step: Step, whole: Projection) -> Iterator[tuple[Projection, Projection]]:
    half, odd = divmod(whole.read(step).shape[-1], 2)
    if not odd:
        first, second = (replace(whole, window=Window(2, start, start + half)) for start in (0, half))
        yield from ((first, second), (second, first))
