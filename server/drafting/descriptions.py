"""Has a language model describe classes. It is told their names and the modality, and no more."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial

from fedprompt.common.errors import RunError
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.language.names import fold_name, match_class, to_words
from fedprompt.common.observer import Observer
from fedprompt.server.drafting.chat import BadReplyError, Chat, CutOffError

# Classes that are asked for together get descriptions that set them apart. With more, a small
# model's reply gets cut off.
_CLASSES_AT_ONCE = 10
# CLIP's text tower holds 77 tokens, and medical words take several each.
_MOST_WORDS, _MOST_CHARACTERS = 30, 220
_QUESTION = """\
Describe how each of these classes looks in images of this kind: {modality}.
Classes: {classes}

Give {count} different descriptions of each class. Each is one English phrase of at most 20 words, \
on what is visible, such as shape, colour, texture and borders, and on what sets the class apart.
Reply with one JSON object and nothing else. Its keys are the class names, exactly as given, and \
each value is a list of strings."""


def drafts(
    chat: Chat, classes: Sequence[str], modality: str, count: int, observer: Observer
) -> Iterator[Codebook]:
    """After each reply, the codebook so far."""
    descriptions: dict[str, tuple[str, ...]] = {}
    start, at_once = 0, _CLASSES_AT_ONCE
    while some := classes[start : start + at_once]:
        observer.working(f"describing class {start + 1} of {len(classes)}")
        names = json.dumps(list(map(to_words, some)), ensure_ascii=False)
        question = _QUESTION.format(modality=modality, classes=names, count=count)
        try:
            found, model = chat.ask(question, partial(read_reply, some, count), observer)
        except CutOffError as error:
            if len(some) == 1:
                raise RunError(
                    f"{error} It was asked for {some[0]!r} alone. Lower --count, raise the "
                    "server's limit on tokens, or use another --model."
                ) from error
            at_once = len(some) // 2
            observer.note(f"The reply was cut off. Asking for fewer classes: {at_once} at a time.")
            continue
        start += len(some)
        descriptions = descriptions | found
        served = "" if model == chat.model else f" ({_tidy(model)[:100]})"
        source = f"Written by the language model {chat.model}{served}. Not clinically reviewed."
        yield Codebook(descriptions=descriptions, source=source)


def read_reply(classes: Sequence[str], count: int, text: str) -> dict[str, tuple[str, ...]]:
    """At most `count` descriptions of each class. Any that is too long or repeated is left out."""
    entries, found = _json_object(text), {}
    for name in classes:
        texts = entries.get(match_class(name, entries) or "")
        if not isinstance(texts, list) or not all(isinstance(each, str) for each in texts):
            raise BadReplyError(f"the reply has no list of descriptions for {name!r}")
        usable = {fold_name(each): each for each in map(_tidy, texts) if _fits(each)}
        if not usable:
            raise BadReplyError(f"the descriptions of {name!r} are empty or too long")
        found[name] = tuple(usable.values())[:count]
    return found


def _json_object(text: str) -> dict[str, object]:
    """Models think aloud first, and wrap their JSON in prose, fences or one more object."""
    text = text.rpartition("</think>")[2]
    for start in list(re.finditer(r'\{\s*"', text))[:10]:
        with suppress(ValueError, RecursionError):
            entries: dict[str, object] = json.JSONDecoder().raw_decode(text, start.start())[0]
            inner = next(iter(entries.values()))
            return inner if len(entries) == 1 and isinstance(inner, dict) else entries
    raise BadReplyError("the reply holds no JSON object")


def _tidy(text: str) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in text).split())


def _fits(text: str) -> bool:
    return 0 < len(text.split()) <= _MOST_WORDS and len(text) <= _MOST_CHARACTERS
