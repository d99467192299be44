"""Locations in S3. Credentials, region and endpoint come from boto3's usual sources."""

import functools
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import boto3
from boto3.exceptions import Boto3Error
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

from raytrain.errors import StorageError
from raytrain.storage.local import LocalLocation, naming_failures, replacing
from raytrain.storage.location import Location, Version, digest, node_cache

DEFAULT_ATTEMPTS = 8  # with boto3's backoff, about half a minute


@functools.cache
def _client(*_settings: tuple[str, str]) -> Any:
    attempts = int(os.environ.get("AWS_MAX_ATTEMPTS", DEFAULT_ATTEMPTS))
    retries = {"mode": "standard", "total_max_attempts": attempts}
    config = Config(retries=retries, connect_timeout=10, read_timeout=30, max_pool_connections=40)
    return boto3.Session().client("s3", config=config)


def aws_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("AWS_")}


def _status(error: ClientError) -> int:
    return int(error.response["ResponseMetadata"]["HTTPStatusCode"])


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
        with self._request("read") as s3:
            try:
                return bytes(s3.get_object(Bucket=self.bucket, Key=self.key)["Body"].read())
            except s3.exceptions.NoSuchKey:
                return None

    def read_part(self, start: int, end: int) -> bytes:
        with self._request("read") as s3:
            return bytes(
                s3.get_object(Bucket=self.bucket, Key=self.key, Range=f"bytes={start}-{end - 1}")["Body"].read()
            )

    def write(self, content: bytes) -> None:
        with self._request("write") as s3:
            s3.put_object(Bucket=self.bucket, Key=self.key, Body=content)

    def create(self, content: bytes) -> bool:
        with self._request("write") as s3:
            try:
                s3.put_object(Bucket=self.bucket, Key=self.key, Body=content, IfNoneMatch="*")
            except ClientError as error:
                if _status(error) not in (409, 412):
                    raise
                return self.read() == content  # a retry can lose to its own first attempt
            return True

    def is_file(self) -> bool:
        return self.version() is not None

    def files(self) -> list[str]:
        return sorted(self.versions())

    def version(self) -> Version | None:
        if not self.key:
            return None
        with self._request("read") as s3:
            try:
                head = s3.head_object(Bucket=self.bucket, Key=self.key)
            except ClientError as error:
                if _status(error) != 404:
                    raise
                return None
            return Version(head["ContentLength"], head["ETag"])

    def versions(self) -> dict[str, Version]:
        prefix = f"{self.key}/" if self.key else ""
        with self._request("list") as s3:
            pages = s3.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
            items = {item["Key"].removeprefix(prefix): item for page in pages for item in page.get("Contents", ())}
        # Keys are any text, and are about to become local paths.
        safe = (name for name in items if not {"", ".."} & set(name.split("/")))
        return {name: Version(items[name]["Size"], items[name]["ETag"]) for name in safe}

    def delete(self) -> None:
        with self._request("delete") as s3:
            for key in [(self / name).key for name in self.files()] or [self.key]:
                s3.delete_object(Bucket=self.bucket, Key=key)

    def move_to(self, target: "S3Location") -> None:
        target.delete()
        with self._request("copy") as s3:
            for name in self.files():
                s3.copy({"Bucket": self.bucket, "Key": (self / name).key}, target.bucket, (target / name).key)
        self.delete()

    def upload(self, file: Path) -> None:
        with self._request("write") as s3:
            s3.upload_file(str(file), self.bucket, self.key)

    def fetch(self) -> Path:
        if version := self.version():
            return self._download(node_cache() / "s3" / digest([str(self), version]) / self.name)
        # A folder's copy is named by its files' versions, so a changed folder is never taken for the old one.
        return self._download_all(node_cache() / "s3" / digest([str(self), self.versions()]))

    @contextmanager
    def reading(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="raytrain-") as folder:
            yield self._download_all(Path(folder))

    @contextmanager
    def writing(self) -> Iterator[Path]:
        with tempfile.TemporaryDirectory(prefix="raytrain-") as temporary:
            folder = Path(temporary)
            with naming_failures("write", folder):
                yield folder
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(lambda name: (self / name).upload(folder / name), LocalLocation(folder).files()))

    def _download(self, file: Path) -> Path:
        if not file.exists():
            with self._request("read") as s3, naming_failures("write", file), replacing(file) as draft:
                s3.download_file(self.bucket, self.key, str(draft))
        return file

    def _download_all(self, folder: Path) -> Path:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda name: (self / name)._download(folder / name), self.files()))
        return folder

    @contextmanager
    def _request(self, action: str) -> Iterator[Any]:
        try:
            yield _client(*sorted(aws_settings().items()))
        except (Boto3Error, BotoCoreError, ClientError) as error:
            raise StorageError(f"Cannot {action} {self}: {error}") from error
