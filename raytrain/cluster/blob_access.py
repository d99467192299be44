"""The driver's access to Google Cloud Storage or Azure, which it lends to nodes that have none of their own."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from raytrain.cluster.s3_access import S3Access, values_of
from raytrain.storage.location import parse_json
from raytrain.storage.stores import AZURE, GCS, S3, Store

_GOOGLE_KEY = "GOOGLE_SERVICE_ACCOUNT_KEY"
_GOOGLE_FILES = ("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "GOOGLE_APPLICATION_CREDENTIALS")
_GCLOUD_LOGIN = "~/.config/gcloud/application_default_credentials.json"
_AZURE_KEYS = ("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_MASTER_KEY")
_AZURE_CLIENT = ("AZURE_CLIENT_ID", "AZURE_STORAGE_CLIENT_ID")
_AZURE_IDENTITY = (*_AZURE_CLIENT, "AZURE_OBJECT_ID", "AZURE_MSI_RESOURCE_ID", "AZURE_USE_AZURE_CLI")

_SECRETS = {
    GCS: (_GOOGLE_KEY, *GCS.temporary, "GOOGLE_SKIP_SIGNATURE"),
    AZURE: (
        *_AZURE_KEYS,
        *AZURE.temporary,
        "AZURE_CLIENT_SECRET",
        "AZURE_STORAGE_CLIENT_SECRET",
        "AZURE_SKIP_SIGNATURE",
    ),
}
"""Any one of these variables gives access to the store, or says that the bucket is public."""
_WITH_A_SECRET = {
    GCS: (),
    AZURE: (
        *_AZURE_CLIENT,
        "AZURE_TENANT_ID",
        "AZURE_STORAGE_TENANT_ID",
        "AZURE_AUTHORITY_ID",
        "AZURE_STORAGE_AUTHORITY_ID",
        "AZURE_AUTHORITY_HOST",
        "AZURE_STORAGE_AUTHORITY_HOST",
        "AZURE_CREDENTIAL_TYPE",
    ),
}
"""These variables belong to a secret, and are lent only with one."""
_SETTINGS: dict[Store, list[tuple[str, ...]]] = {
    GCS: [(GCS.endpoint,), (GCS.retry_seconds,)],
    AZURE: [
        ("AZURE_STORAGE_ACCOUNT_NAME",),
        (AZURE.endpoint, "AZURE_ENDPOINT", "AZURE_STORAGE_USE_EMULATOR", "AZURITE_BLOB_STORAGE_URL"),
        (AZURE.retry_seconds,),
    ],
}
"""The settings that are no secret. Each tuple has the variables that can give one setting."""


@dataclass(frozen=True)
class BlobAccess:
    """The environment variables with which the driver reaches one store."""

    store: Store
    settings: list[dict[str, str]]
    credentials: dict[str, str] = field(repr=False)

    @classmethod
    def capture(cls, store: Store) -> "BlobAccess":
        credentials = _google_key_from_a_file() if store == GCS else {}
        credentials |= values_of(_SECRETS[store])
        if credentials:
            credentials |= values_of(_WITH_A_SECRET[store])
        return cls(store, [values_of(names) for names in _SETTINGS[store]], credentials)

    @property
    def expires(self) -> bool:
        """Whether the credentials are temporary."""
        return any(name in self.credentials for name in self.store.temporary)

    def apply(self) -> bool:
        """Take whatever this node has no value of its own for. Return whether it took the driver's credentials."""
        for names, values in zip(_SETTINGS[self.store], self.settings, strict=True):
            if not values_of(names):
                os.environ.update(values)
        if not self.credentials or _has_credentials(self.store):
            return False
        conflicting = _GOOGLE_FILES if self.store == GCS else _WITH_A_SECRET[AZURE]
        for name in conflicting:
            os.environ.pop(name, None)
        os.environ.update(self.credentials)
        return True


Access = S3Access | BlobAccess


def access_to(store: Store) -> Access:
    """Capture this process's access to a store, to be sent to other nodes."""
    return S3Access.capture() if store == S3 else BlobAccess.capture(store)


def _has_credentials(store: Store) -> bool:
    """Return whether this node has credentials of its own.

    The identity that a machine gets from its cloud does not count, since most have one with no right to the bucket.
    """
    if store == AZURE:
        return bool(values_of((*_SECRETS[AZURE], *_AZURE_IDENTITY)))
    files = [*values_of(_GOOGLE_FILES).values(), _GCLOUD_LOGIN]  # a job's variables can name a file of another node
    return bool(values_of(_SECRETS[GCS])) or any(Path(file).expanduser().is_file() for file in files)


def _google_key_from_a_file() -> dict[str, str]:
    """Return the content of the key file as a variable, since the file's path means nothing on another node.

    Only a service account's key is lent, and never a person's login.
    """
    for file in map(Path, values_of(_GOOGLE_FILES).values()):
        if file.is_file():
            content = file.read_bytes()
            found = parse_json(content)
            return {_GOOGLE_KEY: content.decode()} if isinstance(found, dict) and "private_key" in found else {}
    return {}
