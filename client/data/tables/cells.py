"""Cells that are not what they seem: placeholders, spreadsheet errors and rounded ids."""

import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from statistics import median

from fedprompt.common.language.names import label_key, normalize_label

NOTHING = ("", "na", "n/a", "#n/a", "nan", "null", "?", ".", "#ref!", "#value!", "#name?")
# Such as #DIV/0!, #WERT!, Err:502, or the marks of a column that was too narrow.
_ERROR = re.compile(r"#[^\W\d][\w/¡¿ ]*[!?]|#[¡¿].+|#n[/.]?[adv]|#{3,}|err:\d+|<na>|nat|\\n")
_NOT_KNOWN = re.compile(
    r"-(1|9+)([.,]0+)?|[-\u2013\u2014_?]+|unk|unknown|unbekannt|inconnu|uncertain|missing|pending"
    r"|unlabell?ed|undefined|tbd|n\.a|k\.a|n/d|n\.d|999+|unspecified"
    r"|not (known|available|applicable|recorded|given|specified|determined|assessed|done)"
)
_NO_ID = re.compile(r"none|nil|anon|anonym(ous|i[sz]ed)?|no ?id|removed|redacted|xx+|\*+")
_FILLER = re.compile(r"0|99+")
_EXPONENT = re.compile(r"\d([.,]\d+)?e\+\d\d")
_SPREADSHEET_DIGITS = 15
_OUTSIZED = 5


def is_blank(cell: str) -> bool:
    text = cell.lower()
    return text in NOTHING or bool(_ERROR.fullmatch(text))


def is_not_known(cell: str) -> bool:
    return bool(_NOT_KNOWN.fullmatch(normalize_label(cell).replace("\N{MINUS SIGN}", "-")))


def placeholder_ids(ids: Sequence[str]) -> set[str]:
    """0 and 999 may be someone's, unless they have far more images than the others."""
    counts = Counter(filter(None, ids))
    found = {each for each in counts if is_not_known(each) or _NO_ID.fullmatch(each)}
    fillers = {each for each in counts if _FILLER.fullmatch(each)}
    found -= fillers
    usual = median([n for each, n in counts.items() if each not in found | fillers] or [0])
    return found | {each for each in fillers if counts[each] > _OUTSIZED * usual}


def outsized_id(ids: Sequence[str]) -> tuple[str, int] | None:
    """One that has far more images than the others, and a good share of all."""
    if not (counts := Counter(filter(None, ids))):
        return None
    name, count = counts.most_common(1)[0]
    is_outsized = count > _OUTSIZED * median(counts.values()) and 5 * count > len(ids)
    return (name, count) if is_outsized else None


def expand_exponent(cell: str) -> str:
    """`101` for `1.01E+02`, which has lost no digit."""
    if not _EXPONENT.fullmatch(cell.lower()):
        return cell
    number = Decimal(cell.replace(",", "."))
    return f"{number:f}" if int(number.as_tuple().exponent) <= 0 else cell


def find_rounded_ids(cells: Sequence[str]) -> list[str]:
    """Long numbers of which a spreadsheet has kept only the first digits."""
    distinct = list(map(expand_exponent, dict.fromkeys(cells)))
    long = [c for c in distinct if _SPREADSHEET_DIGITS < len(c) < 100 and c.isdecimal()]
    is_cut = all(
        not cell[_SPREADSHEET_DIGITS:].strip("0") or int(cell) == float(cell) > 2**53
        for cell in long
    )
    return [cell for cell in distinct if _EXPONENT.fullmatch(cell.lower())] + long * is_cut


def unify_spelling(cells: list[str]) -> list[str]:
    """Every value in its commonest spelling, so that `Nevus` and `nevus` are one."""
    counts = Counter(cells)
    commonest: dict[str, str] = {}
    for cell in sorted(counts, key=lambda cell: (counts[cell], cell)):
        commonest[label_key(cell)] = re.sub(r"^(\d+)[.,]0+$", r"\1", " ".join(cell.split()))
    spelling = {cell: commonest[label_key(cell)] for cell in counts}
    return [spelling[cell] for cell in cells]
