"""Web files and hub datasets, kept in this machine's cache."""

import json
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from raytrain.errors import InputError
from raytrain.storage.damage import looks_intact
from raytrain.storage.local import LocalLocation, as_storage_error, atomic_write
from raytrain.storage.location import digest, node_cache
from raytrain.storage.notices import warn


def download(url: str) -> Path:
    """Return a local copy of a URL, which is fetched again unless the server says that it is unchanged."""
    import requests
    from requests.adapters import HTTPAdapter, Retry

    public_url = url.partition("?")[0]
    folder = node_cache() / "web" / digest(url)
    file = folder / "file" / (PurePosixPath(unquote(urlsplit(url).path)).name or "data")
    etag = LocalLocation(folder / "etag")
    size = LocalLocation(folder / "size")
    known_etag = (etag.read() or b"").decode("latin-1")
    can_reuse = known_etag and known_etag.isprintable() and _has_intact_copy(file, size.read_json(), "bytes")
    headers = {"If-None-Match": known_etag} if can_reuse else {}
    retries = HTTPAdapter(max_retries=Retry(total=3, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503, 504)))
    try:
        with requests.Session() as session:
            session.mount(url, retries)
            response = session.get(url, headers=headers, stream=True, timeout=30)
            if response.status_code == 304:
                return file
            if not response.ok:
                raise InputError(f"Cannot download {public_url}: the server answered {response.status_code}.")
            if response.headers.get("Content-Type", "").startswith("text/html"):
                raise InputError(f"{public_url} is a web page, not a data file. Use the address of the raw file.")
            etag.delete()
            with as_storage_error("write", file), atomic_write(file) as temporary, temporary.open("wb") as stream:
                try:
                    stream.writelines(response.iter_content(1 << 20))
                except requests.RequestException as error:  # it is an OSError too, but not the disk's
                    raise _download_error(public_url, error) from error
    except requests.RequestException as error:
        raise _download_error(public_url, error) from error
    if "ETag" in response.headers:
        size.write_json(file.stat().st_size)
        etag.write(response.headers["ETag"].encode("latin-1"))
    return file


def hub_dataset(address: str) -> Path:
    """Return one split of a hub dataset as a JSON Lines file, with class numbers replaced by their names."""
    parts = address.removeprefix("hf://").removeprefix("datasets/").split("/")
    if len(parts) not in (3, 4):
        raise InputError(f"{address}: expected hf://owner/dataset/split or hf://owner/dataset/config/split.")
    import datasets

    try:
        dataset = datasets.load_dataset("/".join(parts[:2]), *parts[2:-1], split=parts[-1])
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise InputError(f"Cannot load {address}: {str(error).splitlines()[0]}") from error

    def with_names(value: Any, feature: Any) -> Any:
        if isinstance(value, list) and hasattr(feature, "feature"):
            return [with_names(item, feature.feature) for item in value]
        if isinstance(feature, datasets.ClassLabel) and value is not None:
            return feature.names[value] if value >= 0 else None  # -1 marks a hidden test label
        return value

    file = node_cache() / "hub" / digest([address, dataset._fingerprint]) / "data.jsonl"
    if not _has_intact_copy(file, None, "jsonl"):
        with (
            as_storage_error("write", file),
            atomic_write(file) as temporary,
            temporary.open("w", encoding="utf-8") as stream,
        ):
            for row in dataset:
                cells = {name: with_names(value, dataset.features[name]) for name, value in row.items()}
                stream.write(json.dumps(cells, default=str) + "\n")
    return file


def _download_error(url: str, error: Exception) -> InputError:
    return InputError(f"Cannot download {url} ({type(error).__name__}). Offline, point data.root at a local copy.")


def _has_intact_copy(file: Path, size: int | None, ending: str) -> bool:
    """Return whether the file exists and looks undamaged. A damaged one is warned of."""
    if not file.is_file():
        return False
    found = file.stat().st_size
    if size in (None, found) and looks_intact(LocalLocation(file), found, ending):
        return True
    warn(f"{file} is damaged, and is fetched again.")
    return False
