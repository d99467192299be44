"""Requests to S3, and which of their failures are worth retrying. boto3's usual sources supply the settings."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import boto3
import urllib3
from boto3.exceptions import Boto3Error, RetriesExceededError, S3UploadFailedError
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError
from s3transfer import exceptions as transfers

from raytrain.errors import StorageError
from raytrain.storage.retries import ATTEMPTS_FOR_A_PART, NEVER_REACHED_SECONDS, TRANSIENT_STATUSES, RetryLimits, retry
from raytrain.storage.stores import S3, Settings

_TRANSIENT_STATUSES = (*TRANSIENT_STATUSES, 409)
_TRANSIENT_CODES = ("RequestTimeout", "SlowDown", "InternalError", "IncompleteBody", "BadDigest")
_INTERRUPTED_TRANSFERS = (
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    exceptions.FlexibleChecksumError,
    ResponseParserError,
    RetriesExceededError,
    transfers.RetriesExceededError,
    urllib3.exceptions.HTTPError,
)
_FAILURES = (
    Boto3Error,
    exceptions.BotoCoreError,
    exceptions.ClientError,
    transfers.S3DownloadFailedError,
    *_INTERRUPTED_TRANSFERS,
)

T = TypeVar("T")

_reached: set[Settings] = set()


def request(what: str, send: Callable[[Any], T], in_parts: bool = False) -> T:
    """Call `send` with a client, and retry it if it fails. `what` completes "Cannot ...".

    A transfer `in_parts` first retries the one part that failed, and only then starts over.
    """
    settings, limits = S3.settings(), RetryLimits.from_environment(S3)
    attempts = max(int(min(limits.attempts, ATTEMPTS_FOR_A_PART)), 1) if in_parts else 1
    try:
        answer = retry(lambda: send(_client(settings, attempts)), functools.partial(_patience, settings), limits, what)
    except _FAILURES as error:
        raise StorageError(f"Cannot {what}: {' '.join(str(error).split())}") from error
    _reached.add(settings)
    return answer


def status_of(error: exceptions.ClientError) -> int:
    return int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def is_transient(error: exceptions.ClientError) -> bool:
    """Return whether a retry may succeed.

    409 counts, since it means that another request for the same key was under way, and not how that one ended.
    """
    return status_of(error) in _TRANSIENT_STATUSES or error.response.get("Error", {}).get("Code") in _TRANSIENT_CODES


@functools.cache
def _client(_settings: Settings, attempts: int) -> Any:
    retries = {"mode": "standard", "total_max_attempts": attempts}
    config = Config(retries=retries, connect_timeout=10, read_timeout=30, max_pool_connections=40)
    return boto3.Session().client("s3", config=config)


def _patience(settings: Settings, error: BaseException) -> float:
    """Return for how many seconds an error is worth retrying."""
    if isinstance(error, S3UploadFailedError):
        error = error.__context__ or error
    if isinstance(error, exceptions.ClientError):
        return math.inf if is_transient(error) else 0
    if isinstance(error, exceptions.ConnectionError):
        if "CERTIFICATE_VERIFY_FAILED" in str(error):
            return 0
        return math.inf if settings in _reached else NEVER_REACHED_SECONDS
    return math.inf if isinstance(error, _INTERRUPTED_TRANSFERS) else 0
