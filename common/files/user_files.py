"""Files that people write and open: any editor's TOML and JSON, and CSV for spreadsheets."""

import json
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import chardet

from fedprompt.common.errors import InputError, first_line

# A file of settings has too few letters to tell other encodings apart, and no note to say which.
_WESTERN = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_MOST_BYTES = 16 * 2**20
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def decode(
    content: bytes, encoding: str | None = None, among: Sequence[str] | None = None
) -> tuple[str, str]:
    """The text, and its encoding: the given one, or else the likeliest `among` some or all."""
    if encoding is None:
        encoding = chardet.detect(
            content,
            max_bytes=len(content) or 1,
            encoding_era=chardet.EncodingEra.MODERN_WEB,
            include_encodings=among,
            exclude_encodings=["utf-7", "hz"],  # Plain text can look like these.
        )["encoding"]
        if encoding is None:
            raise UnicodeError("it is not text")
        _require_one_encoding(content, encoding)
    text = content.decode(encoding).removeprefix("\ufeff")
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")
    return text, encoding


def is_unicode(encoding: str) -> bool:
    return encoding.lower().startswith(("utf", "ascii"))


def _require_one_encoding(content: bytes, encoding: str) -> None:
    """Files from two programs get joined, and any one encoding would garble a part."""
    if content.isascii() or encoding.lower().startswith(("utf-16", "utf-32")):
        return
    first: dict[bool, int] = {}
    for number, line in enumerate(content.splitlines(), 1):
        if not line.isascii():
            first.setdefault(line.decode(errors="ignore").encode() == line, number)
    if len(first) > 1:
        raise UnicodeError(f"line {first[True]} is in UTF-8, but line {first[False]} is not")


def read_mapping(path: Path, what: str) -> dict[str, Any]:
    """The content of a file that is JSON if its name ends in `.json`, and TOML otherwise."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is over {_MOST_BYTES >> 20} MB, too large for a {what}.")
        text, _ = decode(path.read_bytes(), among=_WESTERN)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot read the {what} {path}: {first_line(error)}.") from error
    is_json = path.suffix.lower() == ".json"
    try:
        content = json.loads(text, object_pairs_hook=_unique) if is_json else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"The {what} {path} is not valid {'JSON' if is_json else 'TOML'}: "
            f"{first_line(error)}.{_hint(text, error)}"
        ) from error
    if not isinstance(content, dict):
        raise InputError(f"The {what} {path} must hold names with values, not a list or a value.")
    return content


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"{key!r} is given twice")
        content[key] = value
    return content


def _hint(text: str, error: Exception) -> str:
    place = re.search(r"line (\d+)", str(error))
    lines = text.split("\n")
    if not place or int(place[1]) > len(lines):
        return ""
    line = lines[int(place[1]) - 1]
    if re.search("[\u2018\u2019\u201c\u201d]", line):
        return ' Replace the curly quotes with straight ones (").'
    if "\\" in line:
        return " Write paths with forward slashes."
    return f" The line reads: {line.strip()[:120]}"


def escape_csv_cell(cell: str) -> str:
    """Puts an apostrophe before a cell that a spreadsheet would run as a formula."""
    is_formula = cell.startswith(("\t", "\r")) or cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if is_formula and not _NUMBER.fullmatch(cell) else cell


def require_outside(out: Path, *data: str | Path | None) -> None:
    """Refuses output inside the data, where it would be read as a class the next time."""
    if any(each and out.resolve().is_relative_to(Path(each).resolve()) for each in data):
        raise InputError(f"{out} lies inside the data, and nothing is ever written there.")
