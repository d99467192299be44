"""Web files and hub datasets, kept in this machine's cache."""

import json
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from raytrain.errors import InputError
from raytrain.storage.damage import looks_whole
from raytrain.storage.local import LocalLocation, naming_failures, replacing
from raytrain.storage.location import digest, node_cache
from raytrain.storage.notices import warn


def download(url: str) -> Path:
    """A local copy of a URL, fetched again unless the server says that it is unchanged."""
    import requests
    from requests.adapters import HTTPAdapter, Retry

    shown = url.partition("?")[0]
    folder = node_cache() / "web" / digest(url)
    file = folder / "file" / (PurePosixPath(unquote(urlsplit(url).path)).name or "data")
    etag, size = LocalLocation(folder / "etag"), LocalLocation(folder / "size")
    known = (etag.read() or b"").decode("latin-1")
    whole = known and known.isprintable() and _is_kept(file, size.read_json(), "bytes")
    headers = {"If-None-Match": known} if whole else {}
    retries = HTTPAdapter(max_retries=Retry(total=3, backoff_factor=0.3, status_forcelist=(429, 500, 502, 503, 504)))
    try:
        with requests.Session() as session:
            session.mount(url, retries)
            response = session.get(url, headers=headers, stream=True, timeout=30)
            if response.status_code == 304:
                return file
            if not response.ok:
                raise InputError(f"Cannot download {shown}: the server answered {response.status_code}.")
            if response.headers.get("Content-Type", "").startswith("text/html"):
                raise InputError(f"{shown} is a web page, not a data file. Use the address of the raw file.")
            etag.delete()
            with naming_failures("write", file), replacing(file) as draft, draft.open("wb") as stream:
                try:
                    stream.writelines(response.iter_content(1 << 20))
                except requests.RequestException as error:  # it is an OSError too, but not the disk's
                    raise _broken(shown, error) from error
    except requests.RequestException as error:
        raise _broken(shown, error) from error
    if "ETag" in response.headers:
        size.write_json(file.stat().st_size)
        etag.write(response.headers["ETag"].encode("latin-1"))
    return file


def hub_dataset(address: str) -> Path:
    """One split of a hub dataset as JSON Lines, with class numbers replaced by their names."""
    parts = address.removeprefix("hf://").removeprefix("datasets/").split("/")
    if len(parts) not in (3, 4):
        raise InputError(f"{address}: expected hf://owner/dataset/split or hf://owner/dataset/config/split.")
    import datasets

    try:
        dataset = datasets.load_dataset("/".join(parts[:2]), *parts[2:-1], split=parts[-1])
    except (OSError, ValueError, RuntimeError, datasets.exceptions.DatasetsError) as error:
        raise InputError(f"Cannot load {address}: {str(error).splitlines()[0]}") from error

    def named(value: Any, feature: Any) -> Any:
        if isinstance(value, list) and hasattr(feature, "feature"):
            return [named(item, feature.feature) for item in value]
        if isinstance(feature, datasets.ClassLabel) and value is not None:
            return feature.names[value] if value >= 0 else None  # -1 marks a hidden test label
        return value

    file = node_cache() / "hub" / digest([address, dataset._fingerprint]) / "data.jsonl"
    if not _is_kept(file, None, "jsonl"):
        with naming_failures("write", file), replacing(file) as draft, draft.open("w", encoding="utf-8") as stream:
            for row in dataset:
                cells = {name: named(value, dataset.features[name]) for name, value in row.items()}
                stream.write(json.dumps(cells, default=str) + "\n")
    return file


def _broken(url: str, error: Exception) -> InputError:
    return InputError(f"Cannot download {url} ({type(error).__name__}). Offline, point data.root at a local copy.")


def _is_kept(file: Path, size: int | None, ending: str) -> bool:
    """Whether there is a copy, and it is whole."""
    if not file.is_file():
        return False
    found = file.stat().st_size
    if size in (None, found) and looks_whole(LocalLocation(file), found, ending):
        return True
    warn(f"{file} is damaged, and is fetched again.")
    return False
