"""Locations in S3."""

import io
import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from botocore.exceptions import ClientError

from raytrain.errors import StorageError
from raytrain.storage.damage import ends_of
from raytrain.storage.local import LocalLocation, naming_failures, replacing, scratch_folder
from raytrain.storage.location import Location, Version, digest, node_cache
from raytrain.storage.notices import warn
from raytrain.storage.retries import briefly, in_parallel
from raytrain.storage.s3_client import request, status_of, will_pass

_IN_PARTS_FROM_BYTES = 8 << 20  # as for boto3's own transfers
_LEAST_PART_BYTES = 5 << 20  # S3's rule for all parts but the last
_COPIED_PART_BYTES = 128 << 20
_DELETES_AT_ONCE = 1000
_THREADS = 4

T = TypeVar("T")


@dataclass(frozen=True)
class S3Location(Location):
    bucket: str
    key: str

    def __str__(self) -> str:
        return f"s3://{self.bucket}/{self.key}"

    def __truediv__(self, name: str) -> "S3Location":
        return S3Location(self.bucket, f"{self.key}/{name}".strip("/"))

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def path(self) -> None:
        return None

    def read(self) -> bytes | None:
        def get(s3: Any) -> bytes | None:
            try:
                return bytes(s3.get_object(**self._address)["Body"].read())
            except s3.exceptions.NoSuchKey:
                return None

        return self._request("read", get)

    def read_part(self, start: int, end: int) -> bytes:
        def get(s3: Any) -> bytes:
            with _except_status(416):  # the file ends before `start`
                return bytes(s3.get_object(**self._address, Range=f"bytes={start}-{end - 1}")["Body"].read())
            return b""

        return self._request("read", get) if start < end else b""

    def write(self, content: bytes) -> None:
        if len(content) < _IN_PARTS_FROM_BYTES:
            self._request("write", lambda s3: s3.put_object(**self._address, Body=content))
        else:
            self._request("write", lambda s3: s3.upload_fileobj(io.BytesIO(content), **self._address), in_parts=True)

    def write_from(self, offset: int, content: bytes) -> int:
        """Of a large file, the store itself copies what is kept, so only `content` travels."""
        if offset >= _LEAST_PART_BYTES and self._request("write", lambda s3: self._splice(s3, offset, content)):
            return offset + len(content)
        kept = (self.read() or b"")[:offset] if offset else b""
        self.write(kept + content)
        return len(kept) + len(content)

    def create(self, content: bytes) -> bool:
        def put(s3: Any) -> bool:
            with _except_status(412):
                s3.put_object(**self._address, Body=content, IfNoneMatch="*")
                return True
            return False

        return self._request("write", put) or self.read() == content  # a retry can lose to its own first attempt

    def is_file(self) -> bool:
        return self.version() is not None

    def files(self) -> list[str]:
        return sorted(self.versions())

    def version(self) -> Version | None:
        def head(s3: Any) -> Version | None:
            with _except_status(404):
                found = s3.head_object(**self._address)
                return Version(found["ContentLength"], found["ETag"])
            return None

        return self._request("read", head) if self.key else None

    def versions(self) -> dict[str, Version]:
        listed = self._request("list", lambda s3: self._listing(s3, "list_objects_v2", "Contents"))
        items = {item["Key"].removeprefix(self._prefix): item for item in listed}
        # Keys are any text, and are about to become local paths.
        safe = (name for name in items if not {"", ".."} & set(name.split("/")))
        return {name: Version(items[name]["Size"], items[name]["ETag"]) for name in safe}

    def delete(self) -> None:
        if not (names := self.files()):
            self._request("delete", lambda s3: s3.delete_object(**self._address))
            return
        for start in range(0, len(names), _DELETES_AT_ONCE):
            self._delete_together([(self / name).key for name in names[start : start + _DELETES_AT_ONCE]])
        self.discard_unfinished(0)

    def discard_unfinished(self, older_than: float) -> None:
        """The parts of a broken upload are in no listing of files, and are paid for until the upload is aborted."""

        def abort(s3: Any) -> None:
            for upload in self._listing(s3, "list_multipart_uploads", "Uploads"):
                began = upload["Initiated"].timestamp() if "Initiated" in upload else math.inf
                if not older_than or time.time() - began > older_than:
                    with _except_status(404):
                        s3.abort_multipart_upload(Bucket=self.bucket, Key=upload["Key"], UploadId=upload["UploadId"])

        with briefly(), suppress(StorageError):  # it takes two permissions that nothing else needs
            self._request("tidy", abort)

    def move_to(self, target: "S3Location") -> None:
        def copy(name: str) -> None:
            source = self / name
            source._request("copy", lambda s3: s3.copy(source._address, **(target / name)._address), in_parts=True)

        target.delete()
        for name in self.files():
            copy(name)
        self.delete()

    def upload(self, file: Path) -> None:
        self._request("write", lambda s3: s3.upload_file(str(file), **self._address), in_parts=True)

    def fetch(self) -> Path:
        if version := self.version():
            return self._download(node_cache() / "s3" / digest([str(self), version]) / self.name, version)
        # A folder's copy is named by its files' versions, so a changed folder is never taken for the old one.
        versions = self.versions()
        return self._download_all(node_cache() / "s3" / digest([str(self), versions]), versions)

    @contextmanager
    def reading(self) -> Iterator[Path]:
        with scratch_folder() as folder:
            yield self._download_all(folder, self.versions())

    @contextmanager
    def writing(self) -> Iterator[Path]:
        with scratch_folder() as folder:
            with naming_failures("write", folder):
                yield folder
            in_parallel(lambda name: (self / name).upload(folder / name), LocalLocation(folder).files(), _THREADS)

    @property
    def _address(self) -> dict[str, str]:
        return {"Bucket": self.bucket, "Key": self.key}

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def _request(self, action: str, send: Callable[[Any], T], in_parts: bool = False) -> T:
        return request(f"{action} {self}", send, in_parts)

    def _listing(self, s3: Any, operation: str, field: str) -> list[Any]:
        pages = s3.get_paginator(operation).paginate(Bucket=self.bucket, Prefix=self._prefix)
        return [item for page in pages for item in page.get(field, ())]

    def _splice(self, s3: Any, offset: int, content: bytes) -> bool:
        """False if the store will not do it, or the file has lost what was to be kept."""
        count, upload = math.ceil(offset / _COPIED_PART_BYTES), None
        try:
            upload = self._address | {"UploadId": s3.create_multipart_upload(**self._address)["UploadId"]}

            def copy(number: int) -> Any:
                span = f"bytes={offset * (number - 1) // count}-{offset * number // count - 1}"
                answer = s3.upload_part_copy(
                    **upload, PartNumber=number, CopySource=self._address, CopySourceRange=span
                )
                return answer["CopyPartResult"]

            parts = in_parallel(copy, range(1, count + 1), _THREADS)
            if content:
                parts.append(s3.upload_part(**upload, PartNumber=count + 1, Body=content))
            listed = [{"PartNumber": number, "ETag": part["ETag"]} for number, part in zip(itertools.count(1), parts)]
            s3.complete_multipart_upload(**upload, MultipartUpload={"Parts": listed})
        except ClientError as error:
            if upload:
                with suppress(ClientError):
                    s3.abort_multipart_upload(**upload)
            if will_pass(error):
                raise
            return False
        return True

    def _delete_together(self, keys: list[str]) -> None:
        def delete(s3: Any) -> None:
            try:
                batch = {"Objects": [{"Key": key} for key in keys], "Quiet": True}
                left = [each["Key"] for each in s3.delete_objects(Bucket=self.bucket, Delete=batch).get("Errors", ())]
            except ClientError as error:
                if will_pass(error):
                    raise
                left = keys  # not every store takes a batch
            for key in left:
                s3.delete_object(Bucket=self.bucket, Key=key)

        self._request("delete", delete)

    def _download(self, file: Path, version: Version) -> Path:
        copy = LocalLocation(file)
        if found := copy.version():
            if found.size == version.size and self._has_the_ends_of(copy, found.size):
                return file
            warn(f"This machine's copy of {self} is damaged, and is fetched again.")
        with naming_failures("write", file), replacing(file) as draft:
            self._request("read", lambda s3: s3.download_file(**self._address, Filename=str(draft)), in_parts=True)
        return file

    def _has_the_ends_of(self, copy: LocalLocation, size: int) -> bool:
        """The store is asked only if an end of the copy is all NULs, as after a power cut."""
        ends = ends_of(copy, size)
        return all(map(any, ends)) or ends == ends_of(self, size)

    def _download_all(self, folder: Path, versions: dict[str, Version]) -> Path:
        in_parallel(lambda name: (self / name)._download(folder / name, versions[name]), versions, _THREADS)
        return folder


@contextmanager
def _except_status(status: int) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if status_of(error) != status:
            raise
