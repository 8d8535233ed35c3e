"""A DICOMweb service (DICOM PS3.18): search, retrieve and store, with errors that a user can read.

No message quotes a library's, which might hold a request's headers.
"""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any, TypeVar

import requests
from dicomweb_client.api import DICOMwebClient
from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from requests.auth import HTTPBasicAuth

from fedprompt.common.errors import InputError, PacsAwayError, first_line

_VARIABLE = "FEDPROMPT_PACS_"
_TIMEOUT_SECONDS = (10, 300)
_PAUSES = (1, 3)
_PAGE = 200
# Without it, a PACS decompresses each image, or refuses those that it cannot.
_AS_STORED = (("application/dicom", "*"),)
_UNDEFINED_LENGTH = 0xFFFFFFFF
_OF_ONE_SERIES = (400, 403, 404, 406, 410, 500)
_PASSING = (408, 429, 500, 502, 503, 504)

Result = TypeVar("Result")


class NotThereError(InputError):
    """The PACS does not have what was asked for."""


def _credential(name: str) -> str:
    """A file is read for every request, so that another program can renew a token in it."""
    if not (file := os.environ.get(f"{_VARIABLE}{name}_FILE")):
        return os.environ.get(_VARIABLE + name, "").strip()
    try:
        return Path(file).read_text("utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        why = first_line(error) if isinstance(error, OSError) else "it is not UTF-8 text"
        raise InputError(
            f"Cannot read {file}, which {_VARIABLE}{name}_FILE names: {why}."
        ) from None


def _sign(request: requests.PreparedRequest) -> requests.PreparedRequest:
    request.headers.pop("Host", None)  # The library sets one without the port.
    if token := _credential("TOKEN").removeprefix("Bearer "):
        if not (token.isascii() and token.isprintable()):
            raise InputError(
                f"{_VARIABLE}TOKEN, or its file, must hold the token alone, on one line."
            )
        request.headers["Authorization"] = f"Bearer {token}"
    elif user := _credential("USER"):
        HTTPBasicAuth(user.encode(), _credential("PASSWORD").encode())(request)
    return request


class Pacs:
    def __init__(self, address: str) -> None:
        logging.getLogger("dicomweb_client").setLevel(logging.CRITICAL)  # It logs patients' UIDs.
        session = requests.Session()
        session.auth, self.address = _sign, address
        # Without TLS a proxy would read the credentials and the images.
        session.trust_env = address.startswith("https:")
        self._client = DICOMwebClient(address, session, timeout=_TIMEOUT_SECONDS)
        self._client.set_http_retry_params(retry=False)

    def find_studies(self, key: str, value: str) -> list[Dataset]:
        return self._search(self._client.search_for_studies, "StudyInstanceUID", key, value)

    def find_series(self, uid: str) -> list[Dataset]:
        return self._search(
            self._client.search_for_series, "SeriesInstanceUID", "SeriesInstanceUID", uid
        )

    def series_of(self, study: str) -> list[Dataset]:
        def search(**options: Any) -> list[dict[str, Any]]:
            return self._client.search_for_series(study, **options)

        return self._search(search, "SeriesInstanceUID")

    def retrieve(self, study: str, series: str, keep: Callable[[Dataset], None]) -> None:
        """Gives each instance to `keep` as it arrives, and after a break perhaps once more."""

        def retrieve_all() -> int | None:
            try:
                for instance in self._client.iter_series(study, series, _AS_STORED):
                    keep(_require_whole(instance))
            except requests.HTTPError as error:
                if _status(error) not in _OF_ONE_SERIES:
                    raise
                return _status(error)
            return None

        if status := self._call(retrieve_all):
            self.series_of(study)  # If this fails too, the trouble is not that series' own.
            raise NotThereError(f"the PACS lists it, but does not give its images (HTTP {status})")

    def why_not_its_study(self, instance: Dataset) -> str | None:
        """Storing there would create a patient, or undo a correction of whose study it is."""
        found = self.find_studies("StudyInstanceUID", str(instance.StudyInstanceUID))
        if not found:
            return "the PACS does not have its study"
        own, theirs = (str(each.get("PatientID") or "").strip() for each in (instance, found[0]))
        return None if theirs in (own, "") else "the PACS has its study under another Patient ID"

    def store(self, instance: Dataset) -> None:
        """Does nothing if the PACS has its series already."""
        if str(instance.SeriesInstanceUID) in (
            each.SeriesInstanceUID for each in self.series_of(instance.StudyInstanceUID)
        ):
            return
        reply = self._call(lambda: self._client.store_instances([instance]))
        # A reply of 202 (Accepted) may still list the instance as failed.
        for failed in reply.get("FailedSOPSequence") or ():
            raise InputError(
                f"The PACS at {self.address} did not store a result: its failure reason is "
                f"{failed.get('FailureReason') or 0:04X}H."
            )

    def _search(
        self, search: Callable[..., list[dict[str, Any]]], uid: str, key: str = "", value: str = ""
    ) -> list[Dataset]:
        """All pages. A PACS may give fewer than were asked for, or ignore the offset or the key."""
        found: dict[str, Dataset] = {}
        filters, offset = {key: value} if key else None, 0

        def next_page() -> list[Dataset]:
            return [
                *map(Dataset.from_json, search(search_filters=filters, limit=_PAGE, offset=offset))
            ]

        while True:
            try:
                page = self._call(next_page)
            except NotThereError:
                if not key:
                    break
                raise InputError(
                    f"There is no DICOMweb service at {self.address}. The address usually ends "
                    "in something like /dicom-web or /rs."
                ) from None
            # Matching may ignore case, and takes * and ? for wildcards.
            fitting = [each for each in page if not key or str(each.get(key)).strip() == value]
            if not (new := {str(each.get(uid)): each for each in fitting}).keys() - found.keys():
                break
            found, offset = found | new, offset + len(page)
        return list(found.values())

    def _call(self, request: Callable[[], Result]) -> Result:
        for pause in _PAUSES:
            try:
                with self._explained():
                    return request()
            except PacsAwayError:
                time.sleep(pause)
        with self._explained():
            return request()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        pacs = f"The PACS at {self.address}"
        try:
            yield
        except requests.HTTPError as error:
            raise _http_error(pacs, _status(error)) from None
        except requests.exceptions.SSLError:
            raise InputError(
                f"{pacs} has a certificate that is not trusted here. Set REQUESTS_CA_BUNDLE to the "
                "file of the authority that issued it."
            ) from None
        except requests.exceptions.ProxyError:
            raise PacsAwayError(
                f"{pacs} cannot be reached by the proxy. Add it to no_proxy."
            ) from None
        except (
            requests.ConnectionError,
            requests.Timeout,
            requests.exceptions.ChunkedEncodingError,
            EOFError,
        ):
            raise PacsAwayError(f"{pacs} does not answer, or has broken off.") from None
        except (InputError, MemoryError):
            raise
        except Exception as error:  # The libraries raise all kinds on a reply that is not DICOM.
            raise InputError(
                f"{pacs} does not answer as a DICOMweb service does ({type(error).__name__})."
            ) from None


def _require_whole(instance: Dataset) -> Dataset:
    """A reply without a stated length can end early, and pydicom reads what there is."""
    last = instance.get_item(max(instance.keys()))
    if isinstance(last, RawDataElement) and last.length not in (
        len(last.value or b""),
        _UNDEFINED_LENGTH,
    ):
        raise requests.ConnectionError
    return instance


def _status(error: requests.HTTPError) -> int:
    return 0 if error.response is None else error.response.status_code


def _http_error(pacs: str, status: int) -> InputError:
    said = f"HTTP {status}"
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return InputError(
            f"{pacs} refuses the credentials ({said}). They are missing or wrong, or the token has "
            f"expired. Set {_VARIABLE}TOKEN, or {_VARIABLE}USER and {_VARIABLE}PASSWORD, and run "
            "this again."
        )
    if status in _PASSING:
        return PacsAwayError(f"{pacs} has trouble of its own ({said}).")
    if status in (HTTPStatus.NOT_FOUND, HTTPStatus.GONE):
        return NotThereError(f"{pacs} does not have what was asked for ({said}).")
    return InputError(f"{pacs} refuses the request ({said}).")
