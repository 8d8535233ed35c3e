"""Merged cells of an xlsx sheet, which openpyxl's streaming reader leaves blank."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from openpyxl.utils import column_index_from_string

_RANGE = re.compile(rb"mergeCell\s+ref=[\"']([A-Z]+)(\d+):[A-Z]+(\d+)[\"']")
_CHUNK_BYTES, _OVERLAP_BYTES = 2**20, 100

# For the first row of merged cells, the column and the last row of each.
Merges = dict[int, dict[int, int]]


def merges_of(page: Any) -> Merges:
    merges: Merges = defaultdict(dict)
    with page._get_source() as source:  # The only way to them that does not load the whole sheet.
        text = b""
        while chunk := source.read(_CHUNK_BYTES):
            text = text[-_OVERLAP_BYTES:] + chunk
            for letters, first, last in _RANGE.findall(text):
                merges[int(first)][column_index_from_string(letters.decode()) - 1] = int(last)
    return merges


def filled_down(rows: Iterable[Sequence[object]], merges: Merges) -> Iterator[list[object]]:
    """A cell that spans several rows, such as a patient's, counts for each that has content."""
    spanning: dict[int, tuple[int, object]] = {}
    for number, row in enumerate(rows, 1):
        cells = list(row)
        spanning = {column: span for column, span in spanning.items() if span[0] >= number}
        if any(cell is not None for cell in cells):
            for column, (_, value) in spanning.items():
                cells += [None] * (column + 1 - len(cells))
                cells[column] = value
        for column, last in merges.get(number, {}).items():
            spanning[column] = last, cells[column] if column < len(cells) else None
        yield cells
