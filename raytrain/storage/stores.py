"""The object stores that an address can name, and the environment variables by which each is reached."""

import os
from dataclasses import dataclass

Settings = tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class Store:
    """A kind of object store, and the names of the environment variables that configure it."""

    scheme: str
    name: str
    prefix: str
    """The store's client is configured by the variables whose names start with this."""
    endpoint: str
    """The variable that names a server other than the cloud's own."""
    key: str
    """The variable that most often holds its credentials."""
    certificates: str
    """The variable that names the file of a private certificate authority."""
    temporary: tuple[str, ...]
    """The variables that hold credentials which expire."""

    @property
    def retry_seconds(self) -> str:
        """The variable that says for how long a failed request is retried."""
        return f"RAYTRAIN_{self.scheme.upper()}_RETRY_SECONDS"

    def settings(self) -> Settings:
        """Return the store's environment variables. A client is reused for as long as these stay the same."""
        return tuple(sorted((name, value) for name, value in os.environ.items() if name.startswith(self.prefix)))


S3 = Store(
    scheme="s3",
    name="S3",
    prefix="AWS_",
    endpoint="AWS_ENDPOINT_URL",
    key="AWS_ACCESS_KEY_ID",
    certificates="AWS_CA_BUNDLE",
    temporary=("AWS_SESSION_TOKEN",),
)
GCS = Store(
    scheme="gs",
    name="Google Cloud Storage",
    prefix="GOOGLE_",
    endpoint="GOOGLE_BASE_URL",
    key="GOOGLE_APPLICATION_CREDENTIALS",
    certificates="SSL_CERT_FILE",
    temporary=("GOOGLE_BEARER_TOKEN",),
)
AZURE = Store(
    scheme="az",
    name="Azure Blob Storage",
    prefix="AZURE_",
    endpoint="AZURE_STORAGE_ENDPOINT",
    key="AZURE_STORAGE_ACCOUNT_KEY",
    certificates="SSL_CERT_FILE",
    temporary=("AZURE_STORAGE_TOKEN", "AZURE_STORAGE_SAS_TOKEN", "AZURE_STORAGE_SAS_KEY"),
)
STORES = (S3, GCS, AZURE)


def store_of(address: object) -> Store | None:
    """Return the store that an address is in, or None for a local path, a hub name or a web address."""
    return next((store for store in STORES if str(address).startswith(f"{store.scheme}://")), None)


def stores_in(text: str) -> list[Store]:
    """Return the stores that any address in the text names."""
    return [store for store in STORES if f"{store.scheme}://" in text]
