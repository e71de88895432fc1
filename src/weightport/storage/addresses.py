"""From what a user types to a Location."""

import os
import re
from pathlib import Path
from typing import TypedDict

from weightport.core.errors import NotFoundError
from weightport.storage.locations import LocalLocation, Location, local_path

Address = str | os.PathLike[str]


class StoreOptions(TypedDict, total=False):
    """For `hf://` addresses."""

    revision: str | None
    cache_dir: str | Path | None
    token: str | bool | None
    offline: bool
    force_download: bool


def locate(address: Address, options: StoreOptions | None = None) -> Location:
    # pathlib turns `hf://a/b` into `hf:/a/b`.
    url = re.fullmatch(r"([A-Za-z][\w+.-]+)://?(.*)", os.fspath(address), re.DOTALL)
    if url is None:
        return LocalLocation(local_path(address))
    return _on_hub(url[2], options or {})


def _on_hub(rest: str, options: StoreOptions) -> Location:
    from weightport.storage.hub import HubLocation, Repository

    match = re.fullmatch(r"([^/@]+(?:/[^/@]+)?)(?:@([^/]+))?/?(.*?)/*", rest)
    if match is None:
        raise NotFoundError(f"hf://{rest} names no repository. Write hf://org/name or hf://org/name/file.")
    repository = Repository(match[1], **options)
    repository.revision = repository.revision or match[2]
    if repository.cache_dir is not None:
        repository.cache_dir = local_path(repository.cache_dir)
    return HubLocation(repository, match[3])
