"""How often `compare` names the right module and cause for faults injected into ports, and how long it takes.

python -m benchmarks.faults                      # every port, with tiny random weights
python -m benchmarks.faults llama --size real    # pretrained weights, which are downloaded
python -m benchmarks.faults --speed              # a 135M-parameter, 30-layer model, and growth with depth
"""

import argparse
import re
from collections.abc import Iterator
from dataclasses import dataclass

import weightport as wp
from benchmarks.harness import print_header, print_row, race_calls
from benchmarks.ports import DEVELOPMENT, HELD_OUT, Case, Cause, Fault, build

# The dtypes of the reference and of the port.
PRECISIONS = {"float32": ("float32", "float32"), "bfloat16": ("bfloat16", "bfloat16"), "mixed": ("float32", "bfloat16")}
_SWAPS = (Cause.SWAPPED_WEIGHTS, Cause.SWAPPED_PARTS, Cause.SWAPPED_LAYERS)
KINDS = {cause: "swapped" if cause in _SWAPS else cause.value for cause in Cause}


@dataclass(frozen=True)
class Outcome:
    fault: Fault
    comparison: wp.Comparison
    noise: float
    """The error of the right port's output."""

    @property
    def moves_output(self) -> bool:
        return self.comparison.output_error > 2 * self.noise

    @property
    def is_located(self) -> bool:
        parent = re.sub(r"(^|[./])[^./]*$", "", self.fault.path)
        return not self.comparison.ok and self.comparison.first.path in (self.fault.path, parent)

    @property
    def kind(self) -> str | None:
        first = self.comparison.first
        return first.cause.kind if first and first.cause else None

    @property
    def has_right_cause(self) -> bool:
        return self.fault.cause is not None and self.kind == KINDS[self.fault.cause]

    @property
    def has_wrong_cause(self) -> bool:
        """A fault with no label may be given a cause that the labels have no word for, but none that they have."""
        if self.fault.cause is None:
            return self.kind in KINDS.values()
        return self.kind is not None and not self.has_right_cause


def compare_port(case: Case, reference: wp.Trace) -> wp.Comparison:
    return wp.compare(reference, wp.trace(case.loaded(), case.run))


def inject_faults(case: Case, reference: wp.Trace, noise: float) -> Iterator[Outcome]:
    for fault in case.faults:
        yield Outcome(fault, compare_port(case.with_fault(fault), reference), noise)


def measure_accuracy(names: list[str], size: str, precision: str, right_only: bool) -> None:
    print_header("port", "right port", "faults that move the output", "located", "right cause", "wrong cause")
    reference_dtype, dtype = PRECISIONS[precision]
    everything = []
    for name in names:
        case = build(name, size, dtype, reference_dtype=reference_dtype)
        reference = wp.trace(case.reference, case.run_reference)
        right = compare_port(case, reference)
        outcomes = [] if right_only else list(inject_faults(case, reference, right.output_error))
        verdict = f"ok, error {right.output_error:.0e}, coverage {right.coverage:.0%}" if right else "FALSE ALARM"
        print_row(name, verdict, *_counts(outcomes))
        everything += [(name, outcome) for outcome in outcomes]
    print_row("all", "", *_counts([outcome for _, outcome in everything]))
    for name, outcome in everything:
        fault, first = outcome.fault, outcome.comparison.first
        if not outcome.is_located or outcome.kind != KINDS.get(fault.cause):
            found = f"{first.path!r}, {outcome.kind}" if first else "ok"
            error = outcome.comparison.output_error
            print(f"{name} {fault.name} ({fault.path!r}, {fault.cause}): {found}; output error {error:.0e}")


def _counts(outcomes: list[Outcome]) -> list[str]:
    moving = [outcome for outcome in outcomes if outcome.moves_output]
    labelled = [outcome for outcome in moving if outcome.fault.cause]
    return [
        f"{len(moving)} of {len(outcomes)}",
        str(sum(outcome.is_located for outcome in moving)),
        f"{sum(outcome.has_right_cause for outcome in labelled)} of {len(labelled)}",
        str(sum(outcome.has_wrong_cause for outcome in outcomes)),
    ]


def measure_speed(size: str) -> None:
    print_header("layers", "right port", "fault in the last layer")
    case = build("llama", size)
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
    options = parser.parse_args()
    if options.speed:
        measure_speed(options.size or "real")
        return
    groups = {"development": DEVELOPMENT, "held-out": HELD_OUT}
    names = [name for word in options.ports or groups for name in groups.get(word, [word])]
    measure_accuracy(names, options.size or "tiny", options.precision, options.right_only)


if __name__ == "__main__":
    main()
