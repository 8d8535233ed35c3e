"""The base of every group of settings, and their bounded types."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    ValidationInfo,
    field_validator,
)

# The context for validating what is already stored, which may be older than the limits.
STORED = {"stored": True}


@dataclass(frozen=True)
class AtMost:
    """Bounds a number's magnitude, or a length. Unlike pydantic's `le`, `STORED` lifts it."""

    limit: float

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> Any:
        return AfterValidator(self._check).__get_pydantic_core_schema__(source, handler)

    def _check(self, value: Any, info: ValidationInfo) -> Any:
        is_number = isinstance(value, int | float)
        if (abs(value) if is_number else len(value)) <= self.limit or info.context == STORED:
            return value
        limit = f"{self.limit:,}" if self.limit <= 10**6 else f"{self.limit:g}"
        if is_number:
            bound = f"at most {limit}" if value > 0 else f"at least -{limit}"
            raise ValueError(f"it should be {bound}")
        unit = "characters" if isinstance(value, str) else "entries"
        raise ValueError(f"it should have at most {limit} {unit}")


Epochs = Annotated[int, Field(gt=0), AtMost(10**4)]
Threads = Annotated[int, Field(gt=0), AtMost(10**4)]
Layers = Annotated[int, Field(gt=0), AtMost(10**4)]
Rounds = Annotated[int, Field(gt=0), AtMost(10**6)]
Sites = Annotated[int, Field(gt=0), AtMost(10**6)]
# Any large value means "all" or "never", and costs no more. Every 64-bit integer fits.
Cap = Annotated[int, Field(gt=0), AtMost(10**20)]
# A 256-bit digest fits.
Seed = Annotated[int, Field(ge=0), AtMost(10**80)]

# A large real number costs no time or memory, so the bound is the range of float32.
REAL = AtMost(1e38)
Positive = Annotated[float, Field(gt=0), REAL]
NonNegative = Annotated[float, Field(ge=0), REAL]

ENTRIES = AtMost(10**5)
_CHARACTERS = AtMost(10**4)
TextOrEmpty = Annotated[str, _CHARACTERS]
Text = Annotated[str, Field(min_length=1), _CHARACTERS]
Pairs = Annotated[tuple[tuple[Text, Text], ...], ENTRIES]


class Section(BaseModel):
    """One table of a study file. It is immutable, and refuses keys that it does not know.

    The docstring below a field is its entry in the manual, which `make reference` copies there.
    It is Markdown, with links from the root of the repository.
    """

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
    """The word in small letters, with dashes for underscores."""
    return str(word).strip().lower().replace("_", "-")


def choices(annotation: Any) -> list[str]:
    """The words that a setting of this type accepts."""
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [word for member in get_args(annotation) for word in choices(member)]
