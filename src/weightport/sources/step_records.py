"""What a trainer's step says about itself besides its state. The stored format is described in docs/training.md."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from weightport.core.configs import format_config
from weightport.core.errors import ChecksumError, FormatError, NotFoundError
from weightport.sources.pieces import STEP_KEY
from weightport.storage.checksums import xxh3
from weightport.storage.locations import Location
from weightport.storage.output import write_small_file
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.skeleton import decode, encode

RECORD_FILE = "weightport.json"
STATE_FILE = re.compile(r"state(-\d+-of-\d+)?\.safetensors")

_VERSION = 1
_CONFIG_FILE = "config.json"
_ADVICE = "Restore an earlier step with step=; then replace this one with overwrite=True, or delete it."

Metrics = Mapping[str, float | None]


@dataclass(frozen=True)
class Record:
    step: int
    config: Any = None
    metrics: Metrics = field(default_factory=dict)
    processes: int = 1
    kinds: Mapping[str, str] = field(default_factory=dict)
    """What the values alone do not say, by name: a PRNG key's algorithm, an optimizer's class, an array's library."""
    local: Sequence[str] = ()
    """The leaves that only some of the processes had."""
    library: str = "torch"
    """That of the arrays which `kinds` does not name."""

    @property
    def state_files(self) -> list[str]:
        """One for each process."""
        if self.processes == 1:
            return ["state.safetensors"]
        return [f"state-{number:05}-of-{self.processes:05}.safetensors" for number in range(1, self.processes + 1)]

    def write(self, folder: Path) -> None:
        fields = {
            "version": _VERSION,
            "step": self.step,
            "processes": self.processes,
            "metrics": {name: encode(value) for name, value in self.metrics.items()},
            "library": self.library,
            "kinds": self.kinds,
            "local": self.local,
            "config": encode(self.config),
        }
        if self.config is not None:
            # A plain copy for people, other tools and recipes' params. It has lost the tuples and the integer keys.
            copy = format_config(self.config, "JSON", "the config").encode()
            write_small_file(folder / _CONFIG_FILE, copy)
            fields["config_checksum"] = _checksum(copy)
        rest = "".join(f',\n  "{key}": {json.dumps(value)}' for key, value in fields.items()).encode() + b"\n}\n"
        write_small_file(folder / RECORD_FILE, _first_lines(rest) + rest)

    @classmethod
    def read(cls, folder: Location, step: int | None = None) -> "Record":
        """The record of a step whose JSON files are intact. `step` is the number that its folder's name claims."""
        fields = _checked_fields(folder.child(RECORD_FILE))
        if step not in (None, fields["step"]):
            raise FormatError(f"{folder} holds step {fields['step']}. Name it checkpoint_{fields['step']} again.")
        config = folder.child(_CONFIG_FILE)
        if "config_checksum" in fields and _checksum(_read(config)) != fields["config_checksum"]:
            raise _damaged(config)
        metrics = {name: decode(value) for name, value in fields["metrics"].items()}
        plain = {key: fields[key] for key in ("step", "processes", "kinds", "local", "library") if key in fields}
        return cls(config=decode(fields["config"]), metrics=metrics, **plain)

    def require_state_files(self, folder: Location) -> None:
        for name in self.state_files:
            if not folder.child(name).is_file():
                raise NotFoundError(f"{folder} has lost {name}. {_ADVICE}")

    def require_own(self, state: Checkpoint, folder: Location) -> None:
        if state.metadata.get(STEP_KEY) != str(self.step):
            raise FormatError(f"{folder} holds a state file that is not from step {self.step}. {_ADVICE}")


def verify_step(state: Checkpoint) -> None:
    """If a checkpoint was opened from a trainer's step, check the rest of that step."""
    if STEP_KEY not in state.metadata or (folder := state.folder) is None:
        return
    # A conversion keeps the metadata, and a state file may have been copied out on its own.
    is_in_place = folder.name == f"checkpoint_{state.metadata[STEP_KEY]}" and any(
        map(STATE_FILE.fullmatch, folder.names())
    )
    if is_in_place or folder.child(RECORD_FILE).is_file():
        record = Record.read(folder)
        record.require_state_files(folder)
        record.require_own(state, folder)


def _checked_fields(location: Location) -> dict[str, Any]:
    data = _read(location)
    try:
        fields = json.loads(data)
        is_newer = fields["version"] > _VERSION
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise _damaged(location) from error
    if is_newer:
        raise FormatError(f"{location} has version {fields['version']}, from a newer weightport. Upgrade to read it.")
    length = len(_first_lines(b""))
    if data[:length] != _first_lines(data[length:]):
        raise _damaged(location)
    return fields


def _first_lines(rest: bytes) -> bytes:
    """The start of a record whose other bytes are `rest`."""
    return f'{{\n  "checksum": "{_checksum(rest)}"'.encode()


def _checksum(data: bytes) -> str:
    return f"{xxh3(memoryview(data)):016x}"


def _read(location: Location) -> bytes:
    with closing(location.open()) as file:
        return bytes(file.read(0, file.size)).replace(b"\r\n", b"\n")  # As git may leave it on Windows.


def _damaged(location: Location) -> ChecksumError:
    return ChecksumError(f"{location}: checksum mismatch: it was damaged or edited after it was written. {_ADVICE}")
