"""Faults in attention: its scale, its mask, its rotary positions, and which projection plays which part."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from weightport.comparison.arrays.numerics import is_float, is_mask, single
from weightport.comparison.causes.evidence import Evidence
from weightport.comparison.causes.findings import Finding
from weightport.comparison.pairing.runs import Use
from weightport.comparison.replay import attention_search as search
from weightport.comparison.replay.attention import Attention, Rope
from weightport.tracing import Call

_ROLES = ("query", "key", "value")
_HIDING = -5000  # The mildest mask in use adds -10000.


def scale(evidence: Evidence) -> Finding | None:
    if not (base := evidence.attention) or not evidence.departs_from(base):
        return None
    size = base.head_size
    names = {1.0: "1 (no scale)", size**-0.5: f"1/sqrt({size})", 1 / size: f"1/{size}", size**0.5: f"sqrt({size})"}
    names.setdefault((size * base.heads) ** -0.5, f"1/sqrt({size * base.heads})")
    best = base
    for spread in (32, 1.5, 1.05, 1.005, 1.0005):
        around = (replace(base, scale=best.scale * factor) for factor in np.geomspace(1 / spread, spread, 21).tolist())
        best = evidence.port.best(around) or base
    usual = evidence.port.best(replace(base, scale=value) for value in names)
    best = usual if usual and evidence.port.residual(usual) <= 1.5 * evidence.port.residual(best) else best
    if not (confirmed := evidence.confirm(base, [best])):
        return None
    ours, theirs = (names.get(form.scale, f"{form.scale:.3g}") for form in (best, base))
    text = f"Wrong attention scale: the port multiplies the logits by {ours} and the reference by {theirs}."
    return Finding("attention_scale", f"{text} Scale the queries as the reference does.", confirmed[1])


def soft_cap(evidence: Evidence) -> Finding | None:
    if not (base := evidence.attention):
        return None
    variants = (replace(base, cap=cap) for cap in (None, *search.caps(evidence.port_numbers)))
    if not (confirmed := evidence.confirm(base, variants)):
        return None
    ours, theirs = (f"{form.cap:g}" if form.cap else "none" for form in (confirmed[0], base))
    text = f"Wrong soft cap on the attention logits: the port has {ours} and the reference {theirs}."
    return Finding("attention_cap", f"{text} Apply cap * tanh(logits / cap) as the reference does.", confirmed[1])


def mask(evidence: Evidence) -> Finding | None:
    if not (base := evidence.attention) or not evidence.departs_from(base):
        return None
    step, shared = evidence.port_as_stored, len(evidence.reference.sources)
    misread = [replace(one, meaning=meaning) for one in base.masks for meaning in ("keep", "hide", "add")]
    own = search.masks(step, base, range(shared, len(step.sources)))
    kept = [*search.mask_sets(base.masks), *search.mask_sets(list(own)), *((one,) for one in misread)]
    sights = dict.fromkeys((base.sees, search.UNLIMITED, search.CAUSAL, (0, None), (None, -1), (None, 1), (-1, None)))
    variants = (replace(base, masks=masks, sees=sees) for masks, sees in product(kept, sights))
    step = replace(step, sources=[*evidence.port.sources, *step.sources[shared:]])
    if not (confirmed := evidence.confirm(base, variants, step)):
        return None
    variant, residual = confirmed
    rows = step.rows(base.table)
    before, after = base.addends(evidence.reference, rows), variant.addends(step, rows)
    hidden, hides = before < _HIDING, after < _HIDING
    carriers = [evidence.port_sources[one.source - shared] for one in variant.masks if one.source >= shared]
    carrier = carriers[0] if len(carriers) == 1 else None
    if np.array_equal(hidden, hides):
        if evidence.misplaced:
            return None  # The table behind the bias has the wrong values, which the causes in weights describe better.
        text = "The bias on the attention logits is missing or differs. Add the same position bias as the reference."
        return Finding("attention_bias", text, residual, carrier=carrier)
    problems = {
        "the port hides nothing, while the reference " + _hiding(base): not hides.any(),
        "the reference hides nothing, while the port " + _hiding(variant): not hidden.any(),
        "the port hides exactly what it should see": np.array_equal(hidden, ~hides),
        "the port sees tokens that the reference hides": not (hides & ~hidden).any(),
        "the port hides other tokens than the reference": True,
    }
    problem = next(problem for problem, applies in problems.items() if applies)
    # What a query that is itself padding sees is a matter of taste.
    is_padding = hidden.all(axis=-1) | hides.all(axis=-1)
    return Finding(
        "attention_mask",
        f"Wrong attention mask: {problem}. Mask as the reference does.",
        residual,
        carrier=carrier if variant.sees == search.UNLIMITED else None,
        module=_last_to_hold_mask(evidence) if base.masks and not variant.masks else None,
        is_decisive=not np.array_equal(hidden[~is_padding], hides[~is_padding]) or bool(is_padding.all()),
    )


def rope_pairing(evidence: Evidence) -> Finding | None:
    if not (base := evidence.attention) or not base.rope:
        return None
    variants = [replace(base, rope=replace(base.rope, interleaved=interleaved)) for interleaved in (False, True)]
    if not (confirmed := evidence.confirm(base, variants, evidence.port_as_stored)):
        return None
    ours, theirs = (_pairing(form.rope) for form in (confirmed[0], base))
    if ours != theirs and not any(link.layout and link.layout.pairs for link in evidence.source_links):
        text = f"Wrong RoPE pairing: the port rotates {ours}; the reference rotates {theirs}. Use the reference's."
        return Finding("rope_pairing", text, confirmed[1])
    text = (
        f"Wrong RoPE pairing: the port rotates {ours}, but the rows of its query or key weights are in another order. "
        "Permute both within each of their own heads, or neither."
    )
    return Finding("rope_pairing", text, confirmed[1], "weights")


def rope_base(evidence: Evidence) -> Finding | None:
    if not (base := evidence.attention) or not base.rope or not evidence.departs_from(base):
        return None
    bases = (*(number for number in evidence.port_numbers if number >= 100), *search.BASES)
    variants = [replace(base, rope=replace(base.rope, base=one)) for one in dict.fromkeys(bases)]
    if not (confirmed := evidence.confirm(base, variants)):
        return None
    # Noise may leave several bases that fit; a table of the port's then tells them apart.
    limit = 1.3 * confirmed[1] + evidence.precision.exact / 10
    ropes = [form.rope for form in variants if form.rope and evidence.port.residual(form) <= limit]
    tables = ((rope, _table_of_angles(evidence, base, rope)) for rope in ropes)
    rope, carrier = next((found for found in tables if found[1]), (ropes[0], _rotated(evidence)))
    ours = f"{'about ' if len(ropes) > 1 and rope.base not in evidence.port_numbers else ''}{rope.base:,.0f}"
    text = f"Wrong RoPE base (theta): the port uses {ours} and the reference {base.rope.base:,.0f}."
    return Finding("rope_base", f"{text} Use the reference's.", confirmed[1], carrier=carrier)


def rope_extent(evidence: Evidence) -> Finding | None:
    if not (base := evidence.attention) or not (rope := base.rope):
        return None
    problems: dict[Rope | None, str] = {
        None: "the port does not rotate its queries and keys",
        replace(rope, backwards=True): "the port rotates the wrong way, so a sign is flipped",
    }
    for fraction in search.FRACTIONS:
        problems[replace(rope, fraction=fraction)] = (
            f"the port rotates {fraction:.0%} of a head, not {rope.fraction:.0%}"
        )
    if not (confirmed := evidence.confirm(base, (replace(base, rope=other) for other in problems))):
        return None
    return Finding("rope", f"Wrong RoPE: {problems[confirmed[0].rope]}. Rotate as the reference does.", confirmed[1])


def swapped_projections(evidence: Evidence) -> Finding | None:
    if not (base := evidence.attention):
        return None
    parts = dict(zip(_ROLES, (base.query, base.key, base.value), strict=True))
    casts = {
        replace(base, query=parts[roles[0]], key=parts[roles[1]], value=parts[roles[2]]): roles
        for roles in product(_ROLES, repeat=3)
        if search.fit_together(evidence.port, (parts[roles[0]], parts[roles[1]], parts[roles[2]]), base.width)
    }
    if confirmed := evidence.confirm(base, casts):
        used = ", ".join(casts[confirmed[0]])
        text = f"The projections are swapped: for query, key, value the port uses the reference's {used}."
        return Finding(
            "swapped", f"{text} Load them, or the fused parts, in the port's order.", confirmed[1], "weights"
        )
    if confirmed := evidence.confirm(base, _other_splits(evidence, base), evidence.port_as_stored):
        text = (
            "The parts of a fused projection are swapped or interleaved: queries, keys and values do not lie where the "
            "port splits them. Fuse or split the weight in the order that the port reads it."
        )
        return Finding("swapped", text, confirmed[1], "weights")
    return None


def heads(evidence: Evidence) -> Finding | None:
    if not (base := evidence.attention):
        return None
    is_per_head = any(one.shape[1] > 1 for one in base.masks)
    counts = [] if is_per_head else search.head_counts(evidence.port, base.key, base.width)
    variants = [
        replace(base, heads=count, scale=base.scale * (count / base.heads) ** power)
        for count, power in product(counts, (0.5, 0))
    ]
    if not (confirmed := evidence.confirm(base, [replace(base, tiled=not base.tiled), *variants])):
        return None
    if confirmed[0].heads == base.heads:
        text = "The shared key and value heads are repeated in the wrong order. Repeat each in place: 0 0 1 1."
        return Finding("heads", text, confirmed[1])
    text = f"Wrong number of heads: the port has {confirmed[0].heads} and the reference {base.heads}."
    return Finding("heads", f"{text} Use the reference's.", confirmed[1])


def _other_splits(evidence: Evidence, base: Attention) -> Iterator[Attention]:
    """The attention on every other reading of a fused array, the reference's or the port's."""
    step, shared = evidence.port_as_stored, len(evidence.reference.sources)
    own = [shared + at for at, source in enumerate(evidence.port_sources) if _is_right_layer(evidence, source)][:2]
    ropes = [replace(base.rope, interleaved=style) for style in (False, True)] if base.rope else [None]
    shapes = [part.read(step).shape for part in (base.query, base.key)]
    for fresh in (evidence.projections, own):
        for query, key, value in search.triples(step, fresh, base.width):
            parts = ((query, base.query), (key, base.key), (value, base.value))
            is_moved = not all(np.array_equal(part.read(step), right.read(step)) for part, right in parts)
            if value.window and is_moved and [part.read(step).shape for part in (query, key)] == shapes:
                yield from (replace(base, query=query, key=key, value=value, rope=rope) for rope in ropes)


def _is_right_layer(evidence: Evidence, source: Use) -> bool:
    links = evidence.pairing.links(source)
    return evidence.pairing.must_match(source) and all(link.error <= evidence.noise.tolerance(link) for link in links)


def _last_to_hold_mask(evidence: Evidence) -> Call | None:
    """The innermost call that was given a mask: if it is not the attention, it failed to pass the mask on."""
    port = evidence.pairing.port
    for call in port.lineage(evidence.module):
        if any(is_mask(use.array) and use.array.min() != use.array.max() for use in port.inputs(call)):
            return call
    return None


def _hiding(form: Attention) -> str:
    return "is causal" if form.sees == search.CAUSAL else "masks some tokens"


def _pairing(rope: Rope | None) -> str:
    return "neighbouring channels (interleaved)" if rope and rope.interleaved else "the two halves of each head"


def _rotated(evidence: Evidence) -> Use | None:
    """The result of a child that only rotates: as long as its input, and like nothing in the reference."""
    for source in evidence.port_sources:
        if source.is_output and source.call and not source.call.weights:
            lengths = [
                np.linalg.norm(single(use.array)) for use in (source, *evidence.pairing.port.inputs(source.call))
            ]
            if np.isclose(lengths[1:], lengths[0], rtol=evidence.precision.rounding).any() and not evidence.is_right(
                source
            ):
                return source
    return None


def _table_of_angles(evidence: Evidence, form: Attention, rope: Rope) -> Use | None:
    """A source of the port that holds the last token's angles, or their sines, or the frequencies."""
    last = form.key.read(evidence.port).shape[1] - 1
    angles = np.abs(rope.angles(np.array(last), form.head_size)).ravel()[1:]
    for source in evidence.port_sources:
        if (
            is_float(source.array)
            and source.array.size <= 4 * form.head_size * form.key.read(evidence.port)[..., 0].size
        ):
            values = single(source.array).ravel()
            for wanted in (np.sin(angles), angles, angles / last):
                if all(np.isclose(values, one, rtol=evidence.precision.rounding, atol=0).any() for one in wanted):
                    return source
    return None
