"""What a file may ask of us. Each limit lies well above what real models bring."""

from weightport.core.errors import FormatError

MAX_HEADER_BYTES = 100_000_000  # The safetensors specification's own limit.
MAX_TENSORS = 1_000_000
MAX_DEPTH = 100
MAX_RANK = 32
MAX_TREE_NODES = 20_000_000


def check_limit(amount: int, limit: int, what: str, where: str) -> None:
    """Refuse `amount` of `what` (a plural noun) past `limit`, before anything is allocated for it."""
    if amount > limit:
        raise FormatError(f"{where}: {amount:,} {what} is past the limit of {limit:,}. The file is probably damaged.")
