"""The sheets of an xlsx file, as rows of cells."""

import zipfile
from collections import defaultdict
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import IO
from xml.parsers import expat

from python_calamine import CalamineSheet, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from fedprompt.common.errors import InputError, suggestion
from fedprompt.common.language.names import fold_name

_MOST_SPANNED_CELLS = 20_000_000
_MOST_UNPACKED_BYTES = 500 * 2**20


def sheets(path: Path, wanted: str | None) -> Iterator[CalamineSheet]:
    """The one of that name, or else the visible ones."""
    with path.open("rb") as file:
        _require_within_limits(path, zipfile.ZipFile(file))
        file.seek(0)
        book = CalamineWorkbook.from_filelike(file)
    pages = [page for page in book.sheets_metadata if page.typ == SheetTypeEnum.WorkSheet]
    if wanted is None:
        titles = [page.name for page in pages if page.visible == SheetVisibleEnum.Visible]
    elif not (titles := [page.name for page in pages if fold_name(page.name) == fold_name(wanted)]):
        raise InputError(f"{path} has no sheet {wanted!r}.{suggestion(wanted, book.sheet_names)}")
    yield from map(book.get_sheet_by_name, titles)


def _require_within_limits(path: Path, archive: zipfile.ZipFile) -> None:
    if sum(entry.file_size for entry in archive.infolist()) > _MOST_UNPACKED_BYTES:
        raise InputError(f"{path} unpacks to over {_MOST_UNPACKED_BYTES >> 20} MB.")
    for name in archive.namelist():
        if "worksheets/" in name and name.endswith(".xml"):
            with archive.open(name) as sheet:
                _require_compact(path, sheet)


def _require_compact(path: Path, sheet: IO[bytes]) -> None:
    """calamine reserves all cells up to the last filled one, and aborts the process if it can't."""
    cell, height, width = "", 0, 0

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal cell, height, width
        if (kind := tag.rpartition(":")[2]) == "c":
            cell = attributes.get("r", "")
        elif kind in ("v", "t") and (letters := cell.rstrip("0123456789")) != cell:
            height = max(height, int(cell[len(letters) :]))
            width = max(width, reduce(lambda n, letter: 26 * n + ord(letter) % 32, letters, 0))
            if height * width > _MOST_SPANNED_CELLS:
                raise InputError(
                    f"With its cell {cell}, a sheet of {path} spans over "
                    f"{_MOST_SPANNED_CELLS // 10**6} million cells. Delete what lies far below or "
                    "beside the table."
                )

    parser = expat.ParserCreate()
    parser.StartElementHandler = start
    parser.ParseFile(sheet)


def rows(sheet: CalamineSheet) -> Iterator[list[object]]:
    """A cell that spans several rows, such as a patient's, counts for each that has content."""
    if sheet.start is None:
        return
    merges: dict[int, dict[int, int]] = defaultdict(dict)
    for (first, column), (last, _) in sheet.merged_cell_ranges or ():
        if 0 <= column - sheet.start[1] < sheet.width:  # Rows begin at the first column in use.
            merges[first][column - sheet.start[1]] = last
    spanning: dict[int, tuple[int, object]] = {}
    for number, row in enumerate(sheet.iter_rows()):
        cells: list[object] = list(row)
        spanning = {column: span for column, span in spanning.items() if span[0] >= number}
        is_blank = cells.count("") == len(cells)
        spanning |= {
            column: (last, cells[column]) for column, last in merges.get(number, {}).items()
        }
        for column, (_, value) in spanning.items():
            cells[column] = value
        yield [] if is_blank else cells
