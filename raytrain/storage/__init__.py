"""Local paths and object stores behind one interface. `locate(address)` returns a `Location` for either."""

import os
from pathlib import Path

from raytrain.errors import InputError
from raytrain.storage.local import LocalLocation
from raytrain.storage.location import Location
from raytrain.storage.stores import GCS, S3, store_of

__all__ = ["Location", "locate", "store_of"]


def locate(address: str | os.PathLike[str]) -> Location:
    """Return the location of a local path, or of an s3://, gs:// or az:// address."""
    text = os.fspath(address)
    if "://" not in text:
        return LocalLocation(Path(text).expanduser().absolute())
    store = store_of(text)
    if not store:
        expected = "a local path, s3://bucket/prefix, gs://bucket/prefix or az://container/prefix"
        raise InputError(f"Cannot use {text}: expected {expected}.")
    bucket, _, key = text.partition("://")[2].partition("/")
    if store == S3:
        from raytrain.storage.s3 import S3Location  # boto3 is slow to import

        return S3Location(bucket, key.strip("/"))
    from raytrain.storage.blobs import AzureLocation, GcsLocation

    location_class = GcsLocation if store == GCS else AzureLocation
    return location_class(bucket, key.strip("/"))
