"""Groups of patients by a table's column. The study names them, so no site's text travels."""

import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from fedprompt.common.errors import InputError, listing
from fedprompt.common.language.names import fold_name, normalize_label

MOST_SUBGROUPS = 32
_MOST_VALUES = 12
# The groups of a column that is named without values or limits, and its other names.
DEFAULT_GROUPS = {"sex": "sex=female|male", "age": "age<40<60"}
_COLUMNS = {
    "sex": (
        *("gender", "patient sex", "patient gender", "patientsex"),
        *("geschlecht", "sexe", "sexo", "sesso", "geslacht"),
    ),
    "age": (
        *("patient age", "age approx", "patientage", "age years", "age (years)"),
        *("alter", "âge", "edad", "età", "idade", "leeftijd"),
    ),
}
_SEX_WORDS = {
    "female": "f w woman weiblich frau femme féminin feminin mujer femenino feminino mulher "
    "femmina femminile donna vrouw kvinna kvinde kobieta ж женский 女 女性 여 여성",
    "male": "m man männlich maennlich mann homme masculin hombre varón masculino homem "
    "maschio maschile uomo mand mężczyzna м мужской 男 男性 남 남성",
}
_SEXES = {word: sex for sex, words in _SEX_WORDS.items() for word in (sex, *words.split())}
_AMBIGUOUS = " (male or mujer)"

_OLDEST = 125
_PER_YEAR = {
    unit: count
    for count, units in {
        1: "y yo yr yrs year years j jahr jahre a an ans año años anos anni jaar",
        12: "m mo mos month months monat monate mois mes meses",
        52.18: "w wk wks week weeks woche wochen",
        365.25: "d day days tag tage",
    }.items()
    for unit in units.split()
} | {"": 1}
_NUMBER = r"\d{1,9}(?:\.\d+)?"
_QUANTITY = re.compile(
    rf"[\[(]?(?P<sign>[<>]=?|)(?P<first>-?{_NUMBER})(?:(?:-|to|bis)(?P<last>{_NUMBER}))?"
    r"(?P<more>\+|(?<=0)'?s$|)(?P<unit>[^\W\d]*?)(?:old)?(?P<end>[\])+]?)"
)
_SIGNS = str.maketrans({",": ".", "≥": ">=", "≤": "<=", "\N{EN DASH}": "-", " ": ""})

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
        return self.holds_cell(cell_of(trait, self.column))

    def holds_cell(self, cell: str) -> bool:
        """A range, such as `70-79` or `90+`, has to lie within the group as a whole."""
        if self.value:
            own, wanted = normalize_label(cell), normalize_label(self.value)
            meant = _SEXES.get(wanted) if _is_column(self.column, "sex") else None
            is_same = own.removesuffix(_AMBIGUOUS) == wanted
            return is_same or _SEXES.get(own, "") == (meant or wanted)
        span = _parse_span(cell, _is_column(self.column, "age"))
        low = -math.inf if self.low is None else self.low
        high = math.inf if self.high is None else self.high
        return span is not None and low <= span[0] < high and span[1] <= high


def _is_column(column: str, kind: str) -> bool:
    return fold_name(column) in (kind, *_COLUMNS[kind])


@lru_cache(maxsize=4096)
def _parse_span(cell: str, is_age: bool) -> tuple[float, float] | None:
    """The least value that a cell allows and one that it does not exceed, or `None` if unreadable.

    An age is in years, and counts completed ones: `70-79` ends at 80.
    """
    text = fold_name(cell).translate(_SIGNS)
    # Anonymisers write 000Y, and DICOM gives an infant's age in months, weeks or days.
    if not (found := _QUANTITY.fullmatch(text)) or text == "000y":
        return None
    per_year = _PER_YEAR.get(found["unit"])
    if per_year is None or (per_year != 1 and not is_age):
        return None
    low = high = first = float(found["first"])
    last = float(found["last"] or first)
    step = 1.0 if is_age and last.is_integer() else 1e-9
    if found["last"]:
        high = last + step * (found["end"] != ")")
    elif found["more"].endswith("s"):
        high = first + 10
    elif found["sign"].startswith(">") or "+" in (found["more"], found["end"]):
        low, high = first + step * (found["sign"] == ">"), math.inf
    elif found["sign"]:
        low, high = -math.inf, first + step * (found["sign"] == "<=")
    if last < first or (is_age and not 0 <= first / per_year <= _OLDEST):
        return None
    return (max(low, 0) if is_age else low) / per_year, high / per_year


def mark_ambiguous_sexes(column: str, cells: list[str]) -> list[str]:
    """Beside H or V and without F, an M may be the Spanish "mujer". It then joins neither sex."""
    used = set(map(normalize_label, set(cells))) if _is_column(column, "sex") else set()
    if used.isdisjoint(("h", "v")) or not used.isdisjoint(("f", "w")):
        return cells
    return [cell + _AMBIGUOUS * (normalize_label(cell) == "m") for cell in cells]


def ungrouped_notes(groups: Sequence[Subgroup], traits: Sequence[Trait]) -> list[str]:
    """For each column, how many images are in none of its groups, and their cells.

    The notes quote the data, so they must not leave a real site.
    """
    notes = []
    for column in dict.fromkeys(group.column for group in groups):
        own = [group for group in groups if group.column == column]
        cells = Counter(cell_of(trait, column) for trait in traits).most_common()
        left = {c: n for c, n in cells if not any(group.holds_cell(c) for group in own)}
        if shown := [f"{repr(cell) if cell else 'blank'} ({n})" for cell, n in left.items()]:
            notes.append(
                f"{sum(left.values())} of {len(traits)} images are in no subgroup by {column}, "
                f"since their value cannot be read or fits no one group: {listing(shown, 8)}."
            )
    return notes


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
