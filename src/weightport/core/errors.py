"""Every failure that a user can cause. A message names the file, the tensor, the cause and the next step."""


class WeightportError(Exception):
    """The base of all weightport errors."""


class NotFoundError(WeightportError, FileNotFoundError):
    """A file, folder, repository or built-in that does not exist."""


class StorageError(WeightportError, OSError):
    """Bytes could not be read or written: no permission, a full disk, a lost connection, an existing output."""


class FormatError(WeightportError, ValueError):
    """A file is damaged, past a limit or of an unknown kind, or a format cannot hold a value."""


class ChecksumError(FormatError):
    """Stored bytes differ from those that were written."""


class RecipeError(WeightportError, ValueError):
    """A recipe is malformed, or does not fit its source."""


class LoadError(WeightportError, ValueError):
    """Tensors are missing, unused or misshapen."""


class CastError(WeightportError, ValueError):
    """A change of dtype would lose values."""


class ConfigError(WeightportError, ValueError):
    """A config or a set of statistics is malformed, or differs from what is required."""


class MissingTensorError(LoadError, KeyError):
    """A checkpoint has no tensor of that name."""

    __str__ = Exception.__str__  # KeyError would quote the message.
