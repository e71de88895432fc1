"""Config scopes and statistics schemas of known trainers, one YAML file each."""

from pathlib import Path
from typing import Any

from weightport.core.errors import NotFoundError
from weightport.storage.configs import load_config


def preset(name: str) -> dict[str, Any]:
    """A built-in preset as plain data, with the keys `scopes`, `defaults` and `statistics`."""
    files = {file.stem: file for file in sorted(Path(__file__).parent.glob("*.yaml"))}
    if not isinstance(name, str) or name not in files:
        raise NotFoundError(f"There is no preset {name!r}. The presets are: {', '.join(files)}.")
    return load_config(files[name])
