"""How often `compare` names the right module and cause for faults injected into ports, and how long it takes.

python -m benchmarks.faults                      # every port, with tiny random weights
python -m benchmarks.faults llama --size real    # pretrained weights, which are downloaded
python -m benchmarks.faults --twins              # mlx-lm's models against their twins in transformers
python -m benchmarks.faults --speed              # a 135M-parameter, 30-layer model, and growth with depth
"""

import argparse
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import weightport as wp
from benchmarks.harness import print_header, print_row, race_calls, workspace
from benchmarks.ports import DEVELOPMENT, HELD_OUT, Case, Cause, Fault, build

# The dtypes of the reference and of the port.
PRECISIONS = {"float32": ("float32", "float32"), "bfloat16": ("bfloat16", "bfloat16"), "mixed": ("float32", "bfloat16")}
_SWAPS = (Cause.SWAPPED_WEIGHTS, Cause.SWAPPED_PARTS, Cause.SWAPPED_LAYERS)
KINDS = {cause: "swapped" if cause in _SWAPS else cause.value for cause in Cause}
Trial = tuple[wp.Comparison, list["Outcome"]]
"""The comparison of a right port, and the outcome of each of its faults."""


@dataclass(frozen=True)
class Outcome:
    """What `compare` said of a fault, beside what it should have."""

    name: str
    path: str
    label: str | None
    comparison: wp.Comparison

    @property
    def is_located(self) -> bool:
        parent = re.sub(r"(^|[./])[^./]*$", "", self.path)
        return not self.comparison.ok and self.comparison.first.path in (self.path, parent)

    @property
    def kind(self) -> str | None:
        first = self.comparison.first
        return first.cause.kind if first and first.cause else None

    @property
    def has_right_cause(self) -> bool:
        return self.label is not None and self.kind == self.label

    @property
    def has_wrong_cause(self) -> bool:
        """A fault with no label may be given a cause that the labels have no word for, but none that they have."""
        if self.label is None:
            return self.kind in KINDS.values()
        return self.kind is not None and not self.has_right_cause


def compare_port(case: Case, reference: wp.Trace) -> wp.Comparison:
    return wp.compare(reference, wp.trace(case.loaded(), case.run))


def inject(case: Case, fault: Fault, reference: wp.Trace) -> Outcome:
    comparison = compare_port(case.with_fault(fault), reference)
    return Outcome(fault.name, fault.path, KINDS.get(fault.cause), comparison)


def try_port(name: str, size: str, precision: str, right_only: bool) -> Trial:
    reference_dtype, dtype = PRECISIONS[precision]
    case = build(name, size, dtype, reference_dtype=reference_dtype)
    reference = wp.trace(case.reference, case.run_reference)
    right = compare_port(case, reference)
    # A port that is all in bfloat16 loses nothing by a cast to it.
    faults = [fault for fault in case.faults if dtype == "float32" or fault.cause != Cause.PRECISION]
    return right, [] if right_only else [inject(case, fault, reference) for fault in faults]


def try_twins(model_type: str) -> Trial:
    from benchmarks.ports.twin_faults import mistakes
    from benchmarks.ports.twins import Twin

    with workspace() as folder:
        twin = Twin.build(model_type, folder)
        port = twin.loaded()
    reference = wp.trace(twin.reference, twin.run_reference)
    right, outcomes = wp.compare(reference, wp.trace(port, twin.run)), []
    for mistake in mistakes(port, 8, model_type):
        comparison = wp.compare(reference, wp.trace(mistake.made_in(port), twin.run))
        outcomes.append(Outcome(mistake.name, mistake.path, mistake.kind, comparison))
    return right, outcomes


def measure_accuracy(names: Iterable[str], attempt: Callable[[str], Trial]) -> None:
    print_header("port", "right port", "faults", "passed", "located", "right cause", "wrong cause")
    everything = []
    for name in names:
        right, outcomes = attempt(name)
        verdict = f"ok, error {right.output_error:.0e}, coverage {right.coverage:.0%}" if right else "FALSE ALARM"
        print_row(name, verdict, *_counts(outcomes))
        everything += [(name, outcome) for outcome in outcomes]
    print_row("all", "", *_counts([outcome for _, outcome in everything]))
    for name, outcome in everything:
        if not outcome.is_located or outcome.kind != outcome.label:
            first, error = outcome.comparison.first, outcome.comparison.output_error
            found = f"{first.path!r}, {outcome.kind}" if first else "ok"
            print(f"{name} {outcome.name} ({outcome.path!r}, {outcome.label}): {found}; output error {error:.0e}")


def _counts(outcomes: list[Outcome]) -> list[str]:
    return [
        str(len(outcomes)),
        str(sum(outcome.comparison.ok for outcome in outcomes)),
        str(sum(outcome.is_located for outcome in outcomes)),
        f"{sum(outcome.has_right_cause for outcome in outcomes)} of {sum(bool(one.label) for one in outcomes)}",
        str(sum(outcome.has_wrong_cause for outcome in outcomes)),
    ]


def measure_speed(size: str, precision: str) -> None:
    print_header("layers", "right port", "fault in the last layer")
    reference_dtype, dtype = PRECISIONS[precision]
    case = build("llama", size, dtype, reference_dtype=reference_dtype)
    layers, config = case.reference.model.layers, case.reference.config
    for depth in (len(layers) // 3, 2 * len(layers) // 3, len(layers)):
        case.reference.model.layers, config.num_hidden_layers = layers[:depth], depth
        reference = wp.trace(case.reference, case.run_reference)
        print_row(depth, *(_seconds(reference, port) for port in (case, case.with_fault("deep_rope_base"))))


def _seconds(reference: wp.Trace, case: Case) -> str:
    port = wp.trace(case.loaded(), case.run)
    return f"{race_calls({'compare': lambda: wp.compare(reference, port)}, runs=2)['compare']:.2f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ports", nargs="*", help='names of ports, or "development" or "held-out" (default: all)')
    parser.add_argument("--size", choices=("tiny", "real"), help="default: tiny, or real with --speed")
    parser.add_argument("--precision", choices=PRECISIONS, default="float32")
    parser.add_argument("--right-only", action="store_true", help="inject no faults")
    parser.add_argument("--speed", action="store_true")
    parser.add_argument("--twins", action="store_true", help="take mlx-lm's models as the ports")
    options = parser.parse_args()
    if options.speed:
        measure_speed(options.size or "real", options.precision)
    elif options.twins:
        from benchmarks.ports.twins import GROUPS

        measure_accuracy(_expanded(options.ports, GROUPS), try_twins)
    else:
        settings = (options.size or "tiny", options.precision, options.right_only)
        names = _expanded(options.ports, {"development": DEVELOPMENT, "held-out": HELD_OUT})
        measure_accuracy(names, lambda name: try_port(name, *settings))


def _expanded(words: list[str], groups: dict[str, Iterable[str]]) -> list[str]:
    return [name for word in words or groups for name in groups.get(word, [word])]


if __name__ == "__main__":
    main()
