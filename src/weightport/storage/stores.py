"""Calls to an fsspec file system: retried where that can help, and failing without a credential in the message."""

import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from weightport.core.errors import NotFoundError, StorageError, WeightportError
from weightport.core.optional import require

Result = TypeVar("Result")

RETRY_PAUSES = (0, 0.1, 0.5, 2)
# A password may hold any character, but what follows a host's colon is a port.
_USER_AND_PASSWORD = r"(?<=//)([^/?#@:\[]*:(?!:|\d+([/?#]|$))[^@]*@)?([^/?#]*@)?"


def connect(url: str, options: Mapping[str, Any]) -> tuple[Any, str]:
    """The file system that serves `url`, and the path on it."""
    from fsspec.core import url_to_fs

    if url.startswith(("s3:", "s3a:")):
        require("s3fs", extra="s3", purpose="An s3 address")
    try:
        return url_to_fs(url, **{"use_listings_cache": False, **options})
    except ImportError as error:
        raise StorageError(f"Cannot reach {without_secrets(url)}: {error}") from None
    except Exception as error:
        raise StorageError(
            f"Cannot reach {without_secrets(url)} ({type(error).__name__}). Check its scheme and storage_options."
        ) from None


def without_secrets(url: str) -> str:
    """A URL less its user, password, query and fragment."""
    return re.sub(r"[?#].*", "", re.sub(_USER_AND_PASSWORD, "", url), flags=re.DOTALL)


def attempt(action: str, name: str, call: Callable[[], Result]) -> Result:
    """`call()`, tried again after a dropped connection or a server's error."""
    for pause in (*RETRY_PAUSES, None):
        try:
            return call()
        except WeightportError:
            raise
        except Exception as error:  # Each store's client has families of its own.
            status = status_of(error)
            if pause is None or not (status is None or status == 429 or status >= 500):
                failure = _explain(action, name, error)
                break
        time.sleep(pause)
    raise failure  # Outside the handler: the client's own text can quote a signed URL or a header.


def _explain(action: str, name: str, error: BaseException) -> WeightportError:
    status = status_of(error)
    if status == 404:
        return NotFoundError(f"Cannot {action} {name}: it does not exist (404).")
    if status in (401, 403):
        return StorageError(f"Cannot {action} {name}: access was denied ({status}). Check the credentials.")
    cause = f"the server answered {status}" if status else type(error.__cause__ or error).__name__
    return StorageError(f"Cannot {action} {name}: {cause}. Check the address, the credentials and the connection.")


def status_of(error: BaseException) -> int | None:
    """The HTTP status behind an error, or the one that it amounts to."""
    for each in filter(None, (error, error.__cause__)):
        response = getattr(each, "response", None)
        in_dict = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
        status = in_dict or getattr(response, "status_code", None) or getattr(each, "status", None)
        if isinstance(status, int):
            return status
    # fsspec's HTTP client reports a lost connection as a missing file, with the truth as its cause.
    if isinstance(error, FileNotFoundError) and isinstance(error.__cause__, FileNotFoundError | None):
        return 404
    return 403 if isinstance(error, PermissionError) else None
