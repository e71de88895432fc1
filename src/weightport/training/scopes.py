"""Whether a config is compatible with the one that a checkpoint was saved with."""

from collections.abc import Mapping, Sequence
from typing import Any

from weightport.core import trees
from weightport.core.arguments import require_type
from weightport.core.configs import key_text, plain_config
from weightport.core.errors import ConfigError
from weightport.core.names import printable
from weightport.training.presets import preset

Scopes = Mapping[str, Sequence[str]]

DEFAULT_SCOPE = "resume"


class _Absent:
    def __repr__(self) -> str:
        return "absent"


_ABSENT = _Absent()


def check_config(
    saved: Any,
    current: Any,
    scopes: Scopes | str | None = None,
    scope: str | None = None,
    *,
    defaults: Mapping[str, Any] | None = None,
    where: str = "the checkpoint",
) -> None:
    """Raise a ConfigError that lists every path of a scope at which two configs differ.

    `scopes` maps names to lists of dotted paths, or names a preset. Without `scope`, it is `resume` if there is one,
    and else everything. `defaults` stand in for what either config lacks.
    """
    scopes, defaults = resolve_scopes(scopes, defaults)
    scope = chosen_scope(scopes, scope)
    before, now = (_leaves(config, defaults) for config in (saved, current))
    names = list(before | now)
    lines: dict[str, str] = {}
    for path in [""] if scope is None else scopes[scope]:
        covered = [name for name in names if not path or name == path or name.startswith(f"{path}.")]
        if path and not covered:  # Most likely misspelt, and so a check that could never fail.
            lines[path] = "absent from both; correct the scope, or give it a default"
        for name in covered:
            if not _equal(old := before.get(name, _ABSENT), new := now.get(name, _ABSENT)):
                lines[name] = f"saved {old!r}, now {new!r}"
    if lines:
        raise ConfigError(
            f"The config differs from that of {where}{'' if scope is None else f' in the scope {scope!r}'}:\n"
            + "".join(f"  {printable(name)}: {line}\n" for name, line in lines.items())
            + "Use the saved values, or a scope that leaves these out."
        )


def resolve_scopes(scopes: Scopes | str | None, defaults: Mapping[str, Any] | None) -> tuple[Scopes, dict[str, Any]]:
    """The scopes and defaults that a user gave, or a preset's, checked."""
    defaults = _with_text_keys(plain_config({} if defaults is None else defaults, "the defaults"))
    require_type(defaults, dict, "defaults", "a part of a config", ConfigError)
    if isinstance(scopes, str):
        found = preset(scopes)
        return found["scopes"], _completed(defaults, found["defaults"])
    require_type(scopes, Mapping | None, "scopes", 'a dict such as {"resume": ["model"]}, or a preset', ConfigError)
    for name, paths in (scopes or {}).items():
        if not isinstance(paths, list | tuple | set) or not all(isinstance(path, str) for path in paths):
            raise ConfigError(f'The scope {name!r} must be a list of dotted paths, such as ["model"], not {paths!r}.')
    return scopes or {}, defaults


def chosen_scope(scopes: Scopes, scope: str | None) -> str | None:
    if scope is None:
        return DEFAULT_SCOPE if DEFAULT_SCOPE in scopes else None
    if not isinstance(scope, str) or scope not in scopes:
        known = f"The scopes are: {', '.join(map(str, scopes))}." if scopes else "Define it with scopes=."
        raise ConfigError(f"There is no scope {scope!r}. {known}")
    return scope


def _leaves(config: Any, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Values by dotted name, which is the same for a list and a tuple, and for the keys 1 and "1"."""
    complete = _completed(_with_text_keys(plain_config({} if config is None else config)), defaults)
    leaves = trees.flatten(complete, where="the config") if complete != {} else {}
    return {name: value for name, (_, value) in leaves.items()}


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {key_text(key): _with_text_keys(child) for key, child in value.items()}
    return [_with_text_keys(child) for child in value] if isinstance(value, list | tuple) else value


def _completed(config: Any, defaults: Any) -> Any:
    if not (isinstance(config, dict) and isinstance(defaults, dict)):
        return config
    return defaults | {key: _completed(value, defaults.get(key)) for key, value in config.items()}


def _equal(old: Any, new: Any) -> bool:
    both_nan = old != old and new != new
    return both_nan or (old == new and isinstance(old, bool) == isinstance(new, bool))
