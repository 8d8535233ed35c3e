"""Ends a simulation cleanly on Ctrl-C or SIGTERM, and says how to go on."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import typer

from fedprompt.cli.display import printable

_REPEAT_SECONDS = 0.1
# Files are always whole, so after this long the process just ends. Ray's processes end with it.
_LONGEST_SECONDS = 25


@contextmanager
def stopping_cleanly(advice: Callable[[], str]) -> Iterator[None]:
    """Either signal raises `KeyboardInterrupt` within. The exit code is 128 plus its number.

    A library may swallow that exception, or raise another in its place. So it is raised again until
    it arrives, and after a signal any exception counts as the stop.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    is_over = False

    def say() -> None:
        print(f"Stopped. {printable(advice())}", file=sys.stderr, flush=True)

    def insist() -> None:
        for _ in range(round(_LONGEST_SECONDS / _REPEAT_SECONDS)):
            time.sleep(_REPEAT_SECONDS)
            if is_over:
                return
            signal.raise_signal(received[0])
        say()
        os._exit(128 + received[0])

    def interrupt(number: int, _: Any) -> None:
        if not received:
            received.append(number)
            sys.unraisablehook = lambda _: None  # It may be raised within a finalizer.
            threading.Thread(target=insist, daemon=True).start()
        if not is_over and not _is_unwinding():
            raise KeyboardInterrupt

    # A shell's background job ignores Ctrl-C, and should go on doing so.
    heeded = [n for n in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, interrupt) for number in heeded}
    try:
        yield
    except BaseException as error:
        is_over = True
        if not received and not isinstance(error, KeyboardInterrupt):
            raise
        say()
        raise typer.Exit(128 + (received or [signal.SIGINT])[0]) from None
    finally:
        is_over = True
        for number, handler in before.items():
            signal.signal(number, signal.SIG_IGN if received else handler)


def _is_unwinding() -> bool:
    """Whether clean-up code is running for an interruption, which another must not cut short."""
    error = sys.exception()
    while error and not isinstance(error, KeyboardInterrupt | GeneratorExit):
        error = error.__context__
    return error is not None
