"""Small sound inputs to mutate. Each function imports its own libraries, which the fuzzing process never loads."""

import argparse
import collections
import io
import pickle
import shutil
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath

import numpy as np

import weightport as wp

TRACE_KEY = "weightport.trace"
RECIPE_SOURCE = {f"model.h.{i}.{part}.weight": (4, 6) for i in range(2) for part in ("q", "k", "out")} | {"bias": (4,)}

_ARRAYS = {"w": np.arange(6, dtype=np.float32).reshape(2, 3).T, "n": np.array(7), "none": np.zeros((0, 2), np.uint8)}
_TREE = {"layers": [_ARRAYS, _ARRAYS, {"rate": 0.5, "name": "é"}], "step": 3}
_RECIPE = """\
version: 1
params:
  heads: {default: 2}
strip: [model.]
rules:
  - from: h.{i}.{q,k}.weight
    to: blocks.{2*i+1}.qk
    ops:
      - concat: 0
      - transpose
  - from: "{path...}.out.weight | {path...}.proj.weight"
    when: {ndim: 2}
    to: "{path...}.kernel"
    ops:
      - rearrange: (heads d) e -> heads d e
      - flip: 0
      - scale: 0.5
      - cast: float16
  - drop: unused.{name}
    optional: true
otherwise: keep
"""


def written(*suffixes: str) -> Callable[[Path], Iterator[bytes]]:
    """Files from our own writers."""

    def make(folder: Path) -> Iterator[bytes]:
        for suffix in suffixes:
            for tree in (_ARRAYS, _TREE):
                wp.save(tree, folder / f"seed{suffix}", metadata={"note": "a"})
                yield (folder / f"seed{suffix}").read_bytes()

    return make


def _torch_values() -> Iterator[object]:
    import torch

    w = torch.arange(12.0).reshape(3, 4)
    yield collections.OrderedDict(a=w.T, b=w[1:, ::2], c=torch.nn.Parameter(w))
    yield [w.to(torch.float8_e5m2), torch.ones(2, dtype=torch.complex64).conj(), w.untyped_storage().clone()]
    yield torch.nn.Linear(2, 2)
    yield {"a": _ARRAYS["w"], "x": np.float32(1), "s": np.array(["ab"]), "o": np.array([None, 1])}
    yield argparse.Namespace(p=PurePosixPath("a"), s={1}, b=b"\xff", z=1j, d={(1, 2): 2**70}, t=torch.device("cpu"))


def _saved(save: Callable[..., object], *args: object, **options: object) -> bytes:
    buffer = io.BytesIO()
    save(buffer, *args, **options)
    return buffer.getvalue()


def _torch_saved(value: object, **options: object) -> bytes:
    import torch

    return _saved(lambda buffer: torch.save(value, buffer, **options))


def pickles(folder: Path) -> Iterator[bytes]:
    for value in _torch_values():
        for protocol in (1, 2, 5):
            yield zipfile.ZipFile(io.BytesIO(_torch_saved(value, pickle_protocol=protocol))).read("archive/data.pkl")
    yield pickle.dumps(_TREE, 0)


def legacy_files(folder: Path) -> Iterator[bytes]:
    yield from (_torch_saved(value, _use_new_zipfile_serialization=False) for value in _torch_values())
    yield pickle.dumps(next(_torch_values()))
    yield pickle.dumps(_TREE, 0)
    yield from (pickle.dumps([np.ones(130), b"a" * 1024], protocol) for protocol in (4, 5))


def exported_listing(folder: Path) -> Iterator[bytes]:
    import torch

    program = torch.export.export(torch.nn.Linear(2, 3), (torch.ones(2),))
    archive = zipfile.ZipFile(io.BytesIO(_saved(lambda buffer: torch.export.save(program, buffer))))
    yield from (archive.read(name) for name in archive.namelist() if name.endswith("weights_config.json"))


def dcp_index(folder: Path) -> Iterator[bytes]:
    import torch.distributed.checkpoint as dcp

    dcp.save({"model": dict(next(_torch_values())), "step": 1}, checkpoint_id=folder / "dcp")
    yield (folder / "dcp" / ".metadata").read_bytes()


def zip_files(folder: Path) -> Iterator[bytes]:
    import torch

    yield from written(".npz", ".pt")(folder)
    yield _saved(np.savez, **_ARRAYS, text=np.array("a"))
    yield _saved(np.savez_compressed, **_ARRAYS, large=np.zeros(300_000, np.uint8))
    yield _torch_saved(torch.ones(2))
    yield _saved(lambda buffer: torch.jit.save(torch.jit.script(torch.nn.Linear(1, 1)), buffer))


def npy_files(folder: Path) -> Iterator[bytes]:
    records = [_saved(np.save, array) for array in (*_ARRAYS.values(), np.array([["a"], ["é"]]), np.ones(2, ">c8"))]
    yield from records
    yield b'{"width": 2}\n' + b"".join(records)


def tensorflow_index(folder: Path) -> Iterator[bytes]:
    shutil.copytree(Path(__file__).parents[1] / "tests/formats/data/sliced", folder, dirs_exist_ok=True)
    yield (folder / "model.index").read_bytes()


def recipes(folder: Path) -> Iterator[bytes]:
    from weightport.recipes.recipe import builtin_recipes

    yield _RECIPE.encode()
    yield from (path.read_bytes() for path in builtin_recipes().values())


def trace_header(folder: Path) -> Iterator[bytes]:
    import torch

    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.LayerNorm(2))
    wp.trace(model, lambda model: model(torch.ones(1, 2))).save(folder / "sound.trace")
    with wp.open(folder / "sound.trace") as sound:
        yield sound.metadata[TRACE_KEY].encode()
