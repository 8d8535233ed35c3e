"""Chooses between "a" and "an" by how a word is spoken.

A stored model rebuilds its sentences with these rules, so a change to them changes its predictions.
That is also why they are not a library's, whose version may differ between two sites.
"""

import re
import unicodedata

# The article right before the place of the class. A capital counts only at the sentence's start,
# since "hepatitis A {}" has none.
_ARTICLE = re.compile(r"(^A|(?<!\S)a)n?(?= \{\})")
_FIRST_WORD = re.compile(r"[a-z]+|[0-9]+")
# Eight, eighty, eleven and eighteen, also as thousands.
_VOWEL_NUMBER = re.compile(r"8\d*|1[18](\d{3})*")
_SILENT_H = re.compile(r"hour|heir|honest|hono")
# As in "European", "one-sided", "uterus" and "unilateral", but not "unusual" or "uninfected".
_SPOKEN_WITH_A_CONSONANT = re.compile(r"eu|ewe|onc?e$|u[^aeioun][aeiou]|uni(?![nm]|de)")
# The letters whose names begin with a vowel, and how a word that is spoken as one begins with them.
_VOWEL_LETTERS = "aefhilmnorsx"
_PRONOUNCEABLE = re.compile(r"[fhlmnrsx][aeiouy]|f[jlr]|ll|m[cn]|rh|s[chklmnpqtw]")


def indefinite_article(words: str) -> str:
    """The article for `words`: "an" before "ankle boot" or "MRI", and "a" before "uterus"."""
    plain = unicodedata.normalize("NFKD", words.casefold()).encode("ascii", "ignore").decode()
    word = found[0] if (found := _FIRST_WORD.search(plain)) else ""
    return "an" if word and _begins_with_vowel_sound(word) else "a"


def _begins_with_vowel_sound(word: str) -> bool:
    if word.isdigit():
        return bool(_VOWEL_NUMBER.fullmatch(word))
    if len(word) == 1 or not {*word} & {*"aeiouy"}:  # It is spelt out, as in "X-ray" and "SCC".
        return word[0] in _VOWEL_LETTERS
    if word[0] in "aeiou":
        return not _SPOKEN_WITH_A_CONSONANT.match(word)
    is_spelt_out = word[0] in _VOWEL_LETTERS and not _PRONOUNCEABLE.match(word)
    return is_spelt_out or bool(_SILENT_H.match(word))


def fit_article(template: str, words: str) -> str:
    """`template` with the article before its `{}` made to suit `words`. The `{}` stays."""
    return _ARTICLE.sub(lambda found: found[1] + indefinite_article(words)[1:], template)
