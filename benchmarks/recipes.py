"""Every built-in recipe on a pretrained or full-size random model, as whole processes.

The peers are torch and MLX scripts that load the file, move the same values and save safetensors. They rename nothing,
check nothing and do not sync. `dd conv=fsync` of as many bytes is the disk's limit.
"""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

import weightport as wp
from benchmarks import harness
from benchmarks.weights import Shapes, decoder_shapes, random_weights
from examples.osf_burn import Osf
from tests.examples import test_gencast, test_sam3, test_tribev2
from tests.examples.tables import spelt_out

# Each peer defines the same few functions, and then runs a job's `script` on `w`, the weights by name.
TORCH = """
import sys, numpy, torch
from safetensors.torch import load_file, save_file
loaders = {"npz": lambda path: {k: torch.from_numpy(v) for k, v in numpy.load(path).items()}, "safetensors": load_file}
load = lambda path: loaders.get(path.rpartition(".")[2], lambda path: torch.load(path, mmap=True))(path)
permute, concat, stack = torch.permute, torch.cat, torch.stack
save = lambda path, weights: save_file({name: values.contiguous() for name, values in weights.items()}, path)
"""
MLX = """
import sys, mlx.core as mx
load, permute, concat, stack, save = mx.load, mx.transpose, mx.concatenate, mx.stack, mx.save_safetensors
"""
_FRAME = """
import re
def change(pattern, function):
    w.update({{name: function(values) for name, values in w.items() if re.search(pattern, name)}})
transposed = lambda values: values.T if values.ndim == 2 else values
w = load(sys.argv[2])
{script}
save(sys.argv[1], w)
"""

_ROTARY = r"change('[qk]_proj', lambda x: permute(x.reshape(32, 2, 32, -1), (0, 2, 1, 3)).reshape(x.shape))"
_SCAN = r"""
change('_proj', transposed)
for first in [name for name in w if '.0.' in name]:
    w[first] = stack([w.pop(first.replace('.0.', f'.{i}.')) for i in range(8)])
"""
_JOIN = r"""
parts = [w, load(sys.argv[2].replace('.00.', '.01.'))]
axis = lambda name: int(bool(re.search('wo|w2', name)))
w = {name: x if x.ndim == 1 else concat([part[name] for part in parts], axis(name)) for name, x in w.items()}
"""
_TRIBE = r"""
for query in [name for name in w if 'to_q' in name]:
    w[query] = concat([w.pop(query.replace('to_q', f'to_{x}')) for x in 'qkv'])
change('weight$', transposed)
w['w_avg_t'] = permute(w['predictor.weights'], (0, 2, 1))
"""
_SAM3 = r"""
kernel = lambda axes: lambda x: permute(x, axes) if x.ndim == 4 else x
change('dconv|upscaling', kernel((1, 2, 3, 0)))
change('^(?!.*(dconv|upscaling)).*weight', kernel((0, 2, 3, 1)))
"""

Source = Callable[[Path], Path]  # Gives the file, and may write it into this folder.


def pretrained(name: str) -> Source:
    files = ["model.safetensors", "config.json"]
    return lambda _: Path(snapshot_download(name, allow_patterns=files), files[0])


def random(shapes: Shapes, dtype: str = "float32", suffix: str = "safetensors") -> Source:
    def write(folder: Path) -> Path:
        wp.save(random_weights(shapes, dtype), path := folder / f"model.{suffix}")
        return path

    return write


def flaxbert(folder: Path) -> Path:
    wp.convert(BERT(folder), path := folder / "model.safetensors", recipe="flaxbert")
    return path


def llama_parts(folder: Path) -> Path:
    plan = wp.Recipe.open("llama-meta").plan(random_weights(LLAMA, "bfloat16"), {"heads": 32})
    parts = wp.Recipe.open("llama-parts").plan(wp.Checkpoint(dict(plan.checkpoint)), {"parts": 2}).checkpoint
    for part in ("00", "01"):
        wp.save(wp.Checkpoint(dict(parts.subtree(part))), folder / f"consolidated.{part}.pth")
    return folder / "consolidated.00.pth"


def osf_shapes() -> Shapes:
    with torch.device("meta"):
        model = Osf(768, 12, 12, 64, 3072, 12, 1920, (4, 64))
    return {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}


def sam3_shapes() -> Shapes:
    """All its kernels, and most of the vision encoder."""
    layers = {test_sam3.VISION + ".trunk.blocks.{0..15}.mlp.fc{1,2}.weight": (4736, 1024)}
    return test_sam3.CONVS | test_sam3.DECONVS | test_sam3.OTHERS | spelt_out(layers)


@dataclass(frozen=True)
class Job:
    model: str
    source: Source
    script: str = ""
    options: str = ""
    suffix: str = "safetensors"


BERT, LLAMA = pretrained("google-bert/bert-base-uncased"), decoder_shapes(8)
GENCAST = random(test_gencast.released_shapes(), suffix="npz")
JOBS = {
    "flaxbert": Job("bert-base-uncased", BERT, "change('(self|dense).*weight', transposed)"),
    "flaxbert-finetune": Job("bert-base-uncased", flaxbert, options="--set num_classes=3"),
    "gencast": Job("random", GENCAST),
    "gencast-torch": Job("random", GENCAST, "change(':w$', transposed)", "--recipe gencast"),
    "gpt2-mlx": Job("gpt2", pretrained("openai-community/gpt2"), "change('c_', transposed)"),
    "llama-meta": Job("random", random(LLAMA, "bfloat16"), _ROTARY, "--set heads=32"),
    "llama-parts": Job("random, 2 parts", llama_parts, _JOIN, "--inverse"),
    "llama-scan": Job("random", random(LLAMA, "bfloat16"), _SCAN),
    "osf-burn": Job("random", random(osf_shapes()), "change('block.*weight', transposed)", suffix="bpk"),
    "sam3-mlx": Job("random", random(sam3_shapes()), _SAM3),
    "tribev2-burn": Job("random", random(test_tribev2.RELEASED), _TRIBE, "--set modalities=text,audio,video", "bpk"),
    "vit-flax": Job("vit-base", pretrained("google/vit-base-patch16-224"), "change('weight', transposed)"),
    "whisper-mlx": Job(
        "whisper-tiny", pretrained("openai/whisper-tiny"), "change('conv.*weight', lambda x: permute(x, (0, 2, 1)))"
    ),
}


def run(recipe: str, job: Job, folder: Path, runs: int) -> None:
    source, output = job.source(folder), folder / f"out.{job.suffix}"
    in_parts = source.suffix == ".pth"
    ours = harness.weightport(
        "convert", folder if in_parts else source, output, *job.options.split(), "--recipe", recipe
    )
    harness.measure(ours)
    result = output.rename(folder / "result")
    peers = {"torch": TORCH} if in_parts else {"torch": TORCH, "MLX": MLX}
    outputs = dict.fromkeys([*peers, "limit"], folder / "out.safetensors") | {"weightport": output}
    script = _FRAME.format(script=job.script)
    contenders = {
        "weightport": ours,
        **{name: harness.script(start + script, outputs[name], source) for name, start in peers.items()},
        "limit": ["dd", f"if={result}", f"of={outputs['limit']}", "bs=8M", "conv=fsync"],
    }
    results = harness.race(contenders, runs, lambda _: [harness.remove(path) for path in outputs.values()])
    harness.print_race(f"`{recipe}`", f"{job.model}, {result.stat().st_size / 1e6:,.0f} MB", results)


def main() -> None:
    parser = harness.arguments(__doc__, runs=1)
    parser.add_argument("recipes", nargs="*", default=list(JOBS), help="built-in recipes (default: all)")
    options = parser.parse_args()
    disable_progress_bars()
    harness.print_race_header()
    for recipe in options.recipes:
        with harness.workspace(options.folder) as folder:
            run(recipe, JOBS[recipe], folder, options.runs)


if __name__ == "__main__":
    main()
