"""The upper bounds of a study's numbers, lists and texts. `docs/settings.md` states them."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import AfterValidator, Field, GetCoreSchemaHandler, ValidationInfo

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

# Their size costs nothing either, so they end where float32 does.
REAL = AtMost(1e38)
Positive = Annotated[float, Field(gt=0), REAL]
NonNegative = Annotated[float, Field(ge=0), REAL]

ENTRIES = AtMost(10**5)
_CHARACTERS = AtMost(10**4)
TextOrEmpty = Annotated[str, _CHARACTERS]
Text = Annotated[str, Field(min_length=1), _CHARACTERS]
Pairs = Annotated[tuple[tuple[Text, Text], ...], ENTRIES]
