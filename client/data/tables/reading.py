"""Reads a CSV, TSV or xlsx file into columns of text, however it was saved."""

import csv
import re
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fedprompt.common.errors import InputError, first_line, listing, suggestion
from fedprompt.common.files.user_files import decode
from fedprompt.common.language.names import folded

MOST_BYTES = 100 * 2**20
NOTHING = ("", "na", "n/a", "#n/a", "nan", "null", "?", ".", "#ref!", "#value!", "#name?")
_MOST_UNPACKED_BYTES = 500 * 2**20
_MOST_CELLS = 50_000_000
_HEADER_WITHIN = 100
_DELIMITERS = ",;\t|"
_INVISIBLE = dict.fromkeys(map(ord, "\ufeff\u200b\u200e\u200f\u2060\x1a"))

_Row = tuple[int, list[str]]  # its number in the file, and its cells
IsKnown = Callable[[str], bool]


@dataclass(frozen=True)
class Table:
    header: list[str]
    columns: list[list[str]]
    numbers: list[int]  # of each row, as an editor shows them
    overlong: set[int]  # the numbers of rows with cells that the header has no place for


def read_table(path: Path, is_known: IsKnown, sheet: str | None = None) -> Table:
    """The header is the row, among the first, with the most names that `is_known` accepts."""
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"{path} is over {MOST_BYTES >> 20} MB, too large for a label table.")
        with path.open("rb") as file:
            start = file.read(4)
        if start == b"\xd0\xcf\x11\xe0":
            raise InputError(f"{path} is an old or encrypted Excel file. Save it as xlsx or CSV.")
        if start == b"PK\x03\x04":
            return _read_workbook(path, is_known, sheet)
        return _read_text(path, decode(path.read_bytes()), is_known)
    except (OSError, UnicodeDecodeError, csv.Error) as error:
        raise InputError(f"Cannot read {path} as a label table: {first_line(error)}.") from error


def _read_text(path: Path, text: str, is_known: IsKnown) -> Table:
    if "\0" in text:
        raise InputError(f"{path} is not a label table (CSV, TSV or xlsx), nor an .npz file.")

    def rows(delimiter: str) -> Iterator[_Row]:
        lines = (line[0] for line in re.finditer(r".*\n|.+", text))
        return _filled(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))

    def fit(delimiter: str) -> tuple[int, int]:
        try:
            return _header(rows(delimiter), is_known)[0]
        except csv.Error:
            return (-1, 0)

    delimiter = max(_DELIMITERS, key=fit)
    header = _header(rows(delimiter), is_known)[1]
    for number, cells in rows(delimiter):
        # A cell may hold line breaks, but not lines that look like whole rows.
        inner = (line for cell in cells for line in cell.split("\n")[1:])
        if number > header[0] and any(s.count(delimiter) >= len(header[1]) - 1 for s in inner):
            raise InputError(f'Row {number} of {path} opens a quote (") and does not close it.')
    return _table(path, rows(delimiter), header)


def _read_workbook(path: Path, is_known: IsKnown, sheet: str | None) -> Table:
    import openpyxl

    from fedprompt.client.data.tables.merged_cells import filled_down, merges_of

    try:
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            if sum(e.file_size for e in zipfile.ZipFile(file).infolist()) > _MOST_UNPACKED_BYTES:
                raise InputError(f"{path} unpacks to over {_MOST_UNPACKED_BYTES >> 20} MB.")
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            pages = {page.title: page for page in book.worksheets}

            def rows(title: str) -> Iterator[_Row]:
                # Some writers store a wrong size, which would cut the sheet short.
                pages[title].reset_dimensions()
                cells = pages[title].iter_rows(values_only=True)
                return _filled(filled_down(cells, merges_of(pages[title])))

            if sheet is None:
                titles = [title for title in pages if pages[title].sheet_state == "visible"]
            elif not (titles := [title for title in pages if folded(title) == folded(sheet)]):
                raise InputError(f"{path} has no sheet {sheet!r}.{suggestion(sheet, pages)}")
            headers = {title: _header(rows(title), is_known) for title in titles}
            fits = {title: min(fit[0], 2) for title, (fit, _) in headers.items()}
            best = [title for title in titles if fits[title] == max(fits.values())]
            if len(best) > 1 and fits[best[0]]:
                raise InputError(
                    f"Which sheet of {path} holds the labels: {listing(best)}? Say so with "
                    "data.sheet."
                )
            return _table(path, rows(best[0]), headers[best[0]][1])
    except (InputError, MemoryError):
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise.
        raise InputError(f"Cannot read {path} as xlsx: {first_line(error)}.") from error


def _filled(rows: Iterable[Sequence[object]]) -> Iterator[_Row]:
    for number, row in enumerate(rows, 1):
        cells = [_text(cell) for cell in row]
        if any(cells):
            yield number, cells


def _text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    text = "" if cell is None else str(cell)
    text = (text if text.isascii() and text.isprintable() else text.translate(_INVISIBLE)).strip()
    # ="007" is how exports keep Excel from dropping the zeros.
    return text[2:-1].strip() if text.startswith('="') and text.endswith('"') else text


def _header(rows: Iterator[_Row], is_known: IsKnown) -> tuple[tuple[int, int], _Row]:
    def fit(row: _Row) -> tuple[int, int]:
        names = set(filter(None, row[1]))
        return sum(map(is_known, names)) if len(names) > 1 else 0, len(names)

    best: _Row = max(islice(rows, _HEADER_WITHIN), key=fit, default=(0, []))
    return fit(best), best


def _table(path: Path, rows: Iterator[_Row], header_row: _Row) -> Table:
    start, header = header_row
    table = Table(header, [[] for _ in header], [], set())
    for number, cells in rows:
        # Exports that were joined together repeat their header.
        if number <= start or cells == header:
            continue
        table.numbers.append(number)
        if len(table.numbers) * len(header) > _MOST_CELLS:
            raise InputError(f"{path} has over {_MOST_CELLS // 10**6} million cells.")
        if any(cells[len(header) :]):
            table.overlong.add(number)
        cells += [""] * (len(header) - len(cells))
        for column, cell in zip(table.columns, cells, strict=False):
            column.append(sys.intern(cell))
    if not table.numbers:
        raise InputError(f"{path} needs a header and, below it, a row for each image.")
    return table
