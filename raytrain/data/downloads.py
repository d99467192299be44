"""Web files and hub datasets, kept in this machine's cache."""

import json
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote, urlsplit

from raytrain.errors import InputError
from raytrain.storage.local import replacing
from raytrain.storage.location import digest, node_cache


def download(url: str) -> Path:
    """A local copy of a URL, fetched again unless the server says that it is unchanged."""
    import requests
    from requests.adapters import HTTPAdapter, Retry

    shown = url.partition("?")[0]
    folder = node_cache() / "web" / digest(url)
    file = folder / "file" / (PurePosixPath(unquote(urlsplit(url).path)).name or "data")
    etag = folder / "etag"
    headers = {"If-None-Match": etag.read_text()} if file.is_file() and etag.is_file() else {}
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
            etag.unlink(missing_ok=True)
            with replacing(file) as draft, draft.open("wb") as stream:
                stream.writelines(response.iter_content(1 << 20))
    except requests.RequestException as error:
        reason = type(error).__name__
        raise InputError(f"Cannot download {shown} ({reason}). Offline, point data.root at a local copy.") from error
    if "ETag" in response.headers:
        etag.write_text(response.headers["ETag"])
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
    if not file.exists():
        with replacing(file) as draft, draft.open("w", encoding="utf-8") as stream:
            for row in dataset:
                cells = {name: named(value, dataset.features[name]) for name, value in row.items()}
                stream.write(json.dumps(cells, default=str) + "\n")
    return file
