"""The key `trackers` of a job or a sweep, which names the experiment trackers to report to.

Its value may hold secrets, and has no bearing on the model. So it is left out of every dump of a job, and with that
out of `job.yaml`, the provenance and the fingerprint.
"""

from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field, JsonValue, SecretStr, field_validator, model_validator

from raytrain.config.section import Section, Strings
from raytrain.config.validation import suggest, validate
from raytrain.errors import InputError


class TrackerSettings(Section):
    """The settings of one tracker. They have the names of the arguments of Ray's logger callback for it."""

    IGNORED: ClassVar[tuple[str, ...]] = ()
    """Arguments of Ray's callback that are accepted, so that a file which has them still runs, but do nothing."""

    @model_validator(mode="before")
    @classmethod
    def _drop_ignored(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: each for key, each in value.items() if key not in cls.IGNORED}
        return value

    @field_validator("tracking_uri", "tracking_token", "api_key", mode="before", check_fields=False)
    @classmethod
    def _is_text(cls, value: Any) -> Any:
        """The usual message for a wrong type quotes the value."""
        if not isinstance(value, str | None):
            raise ValueError("expected text, in quotes if need be")
        return value

    def secrets(self) -> list[str]:
        """Return the values that must not appear in any message."""
        return [value.get_secret_value() for _, value in self if isinstance(value, SecretStr)]


class MlflowSettings(TrackerSettings):
    """Where in MLflow a run goes. For what is not set, MLflow's environment variables and defaults apply."""

    IGNORED = ("registry_uri", "save_artifact", "log_params_on_trial_end")

    tracking_uri: str | None = Field(default=None, repr=False)
    tracking_token: SecretStr | None = None
    experiment_name: str | None = None
    tags: dict[str, JsonValue] | None = None


class WandbSettings(TrackerSettings):
    """Where in Weights & Biases a run goes. For what is not set, its environment variables and defaults apply."""

    IGNORED = (
        *("log_config", "upload_checkpoints", "save_checkpoints", "video_kwargs", "image_kwargs"),
        *("id", "resume", "resume_from", "fork_from", "reinit", "allow_val_change", "anonymous"),
        *("save_code", "tensorboard", "sync_tensorboard", "monitor_gym"),
    )

    api_key: SecretStr | None = None
    api_key_file: str | None = None
    excludes: Strings = ()
    """The metrics and settings to leave out."""
    upload_timeout: float = Field(default=30, gt=0)
    """How many seconds the end of a run waits for the upload."""
    # The rest are passed to `wandb.init`.
    project: str | None = None
    entity: str | None = None
    group: str | None = None
    name: str | None = None
    job_type: str | None = None
    notes: str | None = None
    tags: Strings = ()
    mode: Literal["online", "offline", "disabled"] | None = None
    dir: str | None = None
    force: bool | None = None
    config: dict[str, JsonValue] | None = None
    config_exclude_keys: list[str] | None = None
    config_include_keys: list[str] | None = None
    settings: dict[str, JsonValue] | None = Field(default=None, repr=False)

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if self.api_key and self.api_key_file:
            raise ValueError("wandb has both api_key and api_key_file; keep one")
        return self


SETTINGS: dict[str, type[TrackerSettings]] = {"mlflow": MlflowSettings, "wandb": WandbSettings}
"""Each tracker's settings, by its name. That is also the name of its library, and of the extra that installs it."""


def parse_trackers(trackers: Mapping[Any, Any]) -> dict[str, TrackerSettings]:
    """Return the settings of each tracker that is on. Null stands for the defaults, and false turns one off."""
    parsed = {}
    for name, keys in trackers.items():
        if name not in SETTINGS:
            choices = suggest(str(name), SETTINGS) or f" Use {' or '.join(SETTINGS)}."
            raise InputError(f"trackers: there is no tracker {name}.{choices}")
        if not isinstance(keys, dict | bool | None):
            raise InputError(f"trackers: {name} takes keys and values, indented under it.")
        if keys is not False:
            parsed[name] = validate(SETTINGS[name], None if keys is True else keys, "trackers", f"trackers.{name}.")
    return parsed


def _checked(value: Any) -> Any:
    """Keep the value as it was written. No message quotes it, since it may hold a secret."""
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise ValueError("expected a name for each tracker, with its settings under it, as in {mlflow: null}")
    parse_trackers(value)
    return value


Trackers = Annotated[dict[str, JsonValue], BeforeValidator(_checked), Field(exclude=True, repr=False)]


def refuse_secrets(keys: Any) -> None:
    """Raise `InputError` if the keys of a job or a sweep, which others are about to see, hold a tracker's secret."""
    for key, value in _leaves(keys):
        is_secret = key in ("api_key", "tracking_token") or (key == "tracking_uri" and urlsplit(str(value)).password)
        if value and is_secret:
            raise InputError(
                f"trackers: {key} holds a secret, and this job is stored where others can read it. "
                "Remove it, and set WANDB_API_KEY or MLflow's own variables on the cluster's head."
            )


def _leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value that is no mapping or list, with the last part of its key."""
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _leaves(each, str(name).rpartition(".")[2])
    elif isinstance(value, list):
        for each in value:
            yield from _leaves(each, key)
    else:
        yield key, value
