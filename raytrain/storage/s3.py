"""Locations in S3."""

import io
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self, TypeVar

from botocore.exceptions import ClientError

from raytrain.errors import StorageError
from raytrain.storage.location import FileVersion
from raytrain.storage.remote import IN_PARTS_FROM_BYTES, THREADS, RemoteLocation
from raytrain.storage.retries import brief_retries, in_parallel
from raytrain.storage.s3_client import is_transient, request, status_of
from raytrain.storage.stores import S3

_MIN_PART_BYTES = 5 << 20  # S3's rule for all parts but the last
_COPIED_PART_BYTES = 128 << 20
_DELETES_AT_ONCE = 1000

T = TypeVar("T")


class S3Location(RemoteLocation):
    """A key or a prefix in S3, or in a store that speaks its protocol."""

    store = S3

    def read(self) -> bytes | None:
        def get(s3: Any) -> bytes | None:
            try:
                return bytes(s3.get_object(**self._address)["Body"].read())
            except s3.exceptions.NoSuchKey:
                return None

        return self._request("read", get)

    def read_part(self, start: int, end: int) -> bytes:
        def get(s3: Any) -> bytes:
            with _suppress_status(416):  # the file ends before `start`
                return bytes(s3.get_object(**self._address, Range=f"bytes={start}-{end - 1}")["Body"].read())
            return b""

        return self._request("read", get) if start < end else b""

    def write(self, content: bytes) -> None:
        if len(content) < IN_PARTS_FROM_BYTES:
            self._request("write", lambda s3: s3.put_object(**self._address, Body=content))
        else:
            self._request("write", lambda s3: s3.upload_fileobj(io.BytesIO(content), **self._address), in_parts=True)

    def write_from(self, offset: int, content: bytes) -> int:
        """Have the store itself copy what is kept of a large file, so that only `content` is sent."""
        if offset >= _MIN_PART_BYTES and self._request("write", lambda s3: self._splice(s3, offset, content)):
            return offset + len(content)
        return super().write_from(offset, content)

    def version(self) -> FileVersion | None:
        def head(s3: Any) -> FileVersion | None:
            with _suppress_status(404):
                found = s3.head_object(**self._address)
                return FileVersion(found["ContentLength"], found["ETag"])
            return None

        return self._request("read", head) if self.key else None

    def delete(self) -> None:
        names = self.files()
        if not names:
            self._request("delete", lambda s3: s3.delete_object(**self._address))
            return
        for start in range(0, len(names), _DELETES_AT_ONCE):
            self._delete_batch([(self / name).key for name in names[start : start + _DELETES_AT_ONCE]])
        self.discard_unfinished(0)

    def discard_unfinished(self, older_than: float) -> None:
        """Abort broken uploads. Their parts are in no listing of files, and are paid for until then."""

        def abort(s3: Any) -> None:
            for upload in self._listing(s3, "list_multipart_uploads", "Uploads"):
                began = upload["Initiated"].timestamp() if "Initiated" in upload else math.inf
                if not older_than or time.time() - began > older_than:
                    with _suppress_status(404):
                        s3.abort_multipart_upload(Bucket=self.bucket, Key=upload["Key"], UploadId=upload["UploadId"])

        with brief_retries(), suppress(StorageError):  # it takes two permissions that nothing else needs
            self._request("tidy", abort)

    def upload(self, file: Path) -> None:
        self._request("write", lambda s3: s3.upload_file(str(file), **self._address), in_parts=True)

    def _write_if_absent(self, content: bytes) -> bool:
        def put(s3: Any) -> bool:
            with _suppress_status(412):
                s3.put_object(**self._address, Body=content, IfNoneMatch="*")
                return True
            return False

        return self._request("write", put)

    def _list(self) -> dict[str, FileVersion]:
        listed = self._request("list", lambda s3: self._listing(s3, "list_objects_v2", "Contents"))
        return {item["Key"]: FileVersion(item["Size"], item["ETag"]) for item in listed}

    def _list_prefixes(self) -> list[str]:
        listed = self._request("list", lambda s3: self._listing(s3, "list_objects_v2", "CommonPrefixes", Delimiter="/"))
        return [item["Prefix"] for item in listed]

    def _copy_file(self, target: Self) -> None:
        self._request("copy", lambda s3: s3.copy(self._address, **target._address), in_parts=True)

    def _download_to(self, file: Path) -> None:
        self._request("read", lambda s3: s3.download_file(**self._address, Filename=str(file)), in_parts=True)

    @property
    def _address(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key}

    def _request(self, action: str, send: Callable[[Any], T], in_parts: bool = False) -> T:
        return request(f"{action} {self}", send, in_parts)

    def _listing(self, s3: Any, operation: str, field: str, **options: str) -> list[Any]:
        pages = s3.get_paginator(operation).paginate(Bucket=self.bucket, Prefix=self._prefix, **options)
        return [item for page in pages for item in page.get(field, ())]

    def _splice(self, s3: Any, offset: int, content: bytes) -> bool:
        """Rewrite the file as a multipart upload of its own first `offset` bytes and then `content`.

        Return False if the store will not do it, or if the file has lost what was to be kept.
        """
        count = math.ceil(offset / _COPIED_PART_BYTES)
        upload = None
        try:
            upload = self._address | {"UploadId": s3.create_multipart_upload(**self._address)["UploadId"]}

            def copy(number: int) -> Any:
                span = f"bytes={offset * (number - 1) // count}-{offset * number // count - 1}"
                answer = s3.upload_part_copy(
                    **upload, PartNumber=number, CopySource=self._address, CopySourceRange=span
                )
                return answer["CopyPartResult"]

            parts = in_parallel(copy, range(1, count + 1), THREADS)
            if content:
                parts.append(s3.upload_part(**upload, PartNumber=count + 1, Body=content))
            listed = [{"PartNumber": number, "ETag": part["ETag"]} for number, part in enumerate(parts, 1)]
            s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": listed})
        except ClientError as error:
            if upload:
                with suppress(ClientError):
                    s3.abort_multipart_upload(**upload)
            if is_transient(error):
                raise
            return False
        return True

    def _delete_batch(self, keys: list[str]) -> None:
        def delete(s3: Any) -> None:
            try:
                batch = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
                undeleted = [
                    each["Key"] for each in s3.delete_objects(Bucket=self.bucket, Delete=batch).get("Errors", ())
                ]
            except ClientError as error:
                if is_transient(error):
                    raise
                undeleted = keys  # not every store takes a batch
            for key in undeleted:
                s3.delete_object(Bucket=self.bucket, Key=key)

        self._request("delete", delete)


@contextmanager
def _suppress_status(status: int) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if status_of(error) != status:
            raise
