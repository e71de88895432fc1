"""Messages between the processes of a job, through the key-value store that its framework already runs.

No device and no collective takes part, so a background thread may use this while training goes on.
"""

import itertools
import os
import sys
import zlib
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any, Protocol, TypeVar

import msgspec

from weightport.core import errors
from weightport.core.errors import StorageError, WeightportError

T = TypeVar("T")

# Every process makes the same saves in the same order, so this numbers each one alike everywhere.
_saves = itertools.count()


class _Store(Protocol):
    def put(self, key: str, value: bytes) -> None: ...

    def take(self, key: str, seconds: float) -> bytes:
        """Wait for a key, and remove it."""


class _JaxStore:
    def __init__(self, client: Any) -> None:
        self._client = client

    def put(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value)

    def take(self, key: str, seconds: float) -> bytes:
        value = self._client.blocking_key_value_get_bytes(key, max(1, round(seconds * 1000)))
        self._client.key_value_delete(key)
        return value


class _TorchStore:
    def __init__(self, store: Any) -> None:
        self._shared = store

    @cached_property
    def _store(self) -> Any:
        # Waiting on the job's own connection would block whatever else needs it.
        return self._shared.clone()

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def take(self, key: str, seconds: float) -> bytes:
        self._store.wait([key], timedelta(seconds=seconds))
        value = self._store.get(key)
        self._store.delete_key(key)
        return value


@dataclass(frozen=True)
class _Message:
    content: msgspec.Raw
    failure: tuple[str, str] | None = None
    """An error's class and message."""


@dataclass(frozen=True)
class Peers:
    """The processes that make one save. A topic goes once between process 0 and each of the others."""

    index: int
    size: int
    timeout: float
    _store: _Store
    _prefix: str
    _sent: set[tuple[str, int]] = field(default_factory=set)

    @classmethod
    def current(cls, timeout: float) -> "Peers | None":
        """Those of the next save under jax.distributed or torch.distributed; None for a process on its own."""
        found = _under_jax() or _under_torch()
        if found is None:
            return None
        index, size, store = found
        # torchrun's store outlives the workers that it restarts.
        prefix = f"weightport/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_saves)}"
        return cls(index, size, timeout, store, prefix)

    def send(self, topic: str, other: int, content: Any = None) -> None:
        """Send a value, or an exception for `receive` to raise. The first message on a topic is the one that counts."""
        if (topic, other) in self._sent:
            return
        self._sent.add((topic, other))
        failure = (type(content).__name__, str(content)) if isinstance(content, BaseException) else None
        message = _Message(msgspec.Raw(msgspec.msgpack.encode(None if failure else content)), failure)
        try:
            self._store.put(self._key(topic, other), zlib.compress(msgspec.msgpack.encode(message), 1))
        except RuntimeError as error:
            raise StorageError(f"Cannot reach process {other}: the job's coordinator is gone ({error}).") from error

    def receive(self, topic: str, other: int, type: type[T]) -> T:
        # The others wait longer, to hear from process 0 who it was that failed.
        seconds = self.timeout * (2 if self.index else 1)
        try:
            data = self._store.take(self._key(topic, other), seconds)
        except RuntimeError as error:
            raise StorageError(
                f"Process {other} died, or did not answer within {seconds:g} s (timeout=). Every process must call "
                "save; if only one is meant to, make its manager with collective=False."
            ) from error
        message = msgspec.msgpack.decode(zlib.decompress(data), type=_Message)
        if message.failure is not None:
            kind, text = message.failure
            raise getattr(errors, kind, WeightportError)(f"Process {other} failed: {text or kind}")
        return msgspec.msgpack.decode(message.content, type=type)

    def _key(self, topic: str, other: int) -> str:
        return f"{self._prefix}/{topic}/{max(self.index, other)}"


def _under_jax() -> tuple[int, int, _Store] | None:
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state is None or state.client is None or state.num_processes < 2:
        return None
    return state.process_id, state.num_processes, _JaxStore(state.client)


def _under_torch() -> tuple[int, int, _Store] | None:
    dist = sys.modules.get("torch.distributed")
    if dist is None or not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() < 2:
        return None
    return dist.get_rank(), dist.get_world_size(), _TorchStore(dist.distributed_c10d._get_default_store())
