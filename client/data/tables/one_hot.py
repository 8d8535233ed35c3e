"""Label columns of 0 and 1, one for each class."""

from collections.abc import Iterable
from pathlib import Path

from fedprompt.client.data.tables.reading import NOTHING, Table
from fedprompt.common.errors import InputError
from fedprompt.common.language.names import identity

_TICKS = ("1", "true", "yes", "x")
_BINARY = (*_TICKS, *NOTHING, "0", "false", "no")


def is_binary(cells: list[str]) -> bool:
    values = set(map(identity, set(cells)))
    return values.issubset(_BINARY) and not values.issubset(NOTHING)


def ticked(cells: list[str]) -> list[int]:
    ticks = {cell for cell in set(cells) if identity(cell) in _TICKS}
    return [row for row, cell in enumerate(cells) if cell in ticks]


def tick_counts(table: Table, columns: list[int]) -> list[int]:
    counts = [0] * len(table.numbers)
    for column in columns:
        for row in ticked(table.columns[column]):
            counts[row] += 1
    return counts


def agree(table: Table, named: int, columns: list[int]) -> bool:
    """Whether a column of labels sorts the rows as the one-hot ones do."""
    labels = table.columns[named]
    pairs = {(identity(labels[row]), n) for n in columns for row in ticked(table.columns[n])}
    return len(pairs) == len({label for label, _ in pairs}) == len({n for _, n in pairs})


def require_no_lost_class(
    path: Path, table: Table, others: Iterable[int], ticks: list[int]
) -> None:
    """One slip makes a class's column look like any other. Its ticks then fill the gaps."""
    for column in sorted(others):
        cells = table.columns[column]
        if not (own := ticked(cells)) or any(ticks[row] for row in own):
            continue
        odd = [row for row, cell in enumerate(cells) if identity(cell) not in _BINARY]
        if 0 < len(odd) * 2 < len(cells):
            raise InputError(
                f"Row {table.numbers[odd[0]]} of {path} has {cells[odd[0]]!r} in the one-hot "
                f"column {table.header[column]!r}. Use 0 or 1, or name the classes' columns with "
                "--set data.label_column=A,B,C."
            )
