"""Files and folders at http(s) addresses."""

import posixpath
import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from fsspec.asyn import sync

from weightport.core.errors import StorageError
from weightport.core.optional import require
from weightport.storage import stores
from weightport.storage.files import File, LocalFile
from weightport.storage.remote import RemoteFile, RemoteLocation

_SILENCE_SECONDS = 120
_HARMLESS_HEADERS = {"accept", "accept-encoding", "content-length", "content-type", "range", "user-agent"}
# A web server need not list its folders.
_USUAL_NAMES = (
    "model.safetensors.index.json",
    "pytorch_model.bin.index.json",
    "model.safetensors",
    "pytorch_model.bin",
)


class WebLocation(RemoteLocation):
    """A URL's query, which may be a signature, goes along to the files beside it."""

    @classmethod
    def connect(cls, url: str, options: Mapping[str, Any]) -> RemoteLocation:
        require("aiohttp", extra="http", purpose="An http(s) address")
        # aiohttp would respell the escapes in a URL, and so break its signature.
        location = super().connect(url, {"get_client": _session, "encoded": True, **options})
        return replace(location, path=_escaped(url))

    @property
    def _url(self) -> str:
        """Without the query and the fragment."""
        return re.split(r"[?#]", self.path, maxsplit=1)[0]

    @property
    def _query(self) -> str:
        return self.path.removeprefix(self._url)

    @property
    def name(self) -> str:
        return unquote(posixpath.basename(self._url.rstrip("/")))

    @property
    def parent(self) -> RemoteLocation:
        folder = re.sub(r"(://[^/]*(?:/.*)?)/[^/]+/*$", r"\1/", self._url)
        return replace(self, path=folder + self._query, label=stores.without_secrets(folder))

    def child(self, relative: str) -> RemoteLocation:
        path = posixpath.join(self._url, quote(relative)) + self._query
        return replace(self, path=path, label=posixpath.join(self.label, relative))

    def is_file(self) -> bool:
        return not self._url.endswith("/") and bool(info := self.info()) and not _was_sent_to_folder(info)

    def is_folder(self) -> bool:
        return self._url.endswith("/") or _was_sent_to_folder(self.info())

    def names(self) -> list[str]:
        try:
            # fsspec puts the folder's whole address, query and all, before each link of its page.
            links = [path.removeprefix(self.path.rstrip("/")) for path in self._listing()]
        except StorageError:  # Servers that do not list a folder often answer 403.
            if not (usual := self._usual_names()):
                raise
            return usual
        return sorted({replace(self, path=link).name for link in links} - {""}) or self._usual_names()

    def _usual_names(self) -> list[str]:
        return [name for name in _USUAL_NAMES if self.child(name).is_file()]

    def _open(self, info: dict[str, Any]) -> File:
        size = info["size"]
        if size and stores.attempt("read", self.label, lambda: self._serves_ranges(size)):
            return RemoteFile(self, info)
        return _Downloaded(self)

    def _serves_ranges(self, size: int) -> bool:
        try:
            return len(self.fetch(1, 2, size)) == 1
        except ValueError:
            return False

    def fetch(self, start: int, stop: int, size: int) -> bytes:
        # Not cat_file, which takes the whole body of a server that ignores the range for that range.
        with self.system.open(self.path, size=size, cache_type="none") as file:
            file.seek(start)
            return file.read(stop - start)

    def upload(self, source: Path) -> None:
        stores.attempt("write", self.label, lambda: sync(self.system.loop, self._request, "PUT", source))

    def delete(self) -> None:
        if self.is_file():
            stores.attempt("delete", self.label, lambda: sync(self.system.loop, self._request, "DELETE"))

    async def _request(self, method: str, body: Path | None = None) -> None:
        """fsspec cannot delete, and it takes a PUT for done when a redirect has turned it into a GET."""
        session, url = await self.system.set_session(), self.system.encode_url(self.path)
        with body.open("rb") if body else nullcontext() as data:
            async with session.request(method, url, data=data, **self.system.kwargs) as response:
                response.raise_for_status()
                if response.method != method or response.status >= 300:
                    raise StorageError(f"Cannot change {self}: the server redirects, perhaps to a page for logging in.")


def _escaped(url: str) -> str:
    """A URL as it was typed, except for the characters that a request cannot hold."""
    from yarl import URL

    server, rest = re.findall(r"(\w+://[^/?#]*)(.*)", url, re.DOTALL)[0]
    try:
        server = str(URL(server))
    except ValueError:
        raise StorageError(f"{stores.without_secrets(url)} is no valid address. Escape a password's signs.") from None
    return server + quote(re.sub(r"%(?![0-9A-Fa-f]{2})", "%25", rest), safe="%/:?#[]@!$&'()*+,;=")


def _was_sent_to_folder(info: dict[str, Any]) -> bool:
    """Whether the server redirected to a path that ends with a slash."""
    return stores.without_secrets(info.get("url", "")).endswith("/")


class _Downloaded(LocalFile):
    """The whole of a file whose server gives no ranges."""

    def __init__(self, location: RemoteLocation) -> None:
        self._owner = location  # The copy goes when that does.
        super().__init__(location.local_path(), location.label)


async def _session(auth: Any = None, **options: Any) -> Any:
    """aiohttp's own defaults ignore proxy settings, end a transfer after five minutes, and let redirects take keys."""
    import aiohttp

    timeout = aiohttp.ClientTimeout(total=None, sock_connect=_SILENCE_SECONDS, sock_read=_SILENCE_SECONDS)
    options = {"trust_env": True, "timeout": timeout, "requote_redirect_url": False, **options}
    if auth is not None:  # A session's `auth` would go to every host.
        options["headers"] = {**options.get("headers", {}), "Authorization": auth.encode()}
    guard = aiohttp.TraceConfig()
    guard.on_request_redirect.append(_drop_credentials)
    options["trace_configs"] = [*options.get("trace_configs", ()), guard]
    return aiohttp.ClientSession(**options)


async def _drop_credentials(_session: Any, _context: Any, redirect: Any) -> None:
    """Any header of the user's may be a key, such as `PRIVATE-TOKEN`, so none goes on to another server."""
    here, headers = redirect.url, redirect.response.headers
    there = here.join(type(here)(headers.get("Location") or headers.get("URI", "")))
    if not there.absolute or there.origin() not in (here.origin(), here.with_scheme("https").origin()):
        for name in {name.lower() for name in redirect.headers} - _HARMLESS_HEADERS:
            del redirect.headers[name]
