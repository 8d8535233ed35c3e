"""When and where the report is written. The plotting library loads only then."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from fedprompt.common.errors import InputError, RunError, first_line
from fedprompt.common.files.storage import write_atomically
from fedprompt.common.observer import Observer
from fedprompt.server.history import MALFORMED, History
from fedprompt.server.run_folder import RunFolder

# With no handler, Python would print matplotlib's remarks on its font cache among the rounds.
logging.getLogger("matplotlib").addHandler(logging.NullHandler())


def write_report(folder: RunFolder, out: Path | None = None) -> Path:
    """Writes a run's report. Without `out`, the model card and the tables go beside it."""
    return write_page(out or folder.report_path, lambda: _render_run(folder, out is None))


def write_page(path: Path, render: Callable[[], bytes]) -> Path:
    """Writes what `render` returns to `path`. A wrong name is refused before it renders."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is a web page, so its name must end in .html: {path}")
    page = render()
    try:
        write_atomically(path, page)
    except OSError as error:
        raise InputError(f"Cannot write {path}: {first_line(error)}.") from error
    return path


def _render_run(folder: RunFolder, with_companions: bool) -> bytes:
    folder.require_rounds()
    try:
        history = replace(History.read(folder), evidence=folder.evidence())
        from fedprompt.server.report.page import companion_files, render

        page = render(history)
        for name, content in companion_files(history).items() if with_companions else ():
            write_atomically(folder.path / name, content)
        return page
    except MALFORMED as error:
        raise InputError(
            f"The records in {folder.path} are damaged or from a later release "
            f"({type(error).__name__}: {first_line(error)})."
        ) from error


@contextmanager
def reporting(folder: RunFolder, observer: Observer) -> Iterator[None]:
    """Writes the report when the study inside ends, finished or failed."""
    try:
        yield
    except RunError:
        _try_report(folder, observer)
        raise
    _try_report(folder, observer)


def _try_report(folder: RunFolder, observer: Observer) -> None:
    if not folder.holds_run():
        return
    observer.working("writing the report")
    try:
        write_report(folder)
    except Exception as error:  # The results are on disk, and no report is worth failing them.
        observer.note(
            f"The report was not written: {first_line(error)}. "
            f"Try again with: fedprompt report {folder.path}"
        )
