"""Which of a folder's files are its checkpoint."""

import re
from collections.abc import Sequence

from weightport.core.errors import FormatError, NotFoundError
from weightport.core.names import natural_key, printable

_MAIN = r"(model|pytorch_model|diffusion_pytorch_model)"
# Earlier patterns win. The usual names come before the rest of their kind, which may be variants (`model.ema...`).
_WEIGHT_FILES = (
    rf"{_MAIN}\.safetensors\.index\.json",
    rf"{_MAIN}\.safetensors",  # Before an old torch index, so that a folder reads as what was last saved into it.
    rf"{_MAIN}\.bin\.index\.json",
    r".*\.safetensors\.index(\.\w+)?\.json",
    r".*\.bin\.index(\.\w+)?\.json",
    r".*\.safetensors",
    rf"{_MAIN}\.bin",
    r"(?!(training_args|optimizer|scheduler|scaler|rng_state\w*)\.).*\.(bin|pt|pth|ckpt|pth\.tar)",
)
_OTHER_FILES = r".*\.(npz|npy|eqx|msgpack|gguf|onnx|keras|h5|hdf5|bpk|mpk|mpk\.gz|nc|pkl|pickle|pt2|weights\.json)"
_STEP = r"checkpoint[-_](\d+(?:\.\d+)?(?:e[+-]?\d+)?)(\.(safetensors|bin|pt|pth|ckpt|npz|msgpack))?"
_TEMPORARY = re.compile(r"^\.|^checkpoint.*[._-]tmp\b", re.IGNORECASE)
_SHARD = r"(.*)-(\d{1,9})-of-(\d{1,9})(\.\w+)"
_RANK = r"consolidated\.(\d\d)\.\w+"  # Meta's model-parallel parts.


def weight_files(names: Sequence[str], folder: str) -> list[str]:
    """The shard index, safetensors or torch file to open, or all the shards of one that has no index."""
    found = next(filter(None, (_matching(pattern, names) for pattern in _WEIGHT_FILES)), [])
    return _settle(found, folder)


def other_files(names: Sequence[str], folder: str) -> list[str]:
    """The only file in another format. The first of a split GGUF leads to the rest."""
    found = _matching(_OTHER_FILES, names)
    return _matching(r".*\.weights\.json", found)[:1] or _settle(found, folder)[:1]


def latest_step(names: Sequence[str]) -> list[str]:
    """The highest `checkpoint_N`, if there is one. Temporary ones do not fit the pattern."""
    steps = {name: float(match[1]) for name in names if (match := re.fullmatch(_STEP, name, re.IGNORECASE))}
    return [max(steps, key=steps.__getitem__)] if steps else []


def ranks(names: Sequence[str]) -> dict[str, str]:
    """The files by rank, if they are all the parts of one model-parallel checkpoint."""
    found = {match[1]: name for name in names if (match := re.fullmatch(_RANK, name, re.IGNORECASE))}
    return found if len(names) > 1 and sorted(found) == [f"{rank:02}" for rank in range(len(names))] else {}


def describe(names: Sequence[str]) -> str:
    shown = ", ".join(printable(name) for name in sorted(names, key=natural_key)[:10])
    return (
        f"It has: {shown}{', ...' if names[10:] else ''}. Name a file or a folder in it." if names else "It is empty."
    )


def _matching(pattern: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if re.fullmatch(pattern, name, re.IGNORECASE) and not _TEMPORARY.search(name)]


def _settle(candidates: list[str], folder: str) -> list[str]:
    shards = [match for name in candidates if (match := re.fullmatch(_SHARD, name, re.IGNORECASE))]
    if len(shards) == len(candidates) and len({(match[1], match[3], match[4]) for match in shards}) == 1:
        if len(shards) < int(shards[0][3]):
            raise NotFoundError(f"{folder} has only {len(shards)} of {int(shards[0][3])} shards. Fetch the rest.")
        return candidates
    if len(candidates) > 1 and _matching(_STEP, candidates) == candidates:
        return latest_step(candidates)
    if len(candidates) > 1 and not ranks(candidates):
        raise FormatError(f"{folder} holds several checkpoints. {describe(candidates)}")
    return candidates
