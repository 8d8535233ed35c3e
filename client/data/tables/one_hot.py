"""Label columns of 0 and 1, one for each class."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from fedprompt.client.data.tables.cells import is_blank, is_not_known
from fedprompt.client.data.tables.reading import Table
from fedprompt.common.errors import InputError
from fedprompt.common.language.names import normalize_label

_TICKS = ("1", "true", "yes", "x", "y")
_NOES = ("0", "false", "no", "n")


def is_binary(cells: list[str]) -> bool:
    values = {value for value in map(normalize_label, set(cells)) if not _is_unknown(value)}
    return bool(values) and values.issubset(_TICKS + _NOES)


def is_mostly_binary(cells: list[str]) -> bool:
    ticks, noes = (
        len(ticked_rows(cells)),
        sum(n for cell, n in Counter(cells).items() if is_no(cell)),
    )
    return bool(ticks) and 2 * (ticks + noes) > len(cells) - cells.count("")


def is_no(cell: str) -> bool:
    return normalize_label(cell) in _NOES


def _is_unknown(value: str) -> bool:
    return is_blank(value) or is_not_known(value)


def ticked_rows(cells: list[str]) -> list[int]:
    ticks = {cell for cell in set(cells) if normalize_label(cell) in _TICKS}
    return [row for row, cell in enumerate(cells) if cell in ticks]


def tick_counts(table: Table, columns: list[int]) -> list[int]:
    counts = [0] * len(table.numbers)
    for column in columns:
        for row in ticked_rows(table.columns[column]):
            counts[row] += 1
    return counts


def matches_one_hot(table: Table, named: int, columns: list[int]) -> bool:
    """Whether a column of labels sorts the rows as the one-hot ones do."""
    labels = table.columns[named]
    pairs = {
        (normalize_label(labels[row]), n) for n in columns for row in ticked_rows(table.columns[n])
    }
    return len(pairs) == len({label for label, _ in pairs}) == len({n for _, n in pairs})


def require_no_lost_class(
    path: Path, table: Table, others: Iterable[int], ticks: list[int] | None
) -> None:
    """One slip makes a class's column look like any other. Its ticks then fill the gaps.

    Findings, for which `ticks` is `None`, leave no gaps. So their slips must be rarer to count.
    """
    for column in sorted(others):
        cells = table.columns[column]
        if not (own := ticked_rows(cells)) or (ticks and any(ticks[row] for row in own)):
            continue
        values = {cell: normalize_label(cell) for cell in set(cells)}
        slips = {
            cell
            for cell, value in values.items()
            if value not in _TICKS + _NOES and not _is_unknown(value)
        }
        odd = [row for row, cell in enumerate(cells) if cell in slips]
        if 0 < len(odd) * (2 if ticks else 5) < len(cells):
            raise InputError(
                f"Row {table.numbers[odd[0]]} of {path} has {cells[odd[0]]!r} in the "
                f"{'one-hot' if ticks else '0-or-1'} column {table.header[column]!r}. Use 0 or 1, "
                "or name the classes' columns with --set data.label_column=A,B,C."
            )
