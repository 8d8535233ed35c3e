"""How class names are compared, and how they are put to a text encoder."""

import difflib
import re
import unicodedata
from collections.abc import Collection

# The codes of HAM10000 and the ISIC challenges, each followed by the words that a prompt uses for
# it, and by its other names.
SYNONYMS = (
    ("mel", "melanoma"),
    ("nv", "melanocytic nevus", "nevus", "naevus", "nevi", "melanocytic nevi"),
    ("bcc", "basal cell carcinoma"),
    ("ak", "actinic keratosis", "actinic keratoses"),
    ("akiec", "actinic keratosis", "actinic keratoses and intraepithelial carcinoma"),
    ("bkl", "benign keratosis", "benign keratosis-like lesions"),
    ("df", "dermatofibroma"),
    ("vasc", "vascular lesion", "vascular lesions"),
    ("scc", "squamous cell carcinoma"),
)
FOLDER_NAME_RULE = "use up to 60 letters, digits, spaces, dots and dashes"
_WHOLE_NUMBER = re.compile(r"0*([0-9]+)(?:[.,]0+)?")
_DECIMAL = re.compile(r"(-?[0-9]*)[.,]([0-9]+?)0*")
_CLOSE = 0.8
# Names that differ in these look alike and mean something else.
_CONTRAST = re.compile(r"\d+|[+]|-$|\b(?:[ivx]+|[a-d]|not?|without)\b|\b(?:non|hyper|hypo|pre)")
_NEGATING_PREFIXES = ("a", "ab", "an", "dys", "im", "in", "ir", "un")


def to_words(name: str) -> str:
    """The name as words: the folder `basal_cell` is read as "basal cell"."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split())


def fold_name(name: str) -> str:
    """Equal for names that differ only in letter case, spacing or the encoding of accents."""
    return to_words(name).casefold()


def normalize_label(name: str) -> str:
    """Like `fold_name`, and also equal for 007, 7 and 7.0, full-width letters, or a final dot."""
    text = fold_name(unicodedata.normalize("NFKC", name)).rstrip(".")
    number = _WHOLE_NUMBER.fullmatch(text) if len(text) < 100 else None
    return number[1] if number else text


def label_key(label: str) -> str:
    """Like `normalize_label`, and also equal for 0.5, 0,5 and .50, which as ids may differ."""
    text = normalize_label(label)
    number = _DECIMAL.fullmatch(text) if len(text) < 100 else None
    return f"{number[1] or 0}.{number[2]}" if number else text


def closest_class(label: str, classes: Collection[str]) -> str | None:
    """The one class that `label` spells with more or fewer words, or with a slip."""
    own = fold_name(label)
    alike = {
        key: name
        for name in classes
        if _CONTRAST.findall(key := fold_name(name)) == _CONTRAST.findall(own)
        and not any(_negates(a, b) for a in own.split() for b in key.split())
    }
    words = {key: set(re.findall(r"\w+", key)) for key in (own, *alike)}
    nested = [key for key in alike if words[key] <= words[own] or words[own] <= words[key]]
    found = nested if len(nested) == 1 else difflib.get_close_matches(own, alike, 1, _CLOSE)
    return alike[found[0]] if found else None


def suggest_class(label: str, classes: Collection[str]) -> str:
    """A sentence that offers `closest_class`, or nothing if there is none."""
    return f" Did you mean {name!r}?" if (name := closest_class(label, classes)) else ""


def _negates(first: str, second: str) -> bool:
    short, long = sorted((first, second), key=len)
    return long.endswith(short) and long.removesuffix(short) in _NEGATING_PREFIXES


def match_class(label: str, classes: Collection[str]) -> str | None:
    """The class that `label` names, if exactly one fits best."""
    synonyms = {name for names in SYNONYMS if fold_name(label) in names for name in names}
    found = (
        [name for name in classes if fold_name(name) == fold_name(label)]
        or [name for name in classes if label_key(name) == label_key(label)]
        or [name for name in classes if fold_name(name) in synonyms]
    )
    return found[0] if len(found) == 1 else None


def is_folder_name(name: str) -> bool:
    """Whether a study or a site of this name can have a folder, in any script."""
    letters = (unicodedata.category(c)[0] in "LMN" or c in "_ .-" for c in name)
    return 0 < len(name) <= 60 and name[0] not in " .-" and all(letters)
