"""Shortcuts that change the whole interpreter, and so are only for a process that fedprompt began.

The `fedprompt` command and Ray's workers call `claim`. A program that imports the API never does.
"""

import gc
import sys

_USUAL_THRESHOLD = gc.get_threshold()[0]
_THRESHOLD_WHILE_IMPORTING = 200_000
_module_count = 0


def claim() -> None:
    if not is_claimed():
        gc.callbacks.append(_collect_rarely_while_importing)


def is_claimed() -> bool:
    return _collect_rarely_while_importing in gc.callbacks


def _collect_rarely_while_importing(phase: str, info: object) -> None:
    """Searching the libraries' new modules for garbage takes a quarter of a short command.

    Later garbage may hold images or tensors, so it is collected as often as usual.
    """
    global _module_count
    if phase == "stop":
        is_importing, _module_count = len(sys.modules) != _module_count, len(sys.modules)
        gc.set_threshold(_THRESHOLD_WHILE_IMPORTING if is_importing else _USUAL_THRESHOLD)
