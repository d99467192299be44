"""Local paths and object stores behind one interface, and the things kept in them."""

import os
from pathlib import Path

from raytrain.errors import InputError
from raytrain.storage.local import LocalLocation
from raytrain.storage.location import Location
from raytrain.storage.stores import GCS, S3, store_of

__all__ = ["Location", "locate", "store_of"]


def locate(address: str | os.PathLike[str]) -> Location:
    """The location of a local path, or of an s3://, gs:// or az:// address."""
    text = os.fspath(address)
    if "://" not in text:
        return LocalLocation(Path(text).expanduser().absolute())
    if not (store := store_of(text)):
        expected = "a local path, s3://bucket/prefix, gs://bucket/prefix or az://container/prefix"
        raise InputError(f"Cannot use {text}: expected {expected}.")
    bucket, _, key = text.partition("://")[2].partition("/")
    if store == S3:
        from raytrain.storage.s3 import S3Location  # boto3 is slow to import

        return S3Location(bucket, key.strip("/"))
    from raytrain.storage.blobs import AzureLocation, GcsLocation

    return (GcsLocation if store == GCS else AzureLocation)(bucket, key.strip("/"))
