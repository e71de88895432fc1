"""From what a user types to a Location."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypedDict

from weightport.core.arguments import require_type
from weightport.core.errors import NotFoundError
from weightport.storage.locations import LocalLocation, Location, local_path

Address = str | os.PathLike[str]


class StoreOptions(TypedDict, total=False):
    """`storage_options` go to fsspec; the rest are for `hf://`, where `stream` reads by ranges and caches nothing."""

    storage_options: Mapping[str, Any] | None
    stream: bool
    revision: str | None
    cache_dir: str | Path | None
    token: str | bool | None
    offline: bool
    force_download: bool


_OPTION_TYPES: dict[str, tuple[Any, str]] = {
    "storage_options": (Mapping, "a dict of options for fsspec"),
    "revision": (str, "the name of a branch, a tag or a commit"),
    "cache_dir": (str | os.PathLike, "a path"),
    "token": (str | bool, "text, or False for none"),
}


def locate(address: Address, options: StoreOptions | None = None) -> Location:
    require_type(
        os.fspath(address) if isinstance(address, os.PathLike) else address, str, "A path or URL", "text or a Path"
    )
    given: Mapping[str, Any] = options or {}
    for name, (types, expected) in _OPTION_TYPES.items():
        require_type(given.get(name), types | None, f"`{name}`", expected)
    if address == "":  # As an unset variable gives. pathlib would take it for the working folder.
        raise NotFoundError('The path is empty. For the working folder, write ".".')
    # pathlib turns `s3://a/b` into `s3:/a/b`.
    slashes = "//" if isinstance(address, str) else "//?"
    match = re.fullmatch(rf"((?:\w+::)*[A-Za-z][\w+.-]+):{slashes}(.*)", os.fspath(address), re.DOTALL)
    if match is None:
        return LocalLocation(local_path(address))
    scheme, rest = match[1].lower(), match[2]
    hub_options: dict[str, Any] = dict(given)
    storage_options = hub_options.pop("storage_options", None) or {}
    if scheme == "file":
        return LocalLocation(local_path(rest))
    return _on_hub(rest, hub_options) if scheme == "hf" else _on_store(f"{scheme}://{rest}", storage_options)


def _on_store(url: str, options: Mapping[str, Any]) -> Location:
    if url.startswith(("http://", "https://")):
        from weightport.storage.web import WebLocation

        return WebLocation.connect(url, options)
    from weightport.storage.remote import RemoteLocation

    return RemoteLocation.connect(url, options)


def _on_hub(rest: str, options: Mapping[str, Any]) -> Location:
    from weightport.storage.hub import HubLocation, Repository

    match = re.fullmatch(r"([\w.-]+(?:/[\w.-]+)?)(?:@(refs/pr/\d+|[^/]+))?(?:/+(.*?))?/*", rest)
    if match is None:  # It is not quoted, since it may hold a token.
        raise NotFoundError("This hf:// address names no repository. Write hf://org/name or hf://org/name/file.")
    repository = Repository(match[1], **options)
    repository.revision = repository.revision or match[2]
    if repository.cache_dir is not None:
        repository.cache_dir = local_path(repository.cache_dir)
    return HubLocation(repository, match[3] or "")
