"""Timing whole processes side by side."""

import argparse
import compileall
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

Command = Sequence[str | Path]

# A child starts with its parent's peak memory on its record, so a fresh, small process starts and measures it.
_MEASURE = """
import json, os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(json.dumps([time.perf_counter() - start, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)]))
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Result:
    seconds: float
    peak_bytes: int

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.peak_bytes / 1e6:,.0f} MB"


def arguments(description: str | None, runs: int = 7) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--runs", type=int, default=runs, help="runs of each contender; the best counts")
    parser.add_argument("--folder", type=Path, help="where to put the files (default: a temporary folder)")
    return parser


@contextmanager
def workspace(parent: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=parent, prefix="weightport-benchmark-") as folder:
        yield Path(folder)


def weightport(*words: str | Path) -> Command:
    return [sys.executable, "-m", "weightport", *words]


def script(code: str, *words: str | Path) -> Command:
    return [sys.executable, "-c", code, *words]


def measure(command: Command) -> Result:
    done = subprocess.run([sys.executable, "-S", "-c", _MEASURE, *command], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command} failed:\n{done.stderr}")
    return Result(*json.loads(done.stdout))


def race(
    contenders: Mapping[str, Command], runs: int, before: Callable[[str], object] = lambda name: None
) -> dict[str, Result]:
    """Each command's best time and highest peak over interleaved runs. `before(name)` runs untimed before each."""
    # An installed package has its bytecode; a checkout may not.
    compileall.compile_dir(Path(__file__).parents[1] / "src", quiet=1)
    results: dict[str, list[Result]] = {name: [] for name in contenders}
    for _ in range(runs):
        for name, command in contenders.items():
            before(name)
            os.sync()  # Nobody pays for the pages that the last one left dirty.
            results[name].append(measure(command))
    return {
        name: Result(min(run.seconds for run in found), max(run.peak_bytes for run in found))
        for name, found in results.items()
    }


def race_calls(
    contenders: Mapping[str, Callable[[], object]], runs: int, before: Callable[[str], object] = lambda name: None
) -> dict[str, float]:
    """Each function's best time in seconds over interleaved runs in this process."""
    best = dict.fromkeys(contenders, float("inf"))
    for _ in range(runs):
        for name, call in contenders.items():
            before(name)
            start = time.perf_counter()
            call()
            best[name] = min(best[name], time.perf_counter() - start)
    return best


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*titles: str) -> None:
    print_row(*titles)
    print_row(*["---"] * len(titles))


def print_race_header() -> None:
    print_header("job", "input", "weightport", "fastest peer", "speed-up", "copy limit")


def print_race(job: str, input: str, results: Mapping[str, Result | float]) -> None:
    """One row from the results of "weightport", of its peers, and of "limit" if there is one."""
    seconds = {name: result.seconds if isinstance(result, Result) else result for name, result in results.items()}
    shown = {name: str(result) if isinstance(result, Result) else duration(result) for name, result in results.items()}
    peer = min(seconds.keys() - {"weightport", "limit"}, key=seconds.__getitem__, default=None)
    against = [f"{peer}: {shown[peer]}", f"{seconds[peer] / seconds['weightport']:.1f}x"] if peer else ["", ""]
    print_row(job, input, shown["weightport"], *against, duration(seconds["limit"]) if "limit" in seconds else "")


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.02 else f"{seconds * 1000:.1f} ms"
