"""Fuzz one parser with atheris. Any outcome but a result or a WeightportError is a finding, as is a hang or a hog.

A finding's input is saved in the current folder; `python -m fuzz TARGET --replay FILE` shows it again.
"""

import argparse
import multiprocessing
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from fuzz.targets import TARGETS, attempt, write_seeds

MAX_INPUT_BYTES = 16_384
MAX_MEMORY_MB = 512
MAX_SECONDS = 20  # For one input, under instrumentation that makes Python many times slower.


def main() -> None:
    parser = argparse.ArgumentParser("python -m fuzz", description=__doc__)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--corpus", type=Path, help="a folder that keeps interesting inputs from run to run")
    parser.add_argument("--replay", type=Path, help="run one saved input, without atheris")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="weightport-fuzz-") as temporary:
        folder = Path(temporary)
        # In another process, so that the libraries which write the seeds count against no limit.
        writer = multiprocessing.Process(target=write_seeds, args=(options.target, folder))
        writer.start()
        writer.join()
        if writer.exitcode:
            sys.exit("The seeds could not be made.")
        seeds = folder / "seeds"
        run = partial(attempt, options.target, folder)
        if options.replay:
            run(options.replay.read_bytes())
        else:
            fuzz(run, options.target, [options.corpus or seeds, seeds], options.minutes)


def fuzz(run: Callable[[bytes], None], target: str, corpora: list[Path], minutes: float) -> None:
    import atheris

    corpora[0].mkdir(parents=True, exist_ok=True)
    flags = {
        "max_total_time": max(1, round(60 * minutes)),
        "max_len": MAX_INPUT_BYTES,
        "rss_limit_mb": MAX_MEMORY_MB,
        "timeout": MAX_SECONDS,
        "artifact_prefix": f"{target}-",
    }
    atheris.Setup([sys.argv[0], *map(str, corpora), *(f"-{key}={value}" for key, value in flags.items())], run)
    # weightport imports its parts when they are first needed, so the hook stays on while it runs.
    with atheris.instrument_imports(include=["weightport"], enable_loader_override=False):
        atheris.Fuzz()


if __name__ == "__main__":
    main()
