"""How many tensors inference gets right on each port, beside two other tools, and how long it takes.

    python -m benchmarks.inference                 speed: SmolLM2-135M at three depths, and 1,000 tensors with no run
    python -m benchmarks.inference accuracy        every port with small random weights
    python -m benchmarks.inference accuracy --size real --ports llama vit
    python -m benchmarks.inference twins           mlx_lm's ports of transformers' models

A tensor is right if it is bit-equal to the explicit mapping's. Peers: `pip install weightbridge statedict2pytree`.
"""

import argparse
import contextlib
import copy
import dataclasses
import importlib.util
import io
import tempfile
import time
from collections.abc import Callable
from itertools import chain
from pathlib import Path

import numpy as np

import weightport as wp
from benchmarks.ports import DEVELOPMENT, HELD_OUT, build, to_numpy
from benchmarks.ports.case import Case
from benchmarks.ports.reference import Arrays
from benchmarks.ports.twins import GROUPS, Twin

# weightbridge's name for each framework's layouts; it has none for MLX's convolutions.
_BRIDGE_FORMATS = {"torch": "pytorch", "equinox": "pytorch", "mlx": "pytorch", "keras": "tensorflow", "haiku": "haiku"}
_SOURCE_BLOCK = {
    **{f"{name}.weight": (16, 16) for name in "qkvo"},
    **{f"ln{i}.{leaf}": (16,) for i in (1, 2) for leaf in ("weight", "bias")},
    "fc1.weight": (40, 16),
    "fc2.weight": (16, 40),
}
_TARGET_BLOCK = {
    **{f"norm{i}.{leaf}": (16,) for i in (1, 2) for leaf in ("scale", "bias")},
    "qkv.kernel": (16, 48),
    "out.kernel": (16, 16),
    "up.kernel": (16, 40),
    "down.kernel": (40, 16),
}


def wrong(case: Case | Twin, found: Arrays) -> list[str]:
    expected = case.weights()
    return [
        name
        for name, value in expected.items()
        if name not in found or not np.array_equal(np.asarray(found[name]).astype(value.dtype), value)
    ]


def share(case: Case | Twin, found: Arrays) -> str:
    count = len(case.weights())
    return f"{count - len(wrong(case, found))}/{count}"


def with_runs(case: Case) -> str:
    model = case.fresh()
    case.read(model)  # MLX initializes lazily.
    start = time.perf_counter()
    try:
        result = wp.port(case.reference, model, run_reference=case.run_reference, run=case.run)
    except wp.PortError as error:
        result = error.result
    seconds = time.perf_counter() - start
    verdict = "" if result.ok else " (refused)"
    return f"{share(case, case.read(result.model))}{verdict}, {len(result.recipe.rules)} rules, {seconds:.1f} s"


def unmarked(recipe: wp.Recipe, source: object, mistakes: list[str]) -> list[str]:
    """The mistakes that were made by rules that are not marked as guessed."""
    sure = {**recipe.data, "rules": [rule for rule in recipe.data["rules"] if not rule.get("guessed")]}
    plan = wp.Recipe.from_data(sure).plan(source, allow_unused="*")
    return [name for name in mistakes if name in plan.checkpoint or plan.leaves(name)]


def without_runs(case: Case) -> str:
    recipe = wp.infer(case.reference, case.fresh())
    found = recipe.plan(case.reference).checkpoint
    return f"{share(case, found)}, {len(unmarked(recipe, case.reference, wrong(case, found)))} unmarked"


def weightbridge(case: Case) -> Arrays:
    from weightbridge import adapt

    state = {name: to_numpy(tensor) for name, tensor in case.reference.state_dict().items()}
    out_format = _BRIDGE_FORMATS.get(case.framework, "flax")
    return adapt(state, case.read(case.fresh()), "pytorch", out_format, ignore_unmatched_inputs=True)


def statedict2pytree(case: Case) -> Arrays:
    import jax.numpy as jnp
    from statedict2pytree import autoconvert

    model, state = case.fresh(), case.reference.state_dict()
    if case.framework == "equinox":
        return case.read(autoconvert(model, state))
    # It reads Equinox modules and lists, so other models go in as a list, sorted by name as it would.
    tensors = dict(sorted(case.read(model).items()))
    loaded = autoconvert([jnp.asarray(value) for value in tensors.values()], state, sort_by_path=False)
    return dict(zip(tensors, loaded, strict=True))


def peer(convert: Callable[[Case], Arrays]) -> Callable[[Case], str]:
    def score(case: Case) -> str:
        if importlib.util.find_spec(convert.__name__) is None:
            return "not installed"
        try:
            with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
                return share(case, convert(case))
        except Exception as error:  # Each has its own way of giving up.
            return f"refused ({type(error).__name__})"

    return score


def accuracy(ports: list[str], size: str, dtype: str) -> None:
    columns = {"with runs": with_runs, "without": without_runs}
    columns |= {convert.__name__: peer(convert) for convert in (weightbridge, statedict2pytree)}
    print(f"| port | names | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 2)}")
    for name in ports:
        natural = build(name, size, dtype)
        for names, case in {"natural": natural, "scrambled": dataclasses.replace(natural, scrambled=True)}.items():
            cells = " | ".join(score(case) for score in columns.values())
            print(f"| {name} ({case.framework}) | {names} | {cells} |", flush=True)


def twins() -> None:
    print("| model | with runs | without |\n|---|---|---|")
    for name in sorted(chain(*GROUPS.values())):
        with tempfile.TemporaryDirectory() as folder:
            twin = Twin.build(name, Path(folder))
            try:
                runs = {"run_reference": twin.run_reference, "run": twin.run}
                result = wp.port(twin.reference, twin.fresh(), source=folder, **runs)
            except wp.PortError as error:
                result = error.result
            recipes = result.recipe, wp.infer(folder, twin.fresh())
            proved, guessed = (share(twin, recipe.plan(folder).checkpoint) for recipe in recipes)
            print(f"| {name} | {proved}{'' if result.ok else ' (refused)'} | {guessed} |", flush=True)


def truncated(case: Case, depth: int) -> Case:
    reference = copy.deepcopy(case.reference)
    reference.config.num_hidden_layers = depth
    reference.model.layers = reference.model.layers[:depth]
    return dataclasses.replace(case, reference=reference)


def speed(size: str) -> None:
    case = build("llama", size, scrambled=True)
    layers = case.reference.config.num_hidden_layers
    for depth in (layers // 3, 2 * layers // 3, layers):
        print(f"port, {case.hub}, {depth} layers, scrambled: {with_runs(truncated(case, depth))}", flush=True)

    source, target = repeated("layers.", _SOURCE_BLOCK), repeated("block_", _TARGET_BLOCK)
    start = time.perf_counter()
    recipe = wp.infer(source, target)
    print(f"infer with no run, {len(source):,} tensors: {len(recipe.rules)} rules, {time.perf_counter() - start:.2f} s")


def repeated(prefix: str, block: dict[str, tuple[int, ...]]) -> Arrays:
    return {f"{prefix}{i}.{name}": np.ones(shape, np.float32) for i in range(100) for name, shape in block.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", nargs="?", choices=["speed", "accuracy", "twins"], default="speed")
    parser.add_argument("--size", choices=["tiny", "real"], help="default: real for speed, tiny for accuracy")
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--ports", nargs="+", choices=DEVELOPMENT + HELD_OUT, default=DEVELOPMENT + HELD_OUT)
    options = parser.parse_args()
    if options.what == "speed":
        speed(options.size or "real")
    elif options.what == "twins":
        twins()
    else:
        accuracy(options.ports, options.size or "tiny", options.dtype)


if __name__ == "__main__":
    main()
