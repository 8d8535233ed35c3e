"""Reads a CSV, TSV or xlsx file into columns of text, however it was saved."""

import csv
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, datetime, time
from itertools import islice
from pathlib import Path

from fedprompt.client.data.tables import workbook
from fedprompt.client.data.tables.cells import is_blank
from fedprompt.common.errors import InputError, first_line, listing
from fedprompt.common.files.user_files import decode, is_unicode

MOST_BYTES = 100 * 2**20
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
    notes: list[str] = field(default_factory=list)

    def cells(self, column: int | None) -> list[str]:
        """With `""` for `NA`, a spreadsheet's errors and the like."""
        if column is None:
            return [""] * len(self.numbers)
        blank = {cell for cell in set(self.columns[column]) if is_blank(cell)}
        return ["" if cell in blank else cell for cell in self.columns[column]]


def read_table(
    path: Path, is_known: IsKnown, sheet: str | None = None, encoding: str | None = None
) -> Table:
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
        text, notes = _decode_text(path, encoding)
        table = _read_text(path, text, is_known)
    except UnicodeError as error:
        raise InputError(
            f"Cannot read {path} as a label table (CSV, TSV or xlsx): {first_line(error)}. Save "
            "it as UTF-8, or name its encoding with --set data.encoding=NAME."
        ) from error
    except (OSError, csv.Error) as error:
        raise InputError(f"Cannot read {path} as a label table: {first_line(error)}.") from error
    table.notes.extend(notes)
    return table


def _decode_text(path: Path, given: str | None) -> tuple[str, list[str]]:
    (text, encoding), notes = decode(path.read_bytes(), given), []
    if not given and not is_unicode(encoding):
        word = re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", text)
        notes.append(
            f"{path.name} is not in UTF-8, and was read as {encoding}, which gives "
            f"{word[0] if word else text[:20]!r}. If that is garbled, --set data.encoding=NAME "
            "names the right one, such as cp1252, cp1251, gbk or shift_jis."
        )
    if "\0" in text:
        lines = [str(n) for n, line in enumerate(text.split("\n"), 1) if "\0" in line]
        if 10 * text.rstrip("\0").count("\0") > len(text):
            raise UnicodeError("it is not text")
        notes.append(
            f"Row {listing(lines)} of {path.name} holds a NUL character, which is ignored. "
            "The file may be damaged there."
        )
    return text.replace("\0", ""), notes


def _read_text(path: Path, text: str, is_known: IsKnown) -> Table:
    def rows(delimiter: str) -> Iterator[_Row]:
        lines = (line[0] for line in re.finditer(r".*\n|.+", text))
        return _nonblank_rows(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))

    def fit(delimiter: str) -> tuple[int, int]:
        try:
            return _find_header(rows(delimiter), is_known)[0]
        except csv.Error:
            return (-1, 0)

    delimiter = max(_DELIMITERS, key=fit)
    header = _find_header(rows(delimiter), is_known)[1]
    for number, cells in rows(delimiter):
        # A cell may hold line breaks, but not lines that look like whole rows.
        inner = (line for cell in cells for line in cell.split("\n")[1:])
        if number > header[0] and any(s.count(delimiter) >= len(header[1]) - 1 for s in inner):
            raise InputError(f'Row {number} of {path} opens a quote (") and does not close it.')
    return _build_table(path, rows(delimiter), header)


def _read_workbook(path: Path, is_known: IsKnown, wanted: str | None) -> Table:
    best, titles, most = None, list[str](), -1
    try:
        for sheet in workbook.sheets(path, wanted):
            (fit, _), header = _find_header(_nonblank_rows(workbook.rows(sheet)), is_known)
            if min(fit, 2) > most:
                best, titles, most = (sheet, header), [], min(fit, 2)
            titles += [sheet.name] if min(fit, 2) == most else []
    except (InputError, MemoryError):
        raise
    except Exception as error:  # The readers of zip, XML and xlsx each have errors of their own.
        raise InputError(f"Cannot read {path} as xlsx: {first_line(error)}.") from error
    if best is None:
        raise InputError(f"{path} has no visible sheet. Name one with data.sheet.")
    if len(titles) > 1 and most:
        raise InputError(
            f"Which sheet of {path} holds the labels: {listing(titles)}? Say so with data.sheet."
        )
    return _build_table(path, _nonblank_rows(workbook.rows(best[0])), best[1])


def _nonblank_rows(rows: Iterable[Sequence[object]]) -> Iterator[_Row]:
    for number, row in enumerate(rows, 1):
        cells = ["" if cell == "" else _text(cell) for cell in row]
        if any(cells):
            yield number, cells


def _text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        cell = int(cell)
    elif isinstance(cell, date) and not isinstance(cell, datetime):
        cell = datetime.combine(cell, time())
    text = str(cell)
    text = (text if text.isascii() and text.isprintable() else text.translate(_INVISIBLE)).strip()
    # ="007" is how exports keep Excel from dropping the zeros.
    return text[2:-1].strip() if text.startswith('="') and text.endswith('"') else text


def _find_header(rows: Iterator[_Row], is_known: IsKnown) -> tuple[tuple[int, int], _Row]:
    def fit(row: _Row) -> tuple[int, int]:
        names = set(filter(None, row[1]))
        return sum(map(is_known, names)) if len(names) > 1 else 0, len(names)

    best: _Row = max(islice(rows, _HEADER_WITHIN), key=fit, default=(0, []))
    return fit(best), best


def _build_table(path: Path, rows: Iterator[_Row], header_row: _Row) -> Table:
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
        raise InputError(f"{path} needs a header and, below it, a row for each image or patient.")
    return table
