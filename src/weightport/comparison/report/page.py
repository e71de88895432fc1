"""A comparison as one HTML page, with no script and nothing to fetch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from html import escape
from importlib.resources import files
from string import Template
from typing import TYPE_CHECKING

from weightport.comparison.report import summary
from weightport.core.names import printable

if TYPE_CHECKING:
    from weightport.comparison.report.results import Comparison, ModuleResult

_WIDTH, _HEIGHT = 960, 300
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 16, 28, 36
_LOWEST_POWER, _HIGHEST_POWER = -8, 1


def render_page(comparison: Comparison) -> str:
    facts = summary.facts(comparison.first) if comparison.first else {}
    gaps = {label: ", ".join(names) for label, names in summary.gaps(comparison).items()}
    template = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.substitute(
        headline=_text(summary.headline(comparison)),
        verdict="ok" if comparison.ok else "wrong",
        frameworks=_text("Reference in {}, port in {}".format(*comparison.frameworks)),
        facts=_definitions(facts | summary.totals(comparison)),
        chart="\n".join(_chart(comparison.modules)),
        gaps=f"<h2>Not compared</h2>{_definitions(gaps)}" if gaps else "",
        modules="\n".join(_row(index, module) for index, module in enumerate(comparison.modules)),
    )


def _text(text: str) -> str:
    return escape(printable(text))


def _definitions(entries: Mapping[str, str]) -> str:
    items = "".join(f"<dt>{_text(label)}</dt><dd>{_text(text)}</dd>" for label, text in entries.items())
    return f"<dl>{items}</dl>"


def _chart(modules: tuple[ModuleResult, ...]) -> Iterator[str]:
    yield f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Relative error against depth">'
    for power in range(_LOWEST_POWER, _HIGHEST_POWER + 1):
        label = {_LOWEST_POWER: "0", _HIGHEST_POWER: "NaN", 0: "1"}.get(power, f"1e{power}")
        y = _y(10.0**power)
        yield f'<line class="grid" x1="{_LEFT}" x2="{_WIDTH - _RIGHT}" y1="{y}" y2="{y}"/>'
        yield f'<text x="{_LEFT - 8}" y="{y + 4}" text-anchor="end">{label}</text>'
    yield f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 8}" text-anchor="middle">module calls, in the order they end</text>'
    places = [round(_LEFT + (_WIDTH - _LEFT - _RIGHT) * (at + 0.5) / len(modules), 1) for at in range(len(modules))]
    limits = (f"{x},{_y(module.tolerance)}" for x, module in zip(places, modules, strict=True) if module.tolerance)
    yield f'<polyline class="tolerance" points="{" ".join(limits)}"/>'
    for index, (x, module) in enumerate(zip(places, modules, strict=True)):
        if module.error is not None:
            yield from _point(index, module, x, _y(module.error))
    yield "</svg>"


def _point(index: int, module: ModuleResult, x: float, y: float) -> Iterator[str]:
    name = _text(summary.module_name(module.path))
    if module.status == "first":
        anchor = "start" if x < _WIDTH / 2 else "end"
        yield f'<line class="marker" x1="{x}" x2="{x}" y1="{_TOP - 8}" y2="{_HEIGHT - _BOTTOM}"/>'
        yield f'<text class="marker" x="{x}" y="{_TOP - 14}" text-anchor="{anchor}">first divergence: {name}</text>'
    circle = f'<circle class="{module.status}" cx="{x}" cy="{y}" r="{6 if module.status == "first" else 3}"/>'
    yield f'<a href="#call-{index}"><title>{name}: {summary.number(module.error)}</title>{circle}</a>'


def _y(error: float) -> float:
    power = min(math.log10(max(error, 10.0**_LOWEST_POWER)), _HIGHEST_POWER)
    return round(_TOP + (_HEIGHT - _TOP - _BOTTOM) * (_HIGHEST_POWER - power) / (_HIGHEST_POWER - _LOWEST_POWER), 1)


def _row(index: int, module: ModuleResult) -> str:
    reference = "-" if module.reference_path is None else summary.module_name(module.reference_path)
    cells = (summary.module_name(module.path), reference, summary.number(module.error), module.status)
    details = {
        "type": module.type,
        "shape": str(list(module.shape)) if module.shape is not None else "",
        "reference's shape": str(list(module.reference_shape)) if module.reference_shape is not None else "",
        "layout": module.layout,
        "input error": summary.number(module.input_error),
        "tolerance": summary.number(module.tolerance),
    }
    line = "".join(f"<span>{_text(cell)}</span>" for cell in cells)
    body = _definitions({label: text for label, text in details.items() if text})
    attributes = f'id="call-{index}" class="{module.status.replace(" ", "-")}"{" open" * (module.status == "first")}'
    return f"<details {attributes}><summary>{line}</summary>{body}</details>"
