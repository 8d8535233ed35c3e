"""Fetches from a PACS what a table names and is not here yet."""

import io
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from pydicom import Dataset

from fedprompt.client.data.images.dicom import is_no_image_series
from fedprompt.client.pacs.copies import UID, Copies, Row
from fedprompt.client.pacs.service import NotThereError, Pacs
from fedprompt.common.errors import InputError, PacsAwayError, counted, first_line
from fedprompt.common.files.storage import write_atomically
from fedprompt.common.observer import Observer

_GOES_ON = "What has been fetched is kept, and the next try goes on from there."
# A series goes by its study's UID and its own, and has so many instances if the PACS says.
_Series = tuple[str, str, int]


class _NoFilesError(InputError):
    """Why a row gets no files."""


def fetch_rows(address: str, copies: Copies, cells: Sequence[str], observer: Observer) -> None:
    """A row that was not found is asked for again, since the PACS may have it by now."""
    known = {cell: copies.row(cell) for cell in cells if cell}
    if not (wanted := [cell for cell, row in known.items() if not (row and row.files)]):
        return
    pacs, has_new = Pacs(address), None in known.values()
    try:
        copies.root.mkdir(mode=0o700, parents=True, exist_ok=True)
        _fetch(pacs, copies, wanted, observer)
    except OSError as error:
        raise InputError(
            f"Cannot write to {copies.root}: {first_line(error)}. {_GOES_ON}"
        ) from error
    except InputError as error:
        if has_new:
            kind = PacsAwayError if isinstance(error, PacsAwayError) else InputError
            raise kind(f"{error} {_GOES_ON}") from error
        observer.note(f"{error} The rows that the PACS lacked last time are still left out.")
    if has_new:
        files = {copies.root / name for cell in known for name in copies.find(cell)[0]}
        size, free = sum(f.stat().st_size for f in files), shutil.disk_usage(copies.root).free
        observer.note(
            f"The copies from the PACS take {size / 1e6:,.1f} MB of disk, for "
            f"{counted(len(files), 'file')} in {copies.root}. {free / 1e9:,.1f} GB are free there."
        )


def _fetch(pacs: Pacs, copies: Copies, cells: list[str], observer: Observer) -> None:
    found: dict[str, list[_Series]] = {}
    for number, cell in enumerate(cells, 1):
        observer.working(f"looking for row {number} of {len(cells)} in the PACS")
        try:
            found[cell] = _find_series(pacs, copies.key, cell)
        except _NoFilesError as error:
            copies.record(cell, Row([], str(error)))
    done, total = 0, sum(count for own in found.values() for *_, count in own)

    def arrived() -> None:
        nonlocal done
        done += 1
        observer.advanced("fetching from the PACS", done, max(done, total))

    for cell, series in found.items():
        try:
            row = Row(
                [
                    name
                    for each in series
                    for name in _fetch_series(pacs, copies.root, *each, arrived)
                ]
            )
        except _NoFilesError as error:
            row = Row([], str(error))
        copies.record(cell, row)


def _find_series(pacs: Pacs, key: str | None, cell: str) -> list[_Series]:
    """Without a `key`, a UID is a study's or else a series', and all else an accession number."""
    is_uid, found = UID.fullmatch(cell), []
    key = key or (None if is_uid else "AccessionNumber")
    if (key != "AccessionNumber" and not is_uid) or {*cell} & {*"*?\\"}:
        raise _NoFilesError("it is not a valid UID or accession number")
    if key != "SeriesInstanceUID":
        studies = pacs.find_studies(key or "StudyInstanceUID", cell)
        if len({each.get("PatientID") for each in studies}) > 1:
            raise _NoFilesError("the PACS has studies of several patients under it")
        uids = [each.get("StudyInstanceUID") for each in studies]
        found = [(uid, each) for uid in map(_checked, uids) for each in pacs.series_of(uid)]
    if not found and key in (None, "SeriesInstanceUID"):
        found = [(_checked(each.get("StudyInstanceUID")), each) for each in pacs.find_series(cell)]
    if not found:
        raise _NoFilesError("the PACS does not have it")
    if not (images := [(study, each) for study, each in found if not is_no_image_series(each)]):
        raise _NoFilesError("the PACS has no images of it, only reports or the like")
    return sorted(
        (
            study,
            _checked(s.get("SeriesInstanceUID")),
            int(s.get("NumberOfSeriesRelatedInstances") or 0),
        )
        for study, s in images
    )


def _fetch_series(
    pacs: Pacs, root: Path, study: str, series: str, count: int, arrived: Callable[[], None]
) -> list[str]:
    """Its folder gets its name only when it is whole."""
    folder, partial = root / study / series, root / study / f".{series}"

    def keep(instance: Dataset) -> None:
        if instance.get("SeriesInstanceUID") != series:
            raise _NoFilesError("the PACS sent another series than was asked for")
        instance.save_as(content := io.BytesIO())
        path = partial / f"{_checked(instance.get('SOPInstanceUID'))}.dcm"
        try:
            write_atomically(path, content.getvalue())
        except OSError as error:
            raise InputError(f"Cannot write to {root}: {first_line(error)}.") from error
        arrived()

    if len(list(folder.glob("*.dcm"))) < max(1, count):
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        try:
            pacs.retrieve(study, series, keep)
        except NotThereError as error:
            raise _NoFilesError(str(error)) from None
        if (got := len(list(partial.glob("*.dcm")))) < max(1, count):
            raise _NoFilesError(f"the PACS sent only {got} of the {count} images of a series")
        shutil.rmtree(folder, ignore_errors=True)
        partial.rename(folder)
    return sorted(f"{study}/{series}/{path.name}" for path in folder.glob("*.dcm"))


def _checked(uid: object) -> str:
    """It becomes the name of a file or a folder."""
    if not UID.fullmatch(str(uid)):
        raise _NoFilesError("the PACS gives it a UID that is not valid")
    return str(uid)
