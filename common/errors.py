"""The errors that a user is meant to read."""

import difflib
import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class InputError(Exception):
    """A mistake in what the user gave. The message names the cause; commands exit with 2."""


class DamagedError(InputError):
    """A stored file is not as it was written. One of a later format is not damaged."""


class RevokedError(InputError):
    """The coordinator says that this site's key is revoked."""


class PacsAwayError(InputError):
    """A PACS does not answer now, and may later."""


class RunError(Exception):
    """A study that began and cannot go on. Its finished rounds are kept; commands exit with 1."""


@contextmanager
def needs_extra(name: str, purpose: str) -> Iterator[None]:
    """Around the import of a library that only an extra installs."""
    try:
        yield
    except ImportError as error:
        raise InputError(f"{purpose} needs the extra `{name}`: pip install '.[{name}]'") from error


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or nothing if none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(wrong.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def listing(items: Sequence[str], most: int = 5) -> str:
    rest = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def counted(count: int, noun: str) -> str:
    ending = "" if count == 1 else "es" if noun.endswith("s") else "s"
    return f"{count:,} {noun}{ending}"


class StalledError(RunError):
    """A simulation's workers hang or are gone."""

    def __str__(self) -> str:
        return f"{self.args[0]} Finished rounds are kept, so the study can be resumed."


def is_disk_full(error: BaseException) -> bool:
    """Whether it, or its cause, is a write that found no room. Such a fault may pass."""
    no_room = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return any(getattr(each, "errno", None) in no_room for each in (error, error.__cause__))


def first_line(error: BaseException) -> str:
    """A library's error, cut down to what fits into one of our messages."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    lines = str(error).strip().splitlines()
    if len(lines) > 1 and lines[0].endswith(":"):
        lines[0] += f" {lines[1].strip()}"
    return lines[0][:300].rstrip(".") if lines else type(error).__name__
