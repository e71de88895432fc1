"""Normalization statistics in NetCDF files, checked against a schema."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from xxhash import xxh3_128

from weightport.core.configs import plain_config
from weightport.core.errors import ConfigError, FormatError, NotFoundError
from weightport.core.names import printable
from weightport.core.optional import require
from weightport.storage.addresses import Address, locate
from weightport.storage.configs import load_config
from weightport.storage.locations import LocalLocation
from weightport.training.presets import preset

_SHOWN = 40  # Coordinate values in a message.


class _FileRules(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    variables: list[str] | dict[str, list[str] | None] = []
    """The required ones; in a mapping, each with its dimensions."""
    finite: bool = True
    positive: bool = False


class _Schema(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    files: dict[str, _FileRules]
    coordinates: dict[str, list[int | float | str]] = {}


class _MissingStatisticsError(ConfigError, NotFoundError):
    """Among the violations is a file that does not exist."""


def load_stats(folder: Address, schema: Mapping[str, Any] | Address) -> dict[str, Any]:
    """Each file of a schema as an xarray Dataset in memory, by its name without the suffix.

    `schema` is plain data, a config file or the name of a preset. One ConfigError lists every violation.
    """
    if not isinstance(location := locate(folder), LocalLocation):
        raise ConfigError(f"{location} is not a local folder. Download the statistics first.")
    rules, root = _schema(schema), location.path
    stats: dict[str, Any] = {}
    faults: list[str] = []
    absent = [name for name in rules.files if not (root / name).is_file()]
    for name, file_rules in rules.files.items():
        try:
            stats[os.path.splitext(name)[0]] = dataset = _read(root / name)
            found = list(_violations(dataset, file_rules, rules.coordinates))
        except FormatError as error:
            found = ["the file does not exist" if name in absent else str(error)]
        faults += [printable(f"  {name}: {fault}") for fault in found]
    if faults:
        raise (_MissingStatisticsError if absent else ConfigError)(
            "\n".join([f"The statistics in {root} break their schema:", *faults, "Fetch or compute them again."])
        )
    return stats


def stats_digest(stats: Mapping[str, Any]) -> str:
    """A digest of the values that `load_stats` returned. Put it in a config to compare statistics by content."""
    if not isinstance(stats, Mapping) or not all(hasattr(dataset, "variables") for dataset in stats.values()):
        raise ConfigError("`stats` must map names to xarray datasets, as `load_stats` returns them.")
    digest = xxh3_128()
    for file in sorted(stats):
        for name, variable in sorted(stats[file].variables.items()):
            values = variable.values
            digest.update(repr((file, name, variable.dims, values.shape)).encode())
            digest.update(values.astype("<f8").tobytes() if _is_numeric(values) else repr(values.tolist()).encode())
    return digest.hexdigest()


def _schema(schema: Mapping[str, Any] | Address) -> _Schema:
    if not isinstance(schema, str | os.PathLike):
        data = plain_config(schema, "the schema")
    else:
        data = load_config(schema) if Path(schema).suffix else preset(os.fspath(schema))["statistics"]
    try:
        rules = msgspec.convert(data, _Schema)
    except msgspec.ValidationError as error:
        raise ConfigError(f"The statistics schema is malformed: {error}. See docs/configs.md.") from error
    if len({os.path.splitext(name)[0] for name in rules.files}) < len(rules.files):
        raise ConfigError("Two files of the statistics schema differ only in their suffix. Rename one.")
    return rules


def _read(path: Path) -> Any:
    xarray = require("xarray", extra="netcdf", purpose="Reading statistics")
    try:
        with open(path, "rb") as file:
            engine = "scipy" if file.read(3) == b"CDF" else "h5netcdf"
        require(engine, extra="netcdf", purpose="Reading statistics")
        return xarray.load_dataset(path, engine=engine, decode_times=False, decode_timedelta=False)
    except (OSError, ValueError, TypeError, LookupError, RuntimeError) as error:
        first_line, _, _ = str(error).partition("\n")
        raise FormatError(f"it cannot be read as NetCDF: {first_line}") from error


def _violations(dataset: Any, rules: _FileRules, coordinates: Mapping[str, list[Any]]) -> Iterator[str]:
    required = rules.variables if isinstance(rules.variables, dict) else dict.fromkeys(rules.variables)
    if missing := sorted(required.keys() - dataset.data_vars.keys()):
        yield f"it lacks {', '.join(missing)}"
    for dimension, wanted in coordinates.items():
        if users := [name for name, variable in dataset.data_vars.items() if dimension in variable.dims]:
            yield from _coordinate_violations(dataset, dimension, wanted, users)
    for name, variable in dataset.data_vars.items():
        if (dimensions := required.get(name)) is not None and list(variable.dims) != dimensions:
            yield f"{name} has the dimensions {list(variable.dims)}, not {dimensions}"
        if not _is_numeric(variable.values):
            if name in required:
                yield f"{name} holds {variable.dtype}, not numbers"
            continue
        if rules.finite:
            yield from _value_violations(name, variable, ~np.isfinite(variable.values), "finite")
        if rules.positive:
            yield from _value_violations(name, variable, variable.values <= 0, "strictly positive")


def _coordinate_violations(dataset: Any, dimension: str, wanted: list[Any], users: list[str]) -> Iterator[str]:
    if dimension not in dataset.coords:
        yield f"{dimension} (of {', '.join(users)}) has no coordinate values"
        return
    values = dataset[dimension].values
    # A float32 file cannot hold 0.1 as the schema writes it.
    are_floats = values.dtype.kind == "f" and not any(isinstance(value, str) for value in wanted)
    if values.tolist() != (np.array(wanted, values.dtype).tolist() if are_floats else wanted):
        yield f"{dimension} (of {', '.join(users)}) is {_shown(values.tolist())}, not {_shown(wanted)} in this order"


def _value_violations(name: str, variable: Any, is_wrong: np.ndarray, quality: str) -> Iterator[str]:
    if count := np.count_nonzero(is_wrong):
        first = variable[np.unravel_index(np.argmax(is_wrong), variable.shape)]
        place = ", ".join(f"{key}={first[key].item()}" for key in variable.dims if key in first.coords)
        more = f" (and {count - 1:,} more)" if count > 1 else ""
        yield f"{name} must be {quality}, but is {first.item()}{place and f' at {place}'}{more}"


def _shown(values: list[Any]) -> str:
    return f"{values[:_SHOWN]}{f' and {len(values) - _SHOWN:,} more' if values[_SHOWN:] else ''}"


def _is_numeric(values: np.ndarray) -> bool:
    return values.dtype.kind in "biuf"
