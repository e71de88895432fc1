"""What a step says about itself besides its state. The stored format is described in docs/training.md."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from weightport.core.configs import format_config
from weightport.core.errors import ChecksumError, FormatError
from weightport.storage.checksums import xxh3
from weightport.storage.files import explained
from weightport.storage.output import write_small_file
from weightport.tensors.skeleton import decode, encode

VERSION = 1
RECORD_FILE = "weightport.json"
CONFIG_FILE = "config.json"

ADVICE = "Restore an earlier step with step=; then replace this one with overwrite=True, or delete it."


@dataclass(frozen=True)
class Record:
    step: int
    config: Any = None
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    processes: int = 1
    kinds: Mapping[str, str] = field(default_factory=dict)
    """What the values alone do not say, by name: a PRNG key's algorithm, an optimizer's class, an array's library."""
    local: Sequence[str] = ()
    """The leaves that only some of the processes had."""

    def state_file(self, process: int) -> str:
        shard = f"-{process + 1:05}-of-{self.processes:05}" if self.processes > 1 else ""
        return f"state{shard}.safetensors"

    @property
    def state_files(self) -> list[str]:
        return [self.state_file(process) for process in range(self.processes)]

    def write(self, folder: Path) -> None:
        fields = {
            "version": VERSION,
            "step": self.step,
            "processes": self.processes,
            "metrics": {name: encode(value) for name, value in self.metrics.items()},
            "kinds": self.kinds,
            "local": self.local,
            "config": encode(self.config),
        }
        if self.config is not None:
            # A plain copy for people, other tools and recipes' params. It has lost the tuples and the integer keys.
            copy = format_config(self.config, "JSON", "the config").encode()
            write_small_file(folder / CONFIG_FILE, copy)
            fields["config_checksum"] = _checksum(copy)
        rest = "".join(f',\n  "{key}": {json.dumps(value)}' for key, value in fields.items()).encode() + b"\n}\n"
        write_small_file(folder / RECORD_FILE, _opening(rest) + rest)

    @classmethod
    def read(cls, folder: Path, step: int) -> "Record":
        fields = _sealed_fields(folder / RECORD_FILE)
        if fields["step"] != step:
            raise FormatError(f"{folder} holds step {fields['step']}. Name it checkpoint_{fields['step']} again.")
        if "config_checksum" in fields and _checksum(_read(folder / CONFIG_FILE)) != fields["config_checksum"]:
            raise _damaged(folder / CONFIG_FILE)
        metrics = {name: decode(value) for name, value in fields["metrics"].items()}
        return cls(step, decode(fields["config"]), metrics, fields["processes"], fields["kinds"], fields["local"])


def _sealed_fields(path: Path) -> dict[str, Any]:
    data = _read(path)
    try:
        fields = json.loads(data)
        is_newer = fields["version"] > VERSION
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise _damaged(path) from error
    if is_newer:
        raise FormatError(f"{path} has version {fields['version']}, from a newer weightport. Upgrade to read it.")
    length = len(_opening(b""))
    if data[:length] != _opening(data[length:]):
        raise _damaged(path)
    return fields


def _opening(rest: bytes) -> bytes:
    """The start of a record whose other bytes are `rest`."""
    return f'{{\n  "checksum": "{_checksum(rest)}"'.encode()


def _checksum(data: bytes) -> str:
    return f"{xxh3(memoryview(data)):016x}"


def _read(path: Path) -> bytes:
    with explained("read", path):
        return path.read_bytes().replace(b"\r\n", b"\n")  # As git may leave it on Windows.


def _damaged(path: Path) -> ChecksumError:
    return ChecksumError(f"{path}: checksum mismatch: the file was damaged or edited after it was written. {ADVICE}")
