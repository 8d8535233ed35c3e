"""How a class is put to the text tower. Its label stays what it is."""

import unicodedata
from typing import Any

from pydantic import field_validator

from fedprompt.common.language.articles import fit_article
from fedprompt.common.language.names import normalize_label, to_words
from fedprompt.common.settings.data import as_pairs
from fedprompt.common.settings.section import Pairs, Section, TextOrEmpty

USUAL_SENTENCE = "a photo of a {}."
_PLACE = "{}"


class WordingSettings(Section):
    sentence: TextOrEmpty = USUAL_SENTENCE
    """The sentence, with `{}` in the place of the class. Learned text prompts replace its first
    words.
    """
    names: Pairs = ()
    """The words to use for a class in place of its name, as in `{ nv = "common mole" }`."""
    # The coordinator writes the words into `names`, so that no site has to know the codes.
    known_codes: bool = False
    """If a class is named by a [well-known abbreviation](docs/guides/data.md#labels), such as
    `mel`, the sentence spells it out.
    """
    # Off in a study of 0.2.0, whose model must keep the sentences that it was trained with.
    fit_article: bool = False
    """Chooses "a" or "an" before each class, as in "a photo of an ankle boot." Turn it off for a
    sentence that is not in English.
    """

    @field_validator("sentence")
    @classmethod
    def _with_a_place(cls, sentence: str) -> str:
        if sentence.count(_PLACE) != 1:
            raise ValueError('it needs one {} for the class, as in "a scan of a {}."')
        return " ".join(unicodedata.normalize("NFC", sentence).split())

    @field_validator("names", mode="before")
    @classmethod
    def _as_pairs(cls, value: Any) -> Any:
        return as_pairs(value, 'it should give a class its words, such as {mel = "melanoma"}')

    @field_validator("names")
    @classmethod
    def _each_class_once(cls, pairs: tuple[tuple[str, str], ...]) -> tuple[tuple[str, str], ...]:
        if len({normalize_label(name) for name, _ in pairs}) < len(pairs):
            raise ValueError("a class is given twice")
        return tuple(sorted(pairs))

    @property
    def prefix(self) -> str:
        """The whole words before the class, whose place learned tokens take."""
        return self.sentence.partition(_PLACE)[0].rpartition(" ")[0]

    def words(self, name: str) -> str:
        """What the class is called in a prompt."""
        return to_words(dict(self.names).get(name, name))

    def text(self, name: str) -> str:
        """The whole sentence for the class."""
        return self.fill(self.sentence, name)

    def fill(self, template: str, name: str) -> str:
        """`template` with the words of the class in the place of its `{}`."""
        words = self.words(name)
        fitted = fit_article(template, words) if self.fit_article else template
        return fitted.replace(_PLACE, words)
