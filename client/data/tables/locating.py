"""Finds the file that a table's cell means."""

import re
import unicodedata
from collections import defaultdict
from functools import cached_property
from pathlib import Path

from fedprompt.client.data.images.files import (
    is_image,
    stem,
    suffix,
    unsupported_format,
    visible_files,
)
from fedprompt.common.errors import InputError
from fedprompt.common.language.names import fold_name, normalize_label

_Folders = tuple[str, ...]
_SAME_SUFFIX = {".jpeg": ".jpg", ".tiff": ".tif", ".dicom": ".dcm"}


class Locator:
    def __init__(self, root: Path) -> None:
        self.root = root
        self._own = _folders(f"{root.absolute().as_posix()}/")
        self._first: dict[str, str] = {}
        # Exports repeat names such as IM0001 in every folder, so those are kept by folder.
        self._repeated: dict[str, dict[_Folders, list[str]]] = {}
        for name in visible_files(root):
            key = normalize_label(stem(_base(name)))
            if self._first.setdefault(key, name) is not name:
                if key not in self._repeated:
                    self._repeated[key] = defaultdict(list)
                    self._add(key, self._first[key])
                self._add(key, name)

    def find(self, cell: str) -> tuple[list[str], bool]:
        """A file's name relative to the root, or those of a folder's images, and which it is."""
        typed = cell.replace("\\", "/")
        if name := self._file(cell, typed):
            return [name], True
        # A path may begin above the root, with the names of the folders that lead to it.
        steps = [step for step in typed.split("/") if step not in ("", ".")]
        above = range(min(len(steps) - 1, len(self._own)), 0, -1)
        count = next((n for n in above if tuple(map(fold_name, steps[:n])) == self._own[-n:]), 0)
        if count and (name := self._file(cell, "/".join(steps[count:]))):
            return [name], True
        return self._folder(cell, steps) or self._folder(cell, steps[count:]), False

    def _folder(self, cell: str, steps: list[str]) -> list[str]:
        wanted = tuple(map(normalize_label, steps))
        found = self._contents.get(wanted, {})
        exact = [folder for folder in found if folder.count("/") + 1 == len(wanted)]
        if len(folders := exact or list(found)) > 1:
            raise _ambiguous("folder", cell, folders)
        return [name for f in folders for name in found[f] if is_image(self.root / name)]

    @cached_property
    def _contents(self) -> dict[_Folders, dict[str, list[str]]]:
        """For each end of a folder's path, the folders that have it, with all files below."""
        below: dict[str, list[str]] = defaultdict(list)
        for name in visible_files(self.root):
            folder = name
            while folder := folder.rpartition("/")[0]:
                below[folder].append(name)
        contents: dict[_Folders, dict[str, list[str]]] = defaultdict(dict)
        for folder, names in below.items():
            steps = tuple(map(normalize_label, folder.split("/")))
            for start in range(len(steps)):
                contents[steps[start:]][folder] = names
        return contents

    def _file(self, cell: str, typed: str) -> str | None:
        """Two files that fit equally well are an error."""
        is_absolute = bool(re.match("/|[A-Za-z]:/", typed))
        base, folders = _base(typed), _folders(typed)
        if is_absolute and ".." not in folders and Path(typed).is_relative_to(self.root):
            folders, is_absolute = _folders(Path(typed).relative_to(self.root).as_posix()), False
        elif (".." in folders or is_absolute) and _is_file(self.root / typed):
            return typed
        found = self._candidates(base, folders)
        # A path from the machine that made the export: its end is what is left of it.
        while is_absolute and folders and not found:
            folders = folders[1:]
            found = [name for name in self._candidates(base, folders) if _folders(name) == folders]
        if len(found) > 1:
            fits = {name: _fit(name, base, folders) for name in found}
            best = max(fits.values())
            found = [name for name in found if fits[name] == best]
        if len(found) > 1:
            raise _ambiguous("file", cell, found)
        return found[0] if found else None

    @cached_property
    def images(self) -> list[str]:
        return self.unlisted(set())

    def unlisted(self, listed: set[str]) -> list[str]:
        names = (name for name in visible_files(self.root) if name not in listed)
        return [name for name in names if is_image(self.root / name)]

    def _add(self, key: str, name: str) -> None:
        folders = _folders(name)
        for start in range(len(folders) + 1):
            self._repeated[key][folders[start:]].append(name)

    def _candidates(self, base: str, folders: _Folders) -> list[str]:
        whole, bare, given = normalize_label(base), normalize_label(stem(base)), _suffix(base)
        found = [name for name in self._named(whole, folders) if is_image(self.root / name)]
        # Another suffix than the one given may well be another picture, such as a mask.
        if given:
            found += [name for name in self._named(bare, folders) if _suffix(name) in (given, "")]
        return found

    def _named(self, key: str, folders: _Folders) -> list[str]:
        if key in self._repeated:
            return self._repeated[key].get(folders, [])
        name = self._first.get(key)
        fits = name is not None and (not folders or _folders(name)[-len(folders) :] == folders)
        return [name] if name and fits else []


def _ambiguous(kind: str, cell: str, found: list[str]) -> InputError:
    return InputError(
        f"Which {kind} does {cell!r} in the table mean: {found[0]} or {found[1]}? Give the whole "
        "path there, or the images' folder with --set data.image_folder=FOLDER."
    )


def _fit(name: str, typed: str, folders: _Folders) -> tuple[bool, ...]:
    base, typed = (unicodedata.normalize("NFC", text) for text in (_base(name), typed))
    return (
        not unsupported_format(base),
        fold_name(typed) in (fold_name(base), fold_name(stem(base))),
        _folders(name) == folders,
        typed in (base, stem(base)),
        typed == base,
    )


def _base(name: str) -> str:
    return name.rpartition("/")[2]


def _suffix(name: str) -> str:
    own = suffix(_base(name))
    return _SAME_SUFFIX.get(own, own)


def _folders(name: str) -> _Folders:
    return tuple(fold_name(step) for step in name.split("/")[:-1] if step not in ("", "."))


def _is_file(path: Path) -> bool:
    try:
        return path.is_file()
    except OSError:
        return False
