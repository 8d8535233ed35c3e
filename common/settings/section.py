"""The base of every group of settings."""

from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel, ConfigDict, ValidationInfo, field_validator


class Section(BaseModel):
    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        str_strip_whitespace=True,
        coerce_numbers_to_str=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _as_typed(cls, value: Any, info: ValidationInfo) -> Any:
        """Choices ignore letter case, and `true` is never taken for the number 1."""
        annotation = cls.model_fields[info.field_name or ""].annotation
        if isinstance(value, bool) and bool not in (annotation, *get_args(annotation)):
            raise ValueError("it is not a true-or-false setting")
        if isinstance(value, str) and (words := choices(annotation)):
            return {dashed(word): word for word in words}.get(dashed(value), dashed(value))
        return value


def dashed(word: object) -> str:
    return str(word).strip().lower().replace("_", "-")


def choices(annotation: Any) -> list[str]:
    """The words that a setting of this type accepts."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for member in get_args(annotation) for word in choices(member)]
