"""A digest of what an output will hold, from headers alone, so that only the same conversion resumes its shards."""

import pickle
from types import FunctionType, SimpleNamespace
from typing import Any

from xxhash import xxh3_128

from weightport import __version__
from weightport.storage.checksums import Checksum
from weightport.storage.files import File, LocalFile
from weightport.storage.locations import Location
from weightport.tensors.checkpoint import Checkpoint
from weightport.tensors.derived import External
from weightport.tensors.skeleton import with_skeleton


def fingerprint(output: Checkpoint, shard_bytes: int | None) -> str | None:
    """The digest of every tensor's expression, down to the version of each file. None if part of it is hidden."""
    digest = xxh3_128()
    describer = _Describer(SimpleNamespace(write=digest.update), protocol=5)
    describer.fast = True  # Else the bytes would depend on which objects happen to be shared.
    try:
        describer.dump((__version__, shard_bytes, with_skeleton(output), dict(output)))
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError):
        return None
    return digest.hexdigest()


class _Describer(pickle.Pickler):
    """Walks objects as pickle does. What it writes is only hashed."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, LocalFile):  # A copy can keep the size and the modification time, but not the ctime.
            return tuple, ((value.name, value.version, value.changed),)
        if isinstance(value, File) and value.version is not None:
            return tuple, ((value.name, value.version),)
        if isinstance(value, Checksum):
            return tuple, ()
        if isinstance(value, File | Location | External):
            raise pickle.PicklingError("Its content can change without a sign.")
        if isinstance(value, FunctionType | type):
            if value.__module__.partition(".")[0] not in ("weightport", "numpy", "builtins", "functools", "copyreg"):
                raise pickle.PicklingError("A user's code can change without a sign.")
            if isinstance(value, FunctionType) and "<" in value.__qualname__:
                captured = [cell.cell_contents for cell in value.__closure__ or ()]
                return tuple, ((value.__qualname__, value.__code__.co_firstlineno, value.__defaults__, captured),)
        return NotImplemented
