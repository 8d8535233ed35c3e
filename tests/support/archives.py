"""Series for a PACS, a real Orthanc to hold them, and a PACS that misbehaves on request."""

import csv
import io
import json
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import httpx
import pydicom
import pytest
from pydicom import Dataset

from commands import wait_until
from ports import free_port
from volumes import volume, write_series

PASSWORD = "pässword-of-the-test"
COLUMNS = ("AccessionNumber", "StudyInstanceUID", "SeriesInstanceUID")


def write_archive(folder, count):
    """A study of one series for each patient. Gives a row for each, with all that names it."""
    rows = []
    for number in range(count):
        study, series = f"1.2.826.0.1.{number + 100}", f"1.2.826.0.1.{number + 100}.1"
        ids = dict(zip(COLUMNS, (f"A{number:03}", study, series), strict=True))
        tags = {
            "PatientID": f"P{number}",
            "PatientName": "Müller^Test",
            "SpecificCharacterSet": "ISO_IR 100",
        }
        tags |= {"StudyDate": "20240101", "StudyTime": "120000", "StudyID": "1", "SeriesNumber": 1}
        values = volume(number, (4, 24, 20), bright=number % 2)
        write_series(folder / study / series, values, **ids, **tags)
        rows.append(ids | {"folder": study, "label": ("clear", "lésion")[number % 2]})
    return rows


def write_rows(path, rows, *columns):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        writer.writerows(rows)
    return path


@contextmanager
def orthanc(folder):
    """Gives a client of its own API."""
    if not (program := shutil.which("Orthanc")):
        pytest.skip("needs Orthanc on PATH: apt-get install orthanc orthanc-dicomweb")
    folder.mkdir()
    settings = {
        "HttpPort": (port := free_port()),
        "DicomServerEnabled": False,
        "RemoteAccessAllowed": False,
        "AuthenticationEnabled": True,
        "RegisteredUsers": {"site": PASSWORD},
        "StorageDirectory": str(folder),
        "SyncStorageArea": False,
        "OverwriteInstances": True,
        "Plugins": ["/usr/share/orthanc/plugins/libOrthancDicomWeb.so"],
    }
    (file := folder / "orthanc.json").write_text(json.dumps(settings))
    own = httpx.Client(
        base_url=f"http://127.0.0.1:{port}", auth=("site", PASSWORD), trust_env=False
    )

    def is_up():
        try:
            return own.get("/system").is_success
        except httpx.TransportError:
            return False

    with own, subprocess.Popen([program, file], stderr=subprocess.DEVNULL) as process:
        try:
            wait_until(is_up, 60)
            yield own
        finally:
            process.terminate()


class UnrulyPacs(ThreadingHTTPServer):
    """It gives one result a page. `fault` may answer a request in its place, or change its body."""

    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files = [pydicom.dcmread(path) for path in sorted(folder.rglob("*.dcm"))]
        self.address, self.asked = f"http://127.0.0.1:{self.server_port}/rs", []
        self.token, self.pages, self.matches = None, True, True
        self.fault = lambda path, body: (200, body)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def retrieved(self):
        return [path for path in self.asked if "/series/" in path]


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def do_GET(self):
        pacs, url = self.server, urlsplit(self.path)
        pacs.asked.append(url.path)
        steps, query = url.path.split("/")[2:], dict(parse_qsl(url.query))
        if not url.path.startswith("/rs/"):
            return self.answer(404, b"")
        if pacs.token and self.headers["Authorization"] != f"Bearer {pacs.token}":
            return self.answer(401, b"")
        wanted = dict(zip(COLUMNS[1:], steps[1::2], strict=False))
        wanted |= {key: query[key] for key in COLUMNS if key in query and pacs.matches}
        files = [f for f in pacs.files if all(f.get(k) == v for k, v in wanted.items())]
        if len(steps) == 4:
            parts = b"".join(
                b"\r\n--b\r\nContent-Type: application/dicom\r\n\r\n" + _saved(f) for f in files
            )
            kind = 'multipart/related; type="application/dicom"; boundary=b'
            return self.answer(*pacs.fault(url.path, parts + b"\r\n--b--"), kind)
        key = COLUMNS[1] if steps[-1] == "studies" else COLUMNS[2]
        found = list({f.get(key): _listed(f, files) for f in files}.values())
        start = int(query["offset"]) * pacs.pages
        if not (page := found[start : start + 1]):
            return self.answer(204, b"")
        return self.answer(*pacs.fault(url.path, json.dumps(page).encode()))

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.answer(*self.server.fault("store", b"{}"))

    def answer(self, status, body, kind="application/dicom+json"):
        self.send_response(status)
        self.send_header("Content-Type", kind)
        self.end_headers()
        self.wfile.write(body)


def _saved(file):
    file.save_as(content := io.BytesIO())
    return content.getvalue()


def _listed(file, files):
    row = Dataset()
    row.update({key: file.get(key) for key in (*COLUMNS, "PatientID", "Modality")})
    row.NumberOfSeriesRelatedInstances = sum(
        f.SeriesInstanceUID == file.SeriesInstanceUID for f in files
    )
    return row.to_json_dict()
