"""How a class is put to the text tower. Its label stays what it is."""

import unicodedata
from typing import Any

from pydantic import field_validator

from fedprompt.common.language.names import normalize_label, to_words
from fedprompt.common.settings.data import as_pairs
from fedprompt.common.settings.section import Pairs, Section, TextOrEmpty

USUAL_SENTENCE = "a photo of a {}."
_PLACE = "{}"


class WordingSettings(Section):
    sentence: TextOrEmpty = USUAL_SENTENCE
    names: Pairs = ()
    # The coordinator writes the words into `names`, so that no site has to know the codes.
    known_codes: bool = False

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
        return self.sentence.replace(_PLACE, self.words(name))
