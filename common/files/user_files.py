"""Reads the TOML and JSON files that people write, however their editor saved them."""

import codecs
import json
import re
import tomllib
from pathlib import Path
from typing import Any

from fedprompt.common.errors import InputError, first_line

_MOST_BYTES = 16 * 2**20


def decode(content: bytes) -> str:
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16")
    elif content[:4:2] == b"\0\0" or content[1:4:2] == b"\0\0":  # UTF-16 with no mark
        text = content.decode("utf-16-le" if content[0] else "utf-16-be")
    else:
        content = content.removeprefix(codecs.BOM_UTF8)
        try:
            text = content.decode()
        except UnicodeDecodeError:  # By line, since files from two programs get joined.
            text = "".join(map(_decode_line, content.splitlines(keepends=True)))
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")


def _decode_line(line: bytes) -> str:
    try:
        return line.decode()
    except UnicodeDecodeError:
        return line.decode("cp1252")


def read_mapping(path: Path, what: str) -> dict[str, Any]:
    """The content of a file that is JSON if its name ends in `.json`, and TOML otherwise."""
    try:
        if path.stat().st_size > _MOST_BYTES:
            raise InputError(f"{path} is over {_MOST_BYTES >> 20} MB, too large for a {what}.")
        text = decode(path.read_bytes())
    except (OSError, UnicodeDecodeError) as error:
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
