"""Trainer checkpoints beside Orbax, torch.save and torch's DCP. weightport always has checksums and fsync on."""

import logging
import os
import socket
import subprocess
import sys
import tracemalloc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO

import numpy as np

import weightport as wp
from benchmarks import harness
from benchmarks.weights import decoder_shapes, random_weights

PROCESSES = 2


@dataclass(frozen=True)
class Contender:
    """Functions of a path that does not exist before `save` or `start`."""

    save: Callable[[Path], object]
    restore: Callable[[Path], object] | None = None
    start: Callable[[Path], object] | None = None
    """Begins a background save."""
    wait: Callable[[], object] = lambda: None


def adam_state(scale: float) -> dict[str, np.ndarray]:
    """A decoder's float32 parameters and their two moments: 1.2 GB at scale 1."""
    width = round(128 * scale**0.5) * 8
    shapes = decoder_shapes(layers=6, width=width, hidden=width * 11 // 4, vocabulary=width * 20)
    named = {
        f"{part}_{name}".replace(".", "_"): shape for part in ("params", "mu", "nu") for name, shape in shapes.items()
    }
    return random_weights(named, "float32")


def small_state(scale: float) -> dict[str, np.ndarray]:
    """1 MB, which shows the cost of a save as such."""
    return random_weights({f"leaf_{index}": (round(25_000 * scale),) for index in range(10)}, "float32")


def many_leaves(scale: float) -> dict[str, np.ndarray]:
    return random_weights({f"leaf_{index}": (256,) for index in range(round(5_000 * scale))}, "float32")


STATES = {"large": adam_state, "small": small_state, "leaves": many_leaves, "sharded": adam_state}
RUNS = {"large": 3, "small": 20, "leaves": 1, "sharded": 3}  # Orbax is slow with many leaves.


def ours(state: dict, folder: Path) -> Contender:
    manager = wp.CheckpointManager(folder)
    return Contender(
        lambda _: manager.save(1, state),
        lambda _: manager.restore(like=state),
        lambda _: manager.save(1, state, background=True),
        manager.wait,
    )


def with_jax(state: dict, folder: Path) -> dict[str, Contender]:
    import jax
    import orbax.checkpoint as ocp

    orbax = ocp.StandardCheckpointer()
    return {
        "weightport": ours(state, folder / "weightport"),
        "Orbax": Contender(
            lambda path: (orbax.save(path, state), orbax.wait_until_finished()),
            lambda path: jax.block_until_ready(orbax.restore(path, state)),
            lambda path: orbax.save(path, state),
            orbax.wait_until_finished,
        ),
    }


def with_torch(state: dict, folder: Path) -> dict[str, Contender]:
    import torch
    import torch.distributed.checkpoint as dcp

    def load(path: Path) -> None:
        for name, tensor in torch.load(path).items():
            state[name].copy_(tensor)

    def save_durably(path: Path) -> None:
        with synced(path) as file:
            torch.save(state, file)

    def write_bytes(path: Path) -> None:
        with synced(path) as file:
            file.writelines(tensor.numpy().data for tensor in state.values())

    pending = []
    contenders = {
        "weightport": ours(state, folder / "weightport"),
        "DCP": Contender(
            lambda path: dcp.save(state, checkpoint_id=path),
            lambda path: dcp.load(state, checkpoint_id=path),
            lambda path: pending.append(dcp.async_save(state, checkpoint_id=path)),
            lambda: pending and pending.pop().result(),
        ),
    }
    if not torch.distributed.is_initialized():
        contenders["torch.save (no fsync)"] = Contender(partial(torch.save, state), load)
        contenders["torch.save and fsync"] = Contender(save_durably)
        contenders["a plain write and fsync"] = Contender(write_bytes)
    return contenders


@contextmanager
def synced(path: Path) -> Iterator[BinaryIO]:
    with open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def compare(title: str, contenders: dict[str, Contender], folder: Path, runs: int, barrier=lambda: None, leads=True):
    """Print each contender's best times. Restores find their files in the page cache."""

    def clear(name: str) -> None:
        for contender in contenders.values():
            contender.wait()
        barrier()
        if leads:
            harness.remove(folder / name)
            os.sync()
        barrier()

    def warm(name: str) -> None:
        for path in filter(Path.is_file, [folder / name, *(folder / name).rglob("*")] if leads else []):
            with open(path, "rb") as file:
                while file.read(1 << 22):
                    pass
        barrier()

    def race(action: str, runs: int, before: Callable[[str], object]) -> dict[str, float]:
        def timed(function: Callable[[Path], object], name: str) -> None:
            function(folder / name)
            if action != "start":
                barrier()

        functions = {name: getattr(contender, action) for name, contender in contenders.items()}
        calls = {name: partial(timed, function, name) for name, function in functions.items() if function}
        return harness.race_calls(calls, runs, before)

    saves = race("save", runs, clear)
    restores = race("restore", runs, warm)
    stalls = race("start", min(runs, 2), clear)
    for name in contenders:
        clear(name)
        if leads:
            times = (f"{found[name]:.3g} s" if name in found else "" for found in (saves, restores, stalls))
            harness.print_row(title, name, *times)


def on_one_process(title: str, arrays: dict[str, np.ndarray], folder: Path, runs: int) -> None:
    import jax
    import torch

    state = jax.block_until_ready({name: jax.numpy.array(array) for name, array in arrays.items()})
    compare(f"{title}, JAX", with_jax(state, folder), folder, runs)
    state = {name: torch.tensor(array) for name, array in arrays.items()}
    compare(f"{title}, torch", with_torch(state, folder), folder, runs)


def sharded_with_jax(arrays: dict[str, np.ndarray], folder: Path, runs: int, index: int, address: str) -> None:
    import jax
    from jax.experimental.multihost_utils import sync_global_devices

    jax.distributed.initialize(address, PROCESSES, index, coordinator_bind_address=address)
    rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), ("all",)), jax.P("all"))
    state = {
        name: jax.make_array_from_callback(x.shape, rows, lambda at, x=x: x[at].copy()) for name, x in arrays.items()
    }
    barrier = partial(sync_global_devices, "benchmark")
    compare(f"{PROCESSES} processes, JAX", with_jax(state, folder), folder, runs, barrier, index == 0)


def sharded_with_torch(arrays: dict[str, np.ndarray], folder: Path, runs: int, index: int, address: str) -> None:
    import torch
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    torch.distributed.init_process_group("gloo", f"tcp://{address}", rank=index, world_size=PROCESSES)
    mesh = init_device_mesh("cpu", (PROCESSES,))
    state = {
        name: DTensor.from_local(torch.tensor(np.split(array, PROCESSES)[index]), mesh, [Shard(0)])
        for name, array in arrays.items()
    }
    compare(
        f"{PROCESSES} processes, torch", with_torch(state, folder), folder, runs, torch.distributed.barrier, not index
    )
    torch.distributed.destroy_process_group()


def launch(framework: str, folder: Path) -> None:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "benchmarks.training", *sys.argv[1:], "--worker", framework, str(folder), address]
    workers = [subprocess.Popen([*command, str(index)]) for index in range(PROCESSES)]
    if any([worker.wait() for worker in workers]):  # noqa: C419  Wait for all of them.
        raise RuntimeError(f"A {framework} worker failed.")


def extra_memory(arrays: dict[str, np.ndarray], folder: Path) -> int:
    """The most that Python and NumPy allocate during a blocking save."""
    manager = wp.CheckpointManager(folder / "memory")
    tracemalloc.start()
    manager.save(1, arrays)
    return tracemalloc.get_traced_memory()[1]


def main() -> None:
    parser = harness.arguments(__doc__, runs=None)
    parser.add_argument("case", choices=STATES, nargs="?", default="large")
    parser.add_argument("--scale", type=float, default=1, help="the size of the state, relative to the full one")
    parser.add_argument("--worker", nargs=4, help="for the processes that `sharded` starts")
    options = parser.parse_args()
    options.runs = options.runs or RUNS[options.case]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    arrays = STATES[options.case](options.scale)
    if options.worker:
        framework, folder, address, index = options.worker
        work = sharded_with_jax if framework == "jax" else sharded_with_torch
        work(arrays, Path(folder), options.runs, int(index), address)
        return
    print(f"{len(arrays):,} arrays, {sum(array.nbytes for array in arrays.values()) / 1e6:,.0f} MB\n")
    harness.print_header("state", "with", "save", "restore", "stall of a background save")
    with harness.workspace(options.folder) as folder:
        if options.case == "sharded":
            launch("jax", folder)
            launch("torch", folder)
        else:
            on_one_process(options.case, arrays, folder, options.runs)
            print(f"\nA blocking save allocates {extra_memory(arrays, folder) / 1e6:,.0f} MB.")


if __name__ == "__main__":
    main()
