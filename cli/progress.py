"""What a command shows while it works: a live bar, or a service's log."""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime, timedelta
from statistics import median
from typing import TYPE_CHECKING, Any, Self

from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from rich.table import Column

from fedprompt.cli.display import console, percent, printable, run_heading
from fedprompt.common.errors import InputError, RevokedError, listing
from fedprompt.common.observer import Observer

if TYPE_CHECKING:  # The schema imports SciPy, which `--help` should not wait for.
    from fedprompt.common.settings.study import Study

# Where the output is a file, a line says what is going on after so long a silence.
_QUIET_SECONDS = 15
_QUIET_LOG_SECONDS = 30
_LINGER_SECONDS = 300


class Countdown:
    """The time that a task over images has left, at its pace since it was first heard of."""

    def __init__(self) -> None:
        self._task, self._began, self._first, self._done = "", 0.0, 0, 0

    def left(self, task: str, done: int, total: int) -> timedelta | None:
        now = time.monotonic()
        if task != self._task or done < self._done:
            self._task, self._began, self._first = task, now, done
        self._done = done
        if not self._first < done < total:
            return None
        return timedelta(seconds=round((total - done) * (now - self._began) / (done - self._first)))


class LiveProgress(Observer):
    """A line for each finished round and, on a terminal, a bar below them.

    Elsewhere the bar's text gets a line of its own now and then.
    """

    def __init__(self, if_interrupted: str = "") -> None:
        self._if_interrupted = if_interrupted
        self._console = console(stderr=True)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.fields[round]}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=True)),
            console=self._console,
            transient=True,
            # Lines for a terminal go above the bar, and those for a file into that file.
            redirect_stdout=sys.stdout.isatty(),
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None, round="")
        self._rounds, self._countdown = 0, Countdown()
        self._has_kept_work = False
        self._seconds: list[float] = []
        self._round = self._step = self._detail = ""
        self._last_line = time.monotonic()
        self._ended = threading.Event()
        self._reminders = threading.Thread(target=self._print_reminders, daemon=True)

    def __enter__(self) -> Self:
        self._bar.start()
        if not self._console.is_terminal:
            self._reminders.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()
        else:
            self._ended.set()
            self._reminders.join()
        if kind is KeyboardInterrupt and self._has_kept_work and self._if_interrupted:
            self._say(self._if_interrupted)

    def note(self, text: str) -> None:
        self._say(f"Note: {text}")

    def working(self, task: str, done: int = 0, total: int = 0) -> None:
        self._step = task + (f": {done}/{total} sites" if total else "")
        self._bar.update(self._task, description=printable(self._state()))

    def advanced(self, task: str, done: int, total: int) -> None:
        left = self._countdown.left(task, done, total)
        self.working(f"{task}: {done}/{total} images" + (f", {left} left" if left else ""))
        if not self._rounds:
            self._bar.update(self._task, total=total, completed=done)

    def sites_at_work(self, states: Sequence[str]) -> None:
        self._detail = f" ({listing(states, 4)})" if states else ""
        self._bar.update(self._task, description=printable(self._state()))

    def started(self, study: "Study", rounds_completed: int) -> None:
        self._rounds, self._seconds, self._has_kept_work = study.rounds, [], True
        resumed = f", resumed after round {rounds_completed}" if rounds_completed else ""
        backbone = study.backbone
        self._say(
            f"{run_heading(study.method, backbone.model, backbone.prompt_mode)}, "
            f"{len(study.classes)} classes{resumed}. "
            "Rounds show balanced accuracy on validation images."
        )
        self._advance(rounds_completed)

    def round_finished(self, record: dict[str, Any]) -> None:
        number, scores = record["round"], record["validation"]
        self._seconds.append(record["seconds"])
        # The first round also fills the cache, so it says little about the others.
        paces, to_go = self._seconds[1:][-5:], self._rounds - number
        left = f"  {timedelta(seconds=round(median(paces) * to_go))} left" if paces else ""
        left_out = sorted({*record["refused"], *record["not_admitted"], *record["absent"]})
        refused = f"  left out: {listing(left_out, 3)}" if left_out else ""
        loss = "-" if record["loss"] is None else f"{record['loss']:.3f}"
        spent = "" if record.get("epsilon") is None else f"  epsilon {record['epsilon']:.2f}"
        self._say(
            f"round {number:>{len(str(self._rounds))}}/{self._rounds}  loss {loss:>6}  "
            f"global {percent(scores['balanced_accuracy']):>6}  "
            f"personal {percent(scores['personal']['balanced_accuracy']):>6}{spent}{left}{refused}"
        )
        self._advance(number)

    def run_ended(self, run: str, problem: str | None, runs_left: int) -> None:
        outcome = f"failed: {problem}" if problem else "finished"
        self._say(f"{run} {outcome} ({runs_left} to go)")
        self._has_kept_work, self._round = True, ""

    def _advance(self, completed: int) -> None:
        self._round = f"round {min(completed + 1, self._rounds)}/{self._rounds}"
        self._bar.update(self._task, total=self._rounds, completed=completed, round=self._round)

    def _state(self) -> str:
        return self._step + self._detail

    def _print_reminders(self) -> None:
        while not self._ended.wait(_QUIET_SECONDS / 15):
            if self._step and time.monotonic() - self._last_line >= _QUIET_SECONDS:
                self._say(f"  ... {', '.join(filter(None, (self._round, self._state())))}")

    def _say(self, text: str) -> None:
        self._last_line = time.monotonic()
        self._console.print(printable(text), soft_wrap=True)


class ServiceLog(Observer):
    """Lines with the date and time, for the commands that keep running."""

    def __init__(self) -> None:
        self._countdown, self._last_line = Countdown(), 0.0

    def advanced(self, task: str, done: int, total: int) -> None:
        left, now = self._countdown.left(task, done, total), time.monotonic()
        if left is None:
            self._last_line = now
        elif now - self._last_line >= _QUIET_LOG_SECONDS:
            self.note(f"{task}: {done}/{total} images, {left} left.")
            self._last_line = now

    def note(self, text: str) -> None:
        print(f"{datetime.now():%F %T} {printable(text.strip())}", file=sys.stderr, flush=True)


@contextmanager
def as_a_service(linger: bool = False) -> Iterator[Observer]:
    """Gives a service its log. SIGTERM and Ctrl-C end it at once, since its files are always whole.

    A restart policy starts a service again on any exit, so with `linger` it idles after an error.
    """
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    log = ServiceLog()
    try:
        try:
            yield log
        except InputError as error:
            if linger:
                is_final = isinstance(error, RevokedError)
                until = "it is stopped" if is_final else f"{_LINGER_SECONDS // 60} minutes are over"
                log.note(f"{error} Idle until {until}.")
                threading.Event().wait(None if is_final else _LINGER_SECONDS)
            raise
    except KeyboardInterrupt:
        log.note("Stopped.")
        os._exit(0)  # On a busy machine, unloading PyTorch outlasts a container's grace time.
