"""Groups of patients by a table's column. The study names them, so no site's text travels."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from fedprompt.common.errors import InputError
from fedprompt.common.language.names import fold_name

MOST_SUBGROUPS = 32
_MOST_VALUES = 12
# The groups of a column that is named without values or limits, and its other names.
DEFAULT_GROUPS = {"sex": "sex=female|male", "age": "age<40<60"}
_COLUMNS = {
    "sex": ("gender", "patient sex", "patient gender"),
    "age": ("patient age", "age approx"),
}
_VALUES = {"female": ("f", "w", "woman"), "male": ("m", "man")}

_Text = Annotated[str, Field(max_length=200)]
Trait = Callable[[str], str]


class Subgroup(BaseModel):
    """The patients with a `value`, or else with a number from `low` up to but without `high`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    column: _Text
    value: _Text = ""
    low: float | None = None
    high: float | None = None

    @property
    def name(self) -> str:
        if self.value:
            return f"{self.column}: {self.value}"
        if self.low is None or self.high is None:
            side = f"under {self.high:g}" if self.low is None else f"{self.low:g} or more"
            return f"{self.column}: {side}"
        return f"{self.column}: {self.low:g} to under {self.high:g}"

    @property
    def key(self) -> tuple[str, str, float | None, float | None]:
        """Equal for two spellings of one group."""
        return fold_name(self.column), fold_name(self.value), self.low, self.high

    def holds(self, trait: Trait) -> bool:
        cell = cell_of(trait, self.column)
        if self.value:
            return fold_name(cell) in (
                fold_name(self.value),
                *_VALUES.get(fold_name(self.value), ()),
            )
        # DICOM writes an age as 045Y.
        number = re.fullmatch(r"(-?\d+(?:[.,]\d+)?) ?(?:y|years?)?", cell.strip().lower())
        low = -math.inf if self.low is None else self.low
        high = math.inf if self.high is None else self.high
        return number is not None and low <= float(number[1].replace(",", ".")) < high


def cell_of(trait: Trait, column: str) -> str:
    names = (column, *_COLUMNS.get(fold_name(column), ()))
    return next(filter(None, map(trait, names)), "")


def parse_subgroups(texts: Iterable[str]) -> tuple[Subgroup, ...]:
    """Each text is `COLUMN=A|B`, `COLUMN<40<60`, or one of `DEFAULT_GROUPS`."""
    found: list[Subgroup] = []
    for typed in texts:
        text = DEFAULT_GROUPS.get(fold_name(typed), typed)
        column, _, values = map(str.strip, text.partition("="))
        if names := [name.strip() for name in values.split("|") if name.strip()]:
            found += [Subgroup(column=column, value=name) for name in names]
            continue
        column, *limits = map(str.strip, text.split("<"))
        try:
            cuts = sorted({*map(float, limits)})
        except ValueError:
            cuts = []
        if not cuts or not all(map(math.isfinite, cuts)):
            raise InputError(
                f"The subgroups {typed!r} need their values, as COLUMN=A|B, or their limits, as "
                "COLUMN<40<60."
            )
        found += [Subgroup(column=column, low=a, high=b) for a, b in pairwise([None, *cuts, None])]
    if len(found) > MOST_SUBGROUPS:
        raise InputError(f"There are {len(found)} subgroups, and the limit is {MOST_SUBGROUPS}.")
    return tuple(dict.fromkeys(found))


def resolve_subgroups(texts: Sequence[str] | str, traits: Sequence[Trait]) -> tuple[str, ...]:
    """Fills in from the data the default columns for "auto", and the values of a bare column."""
    if isinstance(texts, str):
        return tuple(
            name for name in DEFAULT_GROUPS if any(cell_of(trait, name) for trait in traits)
        )
    found = []
    for text in texts:
        column = re.split("[=<]", text)[0].strip()
        values = {fold_name(cell): cell for trait in traits if (cell := cell_of(trait, column))}
        if not values:
            raise InputError(f"The data has no table with a column {column!r} for subgroups.")
        is_open = column == text.strip() and fold_name(column) not in DEFAULT_GROUPS
        if is_open and len(values) <= _MOST_VALUES:
            text = f"{column}={'|'.join(sorted(values.values()))}"
        found.append(text)
    parse_subgroups(found)
    return tuple(found)
