"""Settles the words for a study's classes, once the classes are known."""

from collections.abc import Collection
from dataclasses import dataclass

from fedprompt.common.errors import InputError, listing
from fedprompt.common.language.codebook import (
    AUTO,
    Codebook,
    match_builtin,
    open_codebook,
)
from fedprompt.common.language.names import SYNONYMS, fold_name, match_class, suggest_class
from fedprompt.common.settings.loading import amend
from fedprompt.common.settings.study import SHARED_CODEBOOK, Study
from fedprompt.common.settings.wording import USUAL_SENTENCE

# Blood cells' `ig` is only read as words. As a synonym it would change a running study's images.
_CODES = (*SYNONYMS, ("ig", "immature granulocyte", "immature granulocytes"))
_BLOOD_CELLS = (
    *("basophil", "eosinophil", "erythroblast", "lymphocyte"),
    *("monocyte", "neutrophil", "platelet"),
)
# Their class names tell the kind of image. Names such as "benign" or "normal" would fit any kind.
_UNAMBIGUOUS_CODEBOOKS = ("skin-lesions", "blood-cells")


@dataclass(frozen=True)
class Vocabulary:
    # With every choice written in, so that a later release cannot make it otherwise.
    study: Study
    codebook: Codebook | None
    notes: list[str]

    def texts(self) -> dict[str, list[str]]:
        """What the study's method puts to the text tower for each class, before any training."""
        if self.codebook:
            return {name: list(texts) for name, texts in self.codebook.descriptions.items()}
        return {name: [self.study.wording.text(name)] for name in self.study.all_classes}


def settle_vocabulary(study: Study) -> Vocabulary:
    """Chooses the words for each class, and the codebook if the method reads one."""
    names, notes = match_given_names(study), []
    known = _expand_codes(study.all_classes) if study.wording.known_codes else {}
    if added := [f"{code!r} is {words!r}" for code, words in known.items() if code not in names]:
        notes.append(f"In the prompts, {listing(added, 12)}. To change that, set wording.names.")
    study = amend(study, {"wording.names": known | names})
    _require_distinct(study)
    if study.codebook_key is None:
        return Vocabulary(_replace_auto(study, None), None, notes)
    if study.codebook not in (None, AUTO):
        return Vocabulary(_replace_auto(study, None), load_codebook(study), notes)

    fitting = match_builtin([study.wording.words(name) for name in study.all_classes])
    is_ours_to_choose = study.codebook == AUTO and study.wording.sentence == USUAL_SENTENCE
    chosen = fitting if is_ours_to_choose and fitting in _UNAMBIGUOUS_CODEBOOKS else None
    if chosen:
        asking = SHARED_CODEBOOK if study.value(SHARED_CODEBOOK) == AUTO else study.codebook_key
        note = (
            f"The built-in codebook {chosen!r} describes these classes, and is used. It was "
            "written by a language model. To describe the classes by their names alone, set "
            f"{asking}=none."
        )
    else:
        note = (
            f"No codebook was given ({study.codebook_key}), so each class is described by "
            "templates on the class names, as in 'a photo of a cat'."
        )
        note += f" The built-in codebook {fitting!r} describes these classes." if fitting else ""
    study = _replace_auto(study, chosen)
    return Vocabulary(study, load_codebook(study), [*notes, note])


def _expand_codes(classes: Collection[str]) -> dict[str, str]:
    """Words for the known codes, but only if most classes are known: else `ak` may be Alaska."""
    known = {name for names in (*_CODES, _BLOOD_CELLS) for name in names}
    if 2 * sum(fold_name(name) in known for name in classes) <= len(classes):
        return {}
    meanings = {code: words for code, words, *_ in _CODES}
    meant = [meanings.get(fold_name(name), fold_name(name)) for name in classes]
    return {
        name: words
        for name, words in zip(classes, meant, strict=True)
        if fold_name(name) in meanings and meant.count(words) == 1
    }


def _replace_auto(study: Study, codebook: str | None) -> Study:
    return amend(study, {key: codebook for key, value in study.codebooks.items() if value == AUTO})


def load_codebook(study: Study) -> Codebook:
    """The codebook that the study names, or else templates on its class names."""
    if study.codebook:
        return open_codebook(study.codebook, study.all_classes, study.wording)
    return Codebook.from_templates(study.all_classes, study.wording)


def match_given_names(study: Study) -> dict[str, str]:
    """`wording.names`, each under its class as the study spells it."""
    names = {}
    for typed, words in study.wording.names:
        if (name := match_class(typed, study.all_classes)) is None:
            raise InputError(
                f"wording.names has {typed!r}, which is none of the classes."
                + suggest_class(typed, study.all_classes)
            )
        if name in names:
            raise InputError(f"wording.names gives the class {name!r} twice.")
        names[name] = words
    return names


def _require_distinct(study: Study) -> None:
    seen: dict[str, str] = {}
    for name in study.all_classes:
        if not (words := study.wording.words(name)):
            raise InputError(f"wording.names gives the class {name!r} no words.")
        if (other := seen.setdefault(fold_name(words), name)) != name:
            raise InputError(
                f"The classes {other!r} and {name!r} would both read {words!r} in the prompts, "
                "and could not be told apart. Give each its own words in wording.names."
            )
