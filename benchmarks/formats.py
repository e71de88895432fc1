"""Every format against its own library: reading all tensors, and converting to each format that we write.

Conversions are whole processes. Scripts are slow, so by default only the pairs with safetensors on one side get one.
"""

import argparse
from pathlib import Path

import safetensors.numpy

from benchmarks import format_scripts, harness
from benchmarks.format_scripts import FORMATS, WRITABLE
from benchmarks.weights import decoder_shapes, random_weights


def read_row(name: str, weights: Path, source: Path, options: argparse.Namespace) -> list[str]:
    """Has the format's library write `source`, then races it at reading."""
    _, theirs = format_scripts.write_and_read(FORMATS[name], weights, source, options)
    ours, _ = format_scripts.our_read(source, options)
    return [name, FORMATS[name].library, f"{ours:.3f} s", f"{theirs:.3f} s", f"{theirs / ours:.1f}x"]


def conversion_row(name: str, source: Path, options: argparse.Namespace) -> list[str]:
    outputs = {target: source.with_name(f"out-{FORMATS[target].file}") for target in WRITABLE}
    contenders = {target: harness.weightport("convert", source, output) for target, output in outputs.items()}
    # TensorFlow's Python may have no other library.
    has_every_script = name == "safetensors" or (options.every_script and name != "tensorflow")
    for target in WRITABLE if has_every_script else ["safetensors"]:
        paths = (source, outputs[target])
        contenders[f"{target} script"] = format_scripts.conversion(FORMATS[name], FORMATS[target], paths, options)
    results = harness.race(contenders, options.conversions, lambda _: list(map(harness.remove, outputs.values())))
    return [name, *(cell(results[target], results.get(f"{target} script")) for target in WRITABLE)]


def cell(ours: harness.Result, script: harness.Result | None) -> str:
    return f"{ours.seconds:.2f} s" + (f" ({script.seconds / ours.seconds:.1f}x)" if script else "")


def copy_limit(weights: Path) -> float:
    copy = weights.with_name("copy")
    command = ["dd", f"if={weights}", f"of={copy}", "bs=4M", "conv=fsync"]
    return harness.race({"dd": command}, 3, lambda _: harness.remove(copy))["dd"].seconds


def main() -> None:
    parser = harness.arguments(__doc__, runs=2)
    parser.add_argument("--width", type=int, default=512, help="the model's width; the default gives 250 MB")
    parser.add_argument("--conversions", type=int, default=1, help="runs of each conversion; the best counts")
    parser.add_argument("--every-script", action="store_true", help="race a script for every pair")
    options = format_scripts.parse_options(parser)
    arrays = random_weights(decoder_shapes(12, options.width, 2 * options.width, 120 * options.width), "float32")
    reads = []
    with harness.workspace(options.folder) as folder:
        weights = folder / "weights.safetensors"
        safetensors.numpy.save_file({name.replace(".", "_"): array for name, array in arrays.items()}, weights)
        print(f"{weights.stat().st_size / 1e6:,.0f} MB; `dd conv=fsync` copies it in {copy_limit(weights):.2f} s.")
        print("In brackets: how many times longer a script takes.\n")
        harness.print_header("from / to", *WRITABLE)
        for name in options.formats:
            source = folder / FORMATS[name].file
            reads.append(read_row(name, weights, source, options))
            harness.print_row(*conversion_row(name, source, options))
            harness.remove(source)
    print()
    harness.print_header("format", "peer", "read", "peer's read", "speed-up")
    for row in reads:
        harness.print_row(*row)


if __name__ == "__main__":
    main()
