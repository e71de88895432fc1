"""Byte counts as people write and read them."""

import re

from weightport.core.errors import WeightportError

_PREFIXES = ("", "k", "M", "G", "T")


def parse_size(size: int | str) -> int:
    """Bytes in `size`, such as 1000, "5GB" or "512 MiB"."""
    match = re.fullmatch(r"\s*(\d{1,20}(?:\.\d*)?)\s*(?:([kmgt])(i)?)?b?\s*", str(size).lower())
    count = match and int(float(match[1]) * (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " "))
    if not count:
        raise WeightportError(
            f"{size!r} is not a size. Write a positive number of bytes, or one such as 5GB or 512MiB."
        )
    return count


def format_size(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, len(_PREFIXES) - 1)
    return f"{size / 1000**power:.{1 if power else 0}f} {_PREFIXES[power]}B"
