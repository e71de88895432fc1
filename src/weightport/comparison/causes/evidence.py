"""Everything that is known about one step on which the runs disagree, for causes to be tested against."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from weightport.comparison.arrays.layouts import align
from weightport.comparison.arrays.numerics import RELATED, SINGLE, is_float, relative_error, single
from weightport.comparison.pairing.calls import Pairing
from weightport.comparison.pairing.links import Link, assemble
from weightport.comparison.pairing.misplaced_weights import Misplaced, find_misplaced
from weightport.comparison.pairing.noise import Noise, Precision
from weightport.comparison.pairing.runs import Use
from weightport.comparison.replay.activations import Activation, fit_activation
from weightport.comparison.replay.attention import Attention
from weightport.comparison.replay.attention_search import fit_attention
from weightport.comparison.replay.linear import Linear, fit_linear
from weightport.comparison.replay.norms import Norm, fit_norm
from weightport.comparison.replay.steps import Form, Step
from weightport.tracing import Call

F = TypeVar("F", bound=Form)

_MOST_PROJECTIONS = 5
_MOST_HELPERS = 8
# Rounding alone can leave a known formula this many times further from a step than usual.
_ALIKE = 3
# A cause has to fit the port this many times better than the reference's own computation does.
_BETTER = 3


@dataclass(frozen=True, eq=False)
class Evidence:
    """The step is replayed in the reference's layout, once on the reference's arrays and once on the port's."""

    pairing: Pairing
    link: Link
    noise: Noise
    known_forms: dict[Hashable, list[Any]]
    """Shared by all steps: layers repeat, and so do the results of the slow searches for their formulas."""
    blamed: Call | None = None
    """The module that is known to be wrong, once one is. Weights of the layers inside it are then suspect too."""

    @property
    def precision(self) -> Precision:
        return self.noise.precision

    @property
    def is_quiet(self) -> bool:
        """Whether rounding alone may explain the error."""
        return self.link.error <= self.noise.tolerance(self.link)

    @cached_property
    def module(self) -> Call | None:
        return self.blamed or self.pairing.port.author(self.link.port)

    @cached_property
    def origin(self) -> Use:
        """Where the reference computed the values, which it may since have reshaped."""
        first = self.pairing.reference.relatives(self.link.reference)[0]
        relayout = align(self.link.reference.array, first.array)
        return first if relayout and relayout.error == 0 else self.pairing.reference.origin(self.link.reference)

    @cached_property
    def expected(self) -> np.ndarray:
        return single(self.origin.array)

    @cached_property
    def found(self) -> np.ndarray | None:
        """The port's values laid out like `expected`, if it has them all."""
        layout, relayout = self.link.layout, align(self.link.reference.array, self.origin.array)
        if not (self.link.covers_reference and layout and relayout):
            return None
        if self.link.error > RELATED and self.link.is_whole:
            # Values this different can't show their layout, so take that of an input of the same shapes.
            layouts = (link.layout for link in self.source_links if link.layout and link.is_whole)
            layout = next(
                (one for one in layouts if (one.source, one.target) == (layout.source, layout.target)), layout
            )
        return relayout.layout.apply(layout.apply(single(self.link.port.array)))

    @cached_property
    def port_sources(self) -> list[Use]:
        return self.pairing.port.sources(self.link.port)

    @cached_property
    def source_links(self) -> list[Link]:
        return [link for source in self.port_sources for link in self.pairing.links(source)]

    @cached_property
    def reference(self) -> Step:
        """The step as the reference took it."""
        output = single(self._step.array)
        is_comparable = self._step is self.origin and self.found is not None
        with np.errstate(all="ignore"):
            discrepancy = np.abs(self.found - output) if is_comparable else np.zeros_like(output)
        return Step([source.array for source in self._sources], output, discrepancy)

    @cached_property
    def port(self) -> Step:
        """The same step with the port's values, or the reference's where the port never showed its own."""
        return self._port_step(reorder_pairs=True)

    @cached_property
    def port_as_stored(self) -> Step:
        """Like `port`, but with rotary pairs left in the port's order, and the port's own sources appended."""
        step = self._port_step(reorder_pairs=False)
        return replace(step, sources=[*step.sources, *(source.array for source in self.port_sources)])

    @cached_property
    def activation(self) -> Activation | None:
        if self._weights_of_step or self.found is None:
            return None
        # A fit on arrays that the port shows too reaches further back than one on the reference's alone.
        shared = [position for position, source in enumerate(self._sources) if self._twins(source)]
        every = range(len(self._sources))
        fits = (self._fitted(partial(fit_activation, self.reference, among, self._exact)) for among in (shared, every))
        search = partial(next, filter(None, fits), None)
        is_quiet_in_half = self.pairing.spacing > SINGLE and self.is_quiet
        return self._known_or_fitted((Activation, *shared), search) if is_quiet_in_half else search()

    @cached_property
    def norm(self) -> Norm | None:
        epsilons = [number for number in self.reference_numbers if 0 < number < 0.1]
        author = self.pairing.reference.author(self._step)
        if self.pairing.reference.trace.children(author) and self.is_quiet:
            return None  # A norm written out between other modules is too rare to look for in every quiet step.
        return self._fitted(lambda: fit_norm(self.reference, self._weights_of_step, epsilons, self._exact))

    @cached_property
    def attention(self) -> Attention | None:
        if self.found is None or not self.projections or self.activation or self.norm:
            return None
        search = partial(fit_attention, self.reference, self.projections, self.reference_numbers, self._exact)
        return self._known_or_fitted((Attention, *self.projections), lambda: self._fitted(search))

    @cached_property
    def projections(self) -> list[int]:
        """The positions of the latest sources that no child has worked on further, as far as both runs show."""
        run, author = self.pairing.reference, self.pairing.reference.author(self._step)
        if author in run.layers and not run.trace.children(author):
            return []
        shown = {source.call for source in self._sources if source.is_output and self._twins(source)}
        fresh = []
        for position, source in enumerate(self._sources):
            takers = [use.call for use in run.relatives(source) if source.time <= use.time < self._step.time]
            inputs = [use for call in takers if call and call is not author for use in run.inputs(call)]
            users = {use.call for use in inputs if use.time >= source.time and run.family(use) == run.family(source)}
            is_spent = users & shown if self._twins(source) else users
            if not is_spent and is_float(source.array) and source.array.ndim > 1:
                fresh.append(position)
        return fresh[:_MOST_PROJECTIONS]

    @cached_property
    def reference_numbers(self) -> list[float]:
        return _numbers(self.pairing.reference.author(self._step))

    @cached_property
    def port_numbers(self) -> list[float]:
        helpers = [call for call in self.pairing.port.trace.children(self.module) if not call.weights]
        return _numbers(self.module, *helpers[:_MOST_HELPERS])

    @cached_property
    def misplaced(self) -> Misplaced:
        fallback = self.pairing.reference.author(self.origin)
        return find_misplaced(self.pairing, self.module, fallback, inner=self.blamed is not None)

    @cached_property
    def declared_epsilons(self) -> tuple[float, float] | None:
        """The `eps` settings of the port's module and the reference's, if both have one and they differ."""
        calls = (self.module, self.pairing.reference.author(self.origin))
        ours, theirs = (call.attributes.get("eps") if call else None for call in calls)
        return (ours, theirs) if isinstance(ours, float) and isinstance(theirs, float) and ours != theirs else None

    def is_right(self, source: Use) -> bool:
        """Whether an array of the port is one that the reference has."""
        return any(link.error <= self.noise.tolerance(link) for link in self.pairing.links(source))

    def departs_from(self, form: Form) -> bool:
        """Whether the port's step is visibly not this form, while the reference's is."""
        return self.port.residual(form) > max(self.precision.visible, _BETTER * self.reference.residual(form))

    def confirm(self, base: F, variants: Iterable[F], step: Step | None = None) -> tuple[F, float] | None:
        """The variant that reproduces the port's output where `base` does not, with its residual."""
        step, unchanged = step or self.port, min(self.port.residual(base), 1.0)
        if not self.departs_from(base) or not (best := step.best(variants, self.precision.exact)):
            return None
        is_borrowed = any(at < len(self._sources) and not self._twins(self._sources[at]) for at in best.operands)
        inherited = 2 * self.noise.level if is_borrowed else 0
        limit = max(self.precision.rounding + inherited, self.precision.unexplained * unchanged)
        return (best, step.residual(best)) if step.residual(best) <= min(limit, unchanged / _BETTER) else None

    def reproduces(self, predicted: np.ndarray, recorded: np.ndarray) -> bool:
        """Whether a prediction from the reference's values leaves only the noise, and little of the difference."""
        unchanged = min(self.link.error, 1.0)
        limit = min(max(self.precision.rounding, 3 * self.noise.level), unchanged / 6)
        return unchanged > self.precision.visible and relative_error(predicted, recorded) <= limit

    def unseen_layers(self) -> Iterator[tuple[int, Use, Linear]]:
        """The sources that come from linear layers and that the port never shows: position, input and layer."""
        for position, source in enumerate(self._sources):
            if source.is_output and not self._twins(source) and (linear := self._linear_behind(source)):
                yield position, *linear

    def only_passes_noise_on(self) -> bool:
        """Whether the reference's computation gives the port's output too, so that the error came in with the input."""
        if self.found is None or self.link.error > self.precision.ceiling:
            return False
        if form := self.norm or self.activation or self.attention:
            return self.port.residual(form) <= self.link.error / 4
        if not self.linear or self.hidden_layer:
            return False
        return relative_error(self.linear.of(self.port.sources[0]), self.found) <= self.link.error / 4

    def is_lost_to_cancellation(self) -> bool:
        """Whether the error is what a norm loses if it takes the variance as E[x^2] - E[x]^2, as Flax's do."""
        if self.link.error > self.precision.ceiling or not self.norm:
            return False
        return self.port.residual(self.norm) <= 2 * SINGLE * self.norm.cancellation(self.port)

    @cached_property
    def linear(self) -> Linear | None:
        """The reference's layer, if it is a linear one."""
        found = self._linear_behind(self.origin)
        return found[1] if found else None

    def _linear_behind(self, use: Use) -> tuple[Use, Linear] | None:
        run, call = self.pairing.reference, use.call
        inputs = run.inputs(call) if call and call in run.layers and use.is_output else []
        if not inputs or not is_float(inputs[0].array):
            return None
        linear = fit_linear(inputs[0].array, use.array, run.read_all(call), self._reference_precision.rounding)
        return (inputs[0], linear) if linear and not linear.activated else None

    @cached_property
    def hidden_layer(self) -> tuple[Use, Linear] | None:
        """The input and matrix of the reference's layer, if the port does that work and more in one call."""
        is_paired = self.module is not None and self.origin.call in self.pairing.counterparts[self.module]
        if self.found is None or is_paired:
            return None
        found = self._linear_behind(self.origin)
        return None if not found or self._twins(found[0]) else found

    @property
    def _step(self) -> Use:
        return self.pairing.reference.relatives(self.hidden_layer[0])[0] if self.hidden_layer else self.origin

    @cached_property
    def _sources(self) -> list[Use]:
        return self.pairing.reference.sources(self._step)

    @cached_property
    def _weights_of_step(self) -> dict[str, np.ndarray]:
        run = self.pairing.reference
        call = run.author(self._step)
        return run.read_all(call) if call in run.layers and not run.trace.children(call) else {}

    @cached_property
    def _reference_precision(self) -> Precision:
        return Precision.of(self.pairing.reference_spacing)

    @property
    def _exact(self) -> float:
        return self._reference_precision.exact

    def _known_or_fitted(self, label: Hashable, search: Callable[[], F | None]) -> F | None:
        """The formula of an earlier step of the same shapes if it fits this one, or else the result of a search."""
        shapes = tuple((array.shape, array.dtype) for array in (*self.reference.sources, self.reference.output))
        searched: list[F | None] = self.known_forms.setdefault((label, shapes), [])
        known = self.reference.best(filter(None, searched))
        misfit = self.reference.residual(known) / self._reference_precision.rounding if known else np.inf
        if misfit <= 1:
            return known
        # Where nothing looks wrong, a search is worth its time only for a step unlike those searched so far.
        if self.is_quiet and (misfit <= _ALIKE or None in searched):
            return None
        searched.append(search())
        return searched[-1]

    def _fitted(self, fit: Callable[[], F | None]) -> F | None:
        form = fit() if self.found is not None and self.expected.ndim else None
        limit = max(self._reference_precision.rounding, self.precision.unexplained * min(self.link.error, 1))
        return form if form and self.reference.residual(form) <= limit else None

    def _twins(self, source: Use) -> list[Link]:
        """The port's right arrays that make up a source of the reference."""
        claims = [link for link in self.pairing.claims(source) if link.error <= self.noise.tolerance(link)]
        whole = [link for link in claims if link.covers_reference]
        chosen = [min(whole, key=lambda link: link.error)] if whole else claims
        return [link if link.reference.array is source.array else Link.between(link.port, source) for link in chosen]

    def _port_step(self, *, reorder_pairs: bool) -> Step:
        sources = [assemble(source.array, self._twins(source), reorder_pairs) for source in self._sources]
        found = self.expected if self.found is None else self.found
        if not self.hidden_layer:
            return replace(self.reference, sources=sources, output=found)
        linear = self.hidden_layer[1]

        def following(rows: np.ndarray) -> np.ndarray:
            return linear.of(rows) if rows.shape[1] == len(linear.matrix) else np.full((len(rows), outputs), np.inf)

        outputs = linear.matrix.shape[1]
        return replace(self.reference, sources=sources, observed=(following, found.reshape(-1, outputs)))


def _numbers(*calls: Call | None) -> list[float]:
    settings = (value for call in calls if call for value in call.attributes.values())
    return list(dict.fromkeys(value for value in settings if type(value) in (int, float)))  # type: ignore[misc]
