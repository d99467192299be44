"""The base class of a job file's sections, and the types that their keys share."""

from typing import Annotated, Any

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    model_validator,
)


def _as_several(value: Any) -> Any:
    if isinstance(value, str):
        return (value,)
    return value or ()


Fraction = Annotated[float, Field(ge=0, lt=1)]
Strings = Annotated[tuple[str, ...], BeforeValidator(_as_several)]
"""A list of strings, which may also be written as a single string, or left empty."""


class Section(BaseModel):
    """A frozen mapping that refuses unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _empty_section_means_defaults(cls, value: Any) -> Any:
        return {} if value is None else value

    @classmethod
    def extra_sections(cls) -> "dict[str, type[Section]]":
        """Return the sections that this one accepts besides its fields, by their keys."""
        return {}
