"""Locations in Google Cloud Storage and Azure Blob Storage."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, Self, TypeVar

from obstore.exceptions import AlreadyExistsError, GenericError, PreconditionError

from raytrain.storage.blob_client import Client, StillPending, code_of, request, status_of
from raytrain.storage.location import FileVersion
from raytrain.storage.remote import IN_PARTS_FROM_BYTES, THREADS, RemoteLocation
from raytrain.storage.retries import in_parallel
from raytrain.storage.stores import AZURE, GCS

_MAX_PARTS = 10_000  # Google's limit, which is the lower

T = TypeVar("T")


class BlobLocation(RemoteLocation):
    """A key or a prefix in a store that is reached through obstore."""

    def read(self) -> bytes | None:
        return self._request_if_exists("read", lambda client: bytes(client.get(self.key).bytes()))

    def read_part(self, start: int, end: int) -> bytes:
        def get(client: Client) -> bytes:
            try:
                return bytes(client.get_range(self.key, start=start, end=end))
            except GenericError as error:
                if status_of(error) == 416 or "StartTooLarge" in str(error):  # the file ends before `start`
                    return b""
                raise

        return self._request("read", get) if start < end else b""

    def write(self, content: bytes) -> None:
        self._put(content, len(content))

    def upload(self, file: Path) -> None:
        self._put(file, file.stat().st_size)

    def version(self) -> FileVersion | None:
        found = self._request_if_exists("read", lambda client: client.get(self.key, options={"head": True}))
        if found is None or found.attributes.get("hdi_isfolder") == "true":  # Azure's tools mark a folder so
            return None
        return _version(found.meta)

    def delete(self) -> None:
        """Delete the files one by one, since a batch ends at the first that is already gone."""

        def delete_file(file: BlobLocation) -> None:
            file._request_if_exists("delete", lambda client: client.delete(file.key))

        files = [self / name for name in self.files()]
        if not files and self.is_file():
            files = [self]
        in_parallel(delete_file, files, 4 * THREADS)

    def discard_unfinished(self, older_than: float) -> None:
        """Do nothing, as obstore cannot list broken uploads. Azure drops them after a week, and Google by a rule."""

    def _write_if_absent(self, content: bytes) -> bool:
        def put(client: Client) -> bool:
            try:
                client.put(self.key, content, mode="create")
            except (AlreadyExistsError, PreconditionError) as error:
                if status_of(error) == 412 or code_of(error) == "BlobAlreadyExists":
                    return False
                raise  # obstore says of any conflict that the file exists
            return True

        return self._request("write", put)

    def _list(self) -> dict[str, FileVersion]:
        """Leave out the markers that consoles and Spark make for folders, which the store lists as empty files."""
        listed = self._request("list", lambda client: client.list(self.key or None).collect())
        found = {item["path"]: _version(item) for item in listed if item["path"].startswith(self._prefix)}
        empty = [type(self)(self.bucket, key) for key, version in found.items() if not version.size]
        versions = in_parallel(BlobLocation.version, empty, 4 * THREADS)
        folder_markers = {each.key for each, version in zip(empty, versions, strict=True) if version is None}
        return {key: version for key, version in found.items() if key not in folder_markers}

    def _list_prefixes(self) -> list[str]:
        return list(
            self._request("list", lambda client: client.list_with_delimiter(self.key or None))["common_prefixes"]
        )

    def _copy_file(self, target: Self) -> None:
        if target.bucket != self.bucket:  # a client reaches only one
            target.upload(self.fetch())
            return

        def confirm(client: Client) -> None:
            """Azure may answer before it has copied, and until then the target is empty."""
            if client.head(target.key)["size"] != client.head(self.key)["size"]:
                raise StillPending(f"its copy at {target} is not finished.")

        self._request("copy", lambda client: client.copy(self.key, target.key), in_parts=True)
        self._request("copy", confirm)

    def _download_to(self, file: Path) -> None:
        def get(client: Client) -> None:
            with file.open("wb") as stream:
                stream.writelines(client.get(self.key).stream())

        self._request("read", get, in_parts=True)

    def _put(self, content: bytes | Path, size: int) -> None:
        in_parts = size >= IN_PARTS_FROM_BYTES
        part_bytes = max(IN_PARTS_FROM_BYTES, size // _MAX_PARTS + 1)

        def put(client: Client) -> None:
            client.put(self.key, content, use_multipart=in_parts, chunk_size=part_bytes, max_concurrency=THREADS)

        self._request("write", put, in_parts)

    def _request_if_exists(self, action: str, send: Callable[[Client], T]) -> T | None:
        def attempt(client: Client) -> T | None:
            try:
                return send(client)
            except FileNotFoundError as error:
                if code_of(error) in ("NoSuchBucket", "ContainerNotFound"):
                    raise
                return None

        return self._request(action, attempt) if self.key else None

    def _request(self, action: str, send: Callable[[Client], T], in_parts: bool = False) -> T:
        return request(self.store, self.bucket, f"{action} {self}", send, in_parts)


class GcsLocation(BlobLocation):
    """A `gs://` address."""

    store = GCS


class AzureLocation(BlobLocation):
    """An `az://` address."""

    store = AZURE


def _version(found: Any) -> FileVersion:
    """Azure puts quotes around a file's tag, but not in a listing."""
    return FileVersion(found["size"], found["e_tag"].strip('"'))
