"""How class names are compared, and how they are put to a text encoder."""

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


def match_class(label: str, classes: Collection[str]) -> str | None:
    """The class that `label` names, if exactly one fits best."""
    synonyms = {name for names in SYNONYMS if fold_name(label) in names for name in names}
    found = (
        [name for name in classes if fold_name(name) == fold_name(label)]
        or [name for name in classes if normalize_label(name) == normalize_label(label)]
        or [name for name in classes if fold_name(name) in synonyms]
    )
    return found[0] if len(found) == 1 else None


def is_folder_name(name: str) -> bool:
    """Whether a study or a site of this name can have a folder, in any script."""
    letters = (unicodedata.category(c)[0] in "LMN" or c in "_ .-" for c in name)
    return 0 < len(name) <= 60 and name[0] not in " .-" and all(letters)
