"""Requests to Google Cloud Storage and Azure Blob Storage through obstore, and which failures are worth retrying.

obstore's errors carry their details only as text: a summary, and below it a dump of the causes.
"""

import functools
import math
import re
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from obstore.exceptions import BaseError
from obstore.store import AzureStore, GCSStore

from raytrain.errors import StorageError
from raytrain.storage.retries import ATTEMPTS_FOR_A_PART, NEVER_REACHED_SECONDS, TRANSIENT_STATUSES, RetryLimits, retry
from raytrain.storage.stores import AZURE, Settings, Store

_STATUS = re.compile(r"status code: (\d{3})\b|\(code: (\d{3})\)")
_CODE = re.compile(r"<Code>(\w+)</Code>")
_NO_ANSWER = re.compile(r"HttpError \{\s+kind: (\w+)")
_SERVER = re.compile(r"performing [A-Z]+ (https?://[^/ ]+)")
_TRANSIENT_CONFLICTS = ("PendingCopyOperation", "OperationAborted")
"""Only these conflicts are retried. Most others last, such as a read of a file in the archive tier."""

T = TypeVar("T")
Client = AzureStore | GCSStore

_reached: set[tuple[Store, Settings]] = set()


class StillPending(Exception):
    """The store has accepted a request, and is still working on it."""


def request(store: Store, bucket: str, what: str, send: Callable[[Client], T], in_parts: bool = False) -> T:
    """Call `send` with a client, and retry it if it fails. `what` completes "Cannot ...".

    A transfer `in_parts` first retries the one part that failed, and only then starts over.
    """
    settings = store.settings()
    if fault := _misconfiguration(store, bucket, dict(settings)):
        raise StorageError(f"Cannot {what}: {fault}")
    patience = functools.partial(_patience, (store, settings) in _reached)
    try:
        client = _client(store, bucket, settings, in_parts)
        answer = retry(lambda: send(client), patience, RetryLimits.from_environment(store), what)
    except (BaseError, FileNotFoundError, ValueError, StillPending) as error:
        raise StorageError(f"Cannot {what}: {_reason(store, error)}") from error
    _reached.add((store, settings))
    return answer


def status_of(error: Exception) -> int | None:
    found = _STATUS.search(_summary(error))
    return int(found[1] or found[2]) if found else None


def code_of(error: Exception) -> str | None:
    """Return the server's own name for the failure."""
    found = _CODE.search(_summary(error))
    return found[1] if found else None


def _misconfiguration(store: Store, bucket: str, settings: dict[str, str]) -> str | None:
    """Return what is wrong with settings at which obstore would panic, or would not say what to set."""
    if not bucket:
        return "the address names no bucket."
    if store == AZURE and not settings.keys() & {"AZURE_STORAGE_ACCOUNT_NAME", "AZURE_STORAGE_USE_EMULATOR"}:
        return f"set AZURE_STORAGE_ACCOUNT_NAME to the storage account and, to use its key, {store.key}."
    if not settings.get(store.endpoint, "https://").startswith(("https://", "http://")):
        return f"{store.endpoint} must start with https:// or http://."
    broken = (name for name in store.temporary if not settings.get(name, "").isprintable())
    return next((f"{name} holds a line break or another control character." for name in broken), None)


@functools.cache
def _client(store: Store, bucket: str, settings: Settings, in_parts: bool) -> Client:
    """Return a client. A large file may take any time, so only silence is limited, and sending a part is silence."""
    options: Any = {"connect_timeout": "10s", "read_timeout": "120s" if in_parts else "30s", "timeout": "7d"}
    options["allow_http"] = True  # for an endpoint that the user has given so
    retries: Any = {"max_retries": ATTEMPTS_FOR_A_PART - 1 if in_parts else 0, "retry_timeout": timedelta(minutes=4)}
    client_class = AzureStore if store == AZURE else GCSStore
    return client_class(bucket, client_options=options, retry_config=retries)


def _patience(was_reached: bool, error: Exception) -> float:
    """Return for how many seconds an error is worth retrying."""
    if isinstance(error, StillPending) or code_of(error) in _TRANSIENT_CONFLICTS:
        return math.inf
    if status := status_of(error):
        return math.inf if status in TRANSIENT_STATUSES else 0
    failure = _connection_failure(error)
    if not failure or failure == "Untrusted":
        return 0
    return NEVER_REACHED_SECONDS if failure in ("Connect", "Timeout") and not was_reached else math.inf


def _connection_failure(error: Exception) -> str | None:
    found = _NO_ANSWER.search(str(error))
    if not found:
        return None
    return "Untrusted" if "InvalidCertificate(" in str(error) else found[1]


def _summary(error: Exception) -> str:
    return " ".join(str(error).partition("\n\nDebug source:")[0].split())


def _reason(store: Store, error: Exception) -> str:
    """Return a sentence that explains one of obstore's errors."""
    summary = _summary(error)
    found = _SERVER.search(summary)
    server = found[1] if found else store.name
    status = status_of(error)
    if "token request" in summary:
        answer = f"answered {status}" if status else "did not answer"
        return f"{server} was asked for a token, and {answer}. Give credentials, for example in {store.key}."
    if status:
        code = code_of(error)
        answer = f"{status} ({code})" if code else str(status)
        advice = " Check the credentials and their permissions." if status in (401, 403) else ""
        return f"{server} answered {answer}.{advice}"
    failure = _connection_failure(error)
    if failure == "Untrusted":
        return f"the SSL certificate of {server} is not trusted."
    if failure == "Connect":
        return f"could not connect to {server}."
    if failure:
        return f"the connection to {server} broke off."
    return summary
