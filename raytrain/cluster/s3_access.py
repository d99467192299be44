"""The driver's access to S3, which it lends to nodes that have none of their own."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

from raytrain.storage import locate
from raytrain.storage.location import node_cache
from raytrain.storage.stores import S3

_CREDENTIALS = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AWS_SECURITY_TOKEN",
    "AWS_CREDENTIAL_EXPIRATION",
    "AWS_ACCOUNT_ID",
)
_SETTINGS = (
    "AWS_REGION",
    "AWS_DEFAULT_REGION",
    "AWS_MAX_ATTEMPTS",
    "AWS_EC2_METADATA_DISABLED",
    "AWS_REQUEST_CHECKSUM_CALCULATION",
    "AWS_RESPONSE_CHECKSUM_VALIDATION",
    "RAYTRAIN_S3_RETRY_SECONDS",
)


@dataclass(frozen=True)
class S3Access:
    """The settings and credentials with which the driver reaches S3."""

    settings: dict[str, str]
    endpoint: str | None
    certificates: bytes | None = field(repr=False)
    """The content of the driver's CA bundle, whose path means nothing on another node."""
    credentials: dict[str, str] = field(repr=False)

    @classmethod
    def capture(cls) -> "S3Access":
        bundle = os.environ.get("AWS_CA_BUNDLE") or os.environ.get("REQUESTS_CA_BUNDLE")
        certificates = Path(bundle).read_bytes() if bundle and Path(bundle).is_file() else None
        credentials = values_of(_CREDENTIALS) if os.environ.get("AWS_ACCESS_KEY_ID") else {}
        return cls(values_of(_SETTINGS), _endpoint(), certificates, credentials)

    @property
    def expires(self) -> bool:
        """Whether the credentials are temporary."""
        return any(name in self.credentials for name in S3.temporary)

    def apply(self) -> bool:
        """Take whatever this node has no value of its own for. Return whether it took the driver's credentials."""
        for name, value in self.settings.items():
            os.environ.setdefault(name, value)
        if self.endpoint and not _endpoint():
            os.environ["AWS_ENDPOINT_URL_S3"] = self.endpoint  # for S3 alone, since a role needs the real STS
        if self.certificates and not os.environ.get("AWS_CA_BUNDLE"):
            bundle = locate(node_cache() / "certificates" / f"{hashlib.sha256(self.certificates).hexdigest()}.pem")
            bundle.write(self.certificates)
            os.environ["AWS_CA_BUNDLE"] = str(bundle)
        if not self.credentials or _has_credentials():
            return False
        for name in _CREDENTIALS:  # a key is refused with any token but its own
            os.environ.pop(name, None)
        os.environ.update(self.credentials)
        return True


def values_of(names: tuple[str, ...]) -> dict[str, str]:
    """Return those of the environment variables that are set."""
    return {name: os.environ[name] for name in names if os.environ.get(name)}


def _endpoint() -> str | None:
    return os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")


def _has_credentials() -> bool:
    """Return whether boto3 finds any: in the environment, a profile, or the role of a container or an instance."""
    import boto3
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        return boto3.Session().get_credentials() is not None
    except (BotoCoreError, ClientError):
        return True  # the node was given some that do not work, and its first request will say why
