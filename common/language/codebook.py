"""A codebook: descriptions of what each class looks like."""

import base64
import hashlib
import json
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import tomlkit
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

from fedprompt.common.errors import InputError, listing, suggestion
from fedprompt.common.files.storage import write_atomically
from fedprompt.common.files.user_files import read_mapping
from fedprompt.common.language.names import fold_name, match_class, suggest_class
from fedprompt.common.settings.wording import USUAL_SENTENCE, WordingSettings

FORMAT = 1
TEMPLATES = ("a photo of a {}.", "a close-up photo of a {}.", "an image showing a {}.")
# As a setting: a built-in codebook, if the class names tell that it is the right one.
AUTO = "auto"
_DEFAULT_WORDING = WordingSettings()
_KEYS = ("format", "source", "classes")
_BUILT_IN = {
    path.stem: path for path in sorted(Path(__file__).with_name("codebooks").glob("*.toml"))
}


class Codebook(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    descriptions: dict[str, tuple[str, ...]]
    source: str = ""
    # A study's measured anchors and then their centre, as little-endian float32 in Base64.
    measured: str = Field(default="", exclude_if=lambda text: not text)

    @property
    def digest(self) -> str:
        """Covers the descriptions and the anchors, and nothing about the file they came from."""
        text = json.dumps(self.descriptions, sort_keys=True) + self.measured
        return hashlib.sha256(text.encode()).hexdigest()

    def with_measured(self, rows: NDArray[np.float64]) -> "Codebook":
        """A copy with `rows`, of shape (classes + 1, width): the anchors, then their centre."""
        text = base64.b64encode(rows.astype("<f4").tobytes()).decode()
        return self.model_copy(update={"measured": text})

    def measured_rows(self, classes: int, width: int) -> NDArray[np.float32]:
        """Shape (classes + 1, width). Raises `ValueError` if they are not that, or not finite."""
        rows = np.frombuffer(base64.b64decode(self.measured), "<f4").reshape(classes + 1, width)
        return np.asarray_chkfinite(rows)

    def write(self, path: Path) -> None:
        """As JSON if the name ends in `.json`, and as TOML otherwise."""
        content = {"format": FORMAT, "source": self.source}
        if path.suffix.lower() == ".json":
            whole = content | {"classes": self.descriptions}
            text = json.dumps(whole, indent=1, ensure_ascii=False) + "\n"
        else:
            lists = {k: tomlkit.item(list(v)).multiline(True) for k, v in self.descriptions.items()}
            text = tomlkit.dumps(content | {"classes": lists})
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, text.encode())

    @classmethod
    def from_templates(
        cls, classes: Sequence[str], wording: WordingSettings = _DEFAULT_WORDING
    ) -> "Codebook":
        """Describes each class by `TEMPLATES`, or by the study's own sentence if it has one."""
        templates = TEMPLATES if wording.sentence == USUAL_SENTENCE else (wording.sentence,)
        return cls(
            descriptions={
                name: tuple(wording.fill(template, name) for template in templates)
                for name in classes
            },
            source="templates on the class names",
        )


def find_builtin(typed: str) -> str | None:
    """The name of the built-in codebook that `typed` spells, if any."""
    name = fold_name(typed).replace(" ", "-")
    return name if name in _BUILT_IN else None


def match_builtin(classes: Sequence[str]) -> str | None:
    """A built-in codebook that describes all these classes, each in its own way."""
    for name, path in _BUILT_IN.items():
        with suppress(InputError):
            if len(set(read_codebook(path, classes).descriptions.values())) == len(classes):
                return name
    return None


def open_codebook(
    source: str, classes: Sequence[str] | None, wording: WordingSettings = _DEFAULT_WORDING
) -> Codebook:
    """Opens a built-in codebook by its name, or a file by its path."""
    path = _BUILT_IN.get(source, Path(source))
    if not path.exists():
        raise InputError(
            f"Cannot read the codebook {path}: no such file. Built in are: {', '.join(_BUILT_IN)}."
        )
    return read_codebook(path, classes, wording)


def read_codebook(
    path: Path, classes: Sequence[str] | None, wording: WordingSettings = _DEFAULT_WORDING
) -> Codebook:
    """The file's entries for `classes`, matched by name or by wording, or else all of them."""
    content = {key.strip().lower(): value for key, value in read_mapping(path, "codebook").items()}
    if content.get("format", FORMAT) not in (FORMAT, str(FORMAT)):
        raise InputError(
            f"The codebook {path} has format {content['format']!r}; this release reads format "
            f"{FORMAT}. Upgrade fedprompt."
        )
    entries = content.get("classes")
    if not isinstance(entries, dict):
        raise InputError(
            f"The codebook {path} needs a 'classes' table that gives each class name a list "
            "of descriptions."
        )
    for key in content:
        if key not in _KEYS:
            raise InputError(f"Unknown key {key!r} in the codebook {path}.{suggestion(key, _KEYS)}")

    found: dict[str, tuple[str, ...]] = {}
    for name, texts in entries.items():
        if fold_name(name) in found:
            raise InputError(f"The codebook {path} describes the class {name!r} twice.")
        found[fold_name(name)] = _parse_descriptions(path, name, texts)
    classes = list(entries) if classes is None else classes
    if not classes:
        raise InputError(f"The codebook {path} describes no class.")
    meant = {
        name: match_class(name, found) or match_class(wording.words(name), found) or ""
        for name in classes
    }
    if missing := [name for name in classes if not meant[name]]:
        spare = [name for name in entries if fold_name(name) not in meant.values()]
        raise InputError(
            f"The codebook {path} has no entry for {listing([repr(name) for name in missing])}."
            + suggest_class(missing[0], spare)
        )
    return Codebook(
        descriptions={name: found[meant[name]] for name in classes},
        source=str(content.get("source", "")),
    )


def _parse_descriptions(path: Path, name: str, texts: object) -> tuple[str, ...]:
    texts = [texts] if isinstance(texts, str) else texts
    if isinstance(texts, list) and all(isinstance(text, str) for text in texts):
        tidy = [" ".join(unicodedata.normalize("NFC", text).split()) for text in texts]
        if any(tidy):
            return tuple(filter(None, tidy))
    raise InputError(f"In the codebook {path}, {name!r} needs a list of one or more descriptions.")
