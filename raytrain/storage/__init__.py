"""Local and S3 paths behind one interface, and the things kept in them."""

import os
from pathlib import Path

from raytrain.errors import InputError
from raytrain.storage.local import LocalLocation
from raytrain.storage.location import Location

__all__ = ["Location", "locate"]


def locate(address: str | os.PathLike[str]) -> Location:
    """The location of a local path or an s3:// address."""
    text = os.fspath(address)
    if text.startswith("s3://"):
        from raytrain.storage.s3 import S3Location  # boto3 is slow to import

        bucket, _, key = text.removeprefix("s3://").partition("/")
        return S3Location(bucket, key.strip("/"))
    if "://" in text:
        raise InputError(f"Cannot use {text}: expected a local path or s3://bucket/prefix.")
    return LocalLocation(Path(text).expanduser().absolute())
