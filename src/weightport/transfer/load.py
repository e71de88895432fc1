"""`weightport.load`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Unpack

from weightport import frameworks
from weightport.core.arguments import as_patterns
from weightport.core.collection import collector_paused
from weightport.core.errors import LoadError
from weightport.frameworks import Template
from weightport.frameworks.filling import copies_of_overwritten
from weightport.sources.open import OpenOptions, borrow
from weightport.tensors.casts import Overflow
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.report import Report
from weightport.transfer.loading import bookkeeping, layouts, origins, renaming, squares
from weightport.transfer.loading.matching import Match, Policy, match
from weightport.transfer.loading.options import as_segments, check_layout_options
from weightport.transfer.loading.supply import Supply
from weightport.transfer.preparing import prepare

Texts = str | Iterable[str]


@collector_paused()
def load(
    source: Any,
    into: Any,
    *,
    recipe: Any = None,
    params: Mapping[str, Any] | None = None,
    config: Any = None,
    inverse: bool = False,
    accept_guesses: bool = False,
    subtree: str = "",
    strip: Texts = (),
    convention: str | None = None,
    layers: Mapping[str, str] | None = None,
    strict: bool = True,
    allow_missing: Texts = (),
    allow_unused: Texts = (),
    dtype: Any = None,
    overflow: Overflow = "error",
    device: Any = None,
    **options: Unpack[OpenOptions],
) -> tuple[Any, Report]:
    """Fill a model or a tree of arrays from `source`, and return it with a report.

    Mutable models are filled in place; immutable and abstract ones come back new. A missing, unused or misshapen tensor
    is an error, raised before anything is written. The model keeps its dtypes, devices, shardings and ties.

    Args:
        recipe: changes names and layouts first. With none, layouts follow from the layer types.
        subtree: load only what lies under this prefix.
        strip: segments to ignore in names, such as "_orig_mod".
        convention: whose layouts the source has ("torch", "mlx", "linen", ...), if it does not say.
        layers: layer types by path pattern, such as {"up*": "conv_transpose"}, where neither side shows them.
        allow_missing, allow_unused: `fnmatch` patterns. `strict=False` allows everything.
        dtype: "source" keeps the stored dtypes; a float type replaces the model's.
        device: where abstract arrays go.
    """
    check_layout_options(convention, layers or {})
    segments = as_segments(strip)
    policy = _policy(allow_missing if strict else "*", allow_unused if strict else "*", dtype, overflow)
    template = _template(into)
    with borrow(source, **options) as opened:
        whole = replace(opened, tensors={**opened.tensors, **copies_of_overwritten(template, opened)})
        steps = {"subtree": subtree, "recipe": recipe, "params": params, "config": config, "inverse": inverse}
        prepared = prepare(whole, **steps, overflow=overflow, allow_unused=policy.allow_unused)
        if prepared.plan is not None and not accept_guesses:
            prepared.plan.require_accepted()
        supply = Supply.of(prepared.checkpoint) if prepared.plan is None else Supply.of_plan(prepared.plan)
        supply = renaming.strip(supply.with_layers_of(whole), template, segments)
        target = layouts.Target(template, layers or {})
        adapted = _adapted(supply, target, convention)
        doubt = squares.doubt(whole, supply, adapted, target)
        matched = match(replace(adapted, advice=doubt or adapted.advice), template, policy)
        if doubt:
            raise LoadError(doubt)
        return _write(matched, template, device)


@collector_paused()
def load_into(
    checkpoint: Checkpoint,
    template: Template,
    *,
    allow_missing: Texts = (),
    allow_unused: Texts = (),
    dtype: Any = None,
) -> tuple[Any, Report]:
    """`load` for a checkpoint that has the template's own names and layouts."""
    policy = _policy(allow_missing, allow_unused, dtype, "error")
    return _write(match(Supply.of(checkpoint), template, policy), template, None)


def _template(model: Any) -> Template:
    template = Template(model)
    if template.root.adapter is None:
        raise LoadError(f"`into` must be a model or a tree of arrays, not {_described(model)}.")
    return template


def _described(value: Any) -> str:
    return f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"


def _policy(allow_missing: Texts, allow_unused: Texts, dtype: Any, overflow: Overflow) -> Policy:
    missing = as_patterns(allow_missing, "allow_missing", LoadError)
    return Policy(missing, as_patterns(allow_unused, "allow_unused", LoadError), dtype, overflow)


def _adapted(supply: Supply, target: layouts.Target, convention: str | None) -> Supply:
    """The supply under the model's names and in its layouts, as far as that takes no recipe."""
    template, checkpoint = target.template, supply.checkpoint
    supply = renaming.respell(supply, template)
    stated = convention or origins.stated_convention(checkpoint)
    if stated is None and origins.has_been_converted(checkpoint):
        return supply  # A recipe has had its say.
    if checkpoint.format in ("npy-sequence", "npy") and not supply.tensors.keys() <= template.slots.keys():
        return renaming.name_by_position(supply, template)
    supply = bookkeeping.without_keras_optimizer(supply, template)
    supply = renaming.adapt_weight_norm(supply, template)
    return bookkeeping.with_the_models_counters(target.adapt(supply, stated), template)


def _write(matched: Match, template: Template, device: Any) -> tuple[Any, Report]:
    frameworks.fill(template, matched.tensors, device=device)
    return template.put(matched.values), matched.report
