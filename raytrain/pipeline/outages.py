"""What a run says and does when its storage fails or fills up."""

import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import TextIO

from raytrain.errors import RaytrainError, StorageError
from raytrain.runs import manifest
from raytrain.storage import Location
from raytrain.storage.local import disk_full_reason
from raytrain.storage.retries import retrying_while

SECONDS_AFTER_A_STOP = 10
"""How long a run that has been told to stop goes on waiting for storage, in the hope of a save."""

_ADVICE = "When storage works again, repeat the command."
_ADVICE_WHEN_FULL = "Free some space, and repeat the command."


def describe_checkpoint(checkpoint_step: int) -> str:
    return f"The last checkpoint is at step {checkpoint_step:,}" if checkpoint_step else "There is no checkpoint yet"


def explained(error: BaseException, checkpoint_step: int | None) -> StorageError | None:
    """Return the error to show if storage is what failed. A failure of several lines already says what to do."""
    failure = _storage_failure(error)
    if failure is None or "\n" in str(failure):
        return failure
    where = "" if checkpoint_step is None else f"{describe_checkpoint(checkpoint_step)}. "
    return StorageError(f"{failure}\n{where}{_ADVICE_WHEN_FULL if disk_full_reason(failure) else _ADVICE}")


def will_pass(error: StorageError) -> bool:
    """Return whether an explained error is the storage's fault rather than that of one run's files."""
    return str(error).endswith((_ADVICE, _ADVICE_WHEN_FULL))


@contextmanager
def explaining_a_full_disk(run: Location | None = None) -> Iterator[None]:
    """Turn any library's error about a full disk into a `StorageError` that names the last checkpoint of `run`."""
    try:
        yield
    except Exception as error:
        failure = _storage_failure(error)
        if failure and "\n" not in str(failure) and disk_full_reason(failure):
            failure = explained(error, manifest.newest_step(run / "checkpoints") if run else None)
        if failure is None or failure is error:
            raise
        raise failure from error
    finally:
        for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
            _drop_what_cannot_be_written(stream)


def giving_up_after_a_stop(stop_requested: Callable[[], bool]) -> AbstractContextManager[None]:
    """Return a context in which storage is retried for only `SECONDS_AFTER_A_STOP` once a stop is requested."""
    asked_at = math.inf

    def in_time() -> bool:
        nonlocal asked_at
        if stop_requested():
            asked_at = min(asked_at, time.monotonic())
        return time.monotonic() - asked_at < SECONDS_AFTER_A_STOP

    return retrying_while(in_time)


def _storage_failure(error: BaseException | None) -> StorageError | None:
    """Find a storage failure among an error's causes. Ray and Tune wrap errors, and a worker's comes as text."""
    while isinstance(error, Exception):
        if isinstance(error, StorageError):
            return error
        if isinstance(error, RaytrainError) and "OSError: [Errno" not in str(error):
            return None  # it is explained already
        if reason := disk_full_reason(error):
            return StorageError(f"Cannot write {getattr(error, 'filename', None) or 'a file'}: {reason}.")
        error = error.__cause__ or error.__context__
    return None


def _drop_what_cannot_be_written(stream: TextIO) -> None:
    """Output that `ray.log` had no room for stays buffered, and would make each later flush fail."""
    try:
        stream.flush()
    except ValueError:  # it is closed
        return
    except OSError:
        kept = os.dup(stream.fileno())
        nowhere = os.open(os.devnull, os.O_WRONLY)
        os.dup2(nowhere, stream.fileno())
        with suppress(OSError):
            stream.flush()
        os.dup2(kept, stream.fileno())
        os.close(kept)
        os.close(nowhere)
