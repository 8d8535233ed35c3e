"""Against a PACS that pages, loses studies, breaks off and lets tokens expire."""

import copy
import json
import shutil
import stat

import pytest
from pydicom import Dataset

from archives import COLUMNS, UnrulyPacs, write_archive, write_rows
from fedprompt import api
from fedprompt.client.pacs import service
from fedprompt.common.errors import InputError, PacsAwayError
from fedprompt.common.settings.loading import given_values, resolve
from fedprompt.server.deployment.submission import without_local_settings
from ports import free_port


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    return folder, write_archive(folder, 8)


@pytest.fixture
def pacs(archive, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDPROMPT_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(service, "_PAUSES", (0,))
    with UnrulyPacs(archive[0]) as server:
        yield server
        server.shutdown()


@pytest.fixture
def rows(archive):
    return copy.deepcopy(archive[1][:6])


@pytest.fixture
def check(pacs, rows, tmp_path):
    def run(*columns, **settings):
        table = write_rows(tmp_path / "labels.csv", rows, *(columns or COLUMNS[:1]), "label")
        observer, run.notes = api.Observer(), []
        observer.note = run.notes.append
        return api.check(table, settings={"data.pacs": pacs.address} | settings, observer=observer)

    return run


def reasons(report):
    return {each["file"]: each["reason"] for each in report.skipped}


@pytest.mark.parametrize("columns", [[column] for column in COLUMNS] + [COLUMNS, ["folder"]])
def test_only_what_the_table_names_is_fetched_and_only_once(pacs, check, tmp_path, columns):
    report = check(*columns)
    assert (report.cases, report.images, report.skipped) == (6, 24, [])
    assert len(pacs.retrieved()) == 6
    assert "MB of disk, for 24 files" in check.notes[0]
    (folder,) = (tmp_path / "home/pacs").iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    pacs.asked.clear()
    assert check(*columns) == report
    assert pacs.asked == []


def test_another_column_or_a_deleted_copy_fetches_only_what_is_lacking(pacs, check, rows, tmp_path):
    check()
    shutil.rmtree(next(tmp_path.glob(f"home/pacs/*/{rows[2]['folder']}")))
    assert check("StudyInstanceUID").cases == 6
    assert len(pacs.retrieved()) == 7


def test_two_studies_of_one_patient_stay_in_one_part(pacs, check):
    for file in pacs.files:
        file.PatientID = "P" if file.AccessionNumber < "A004" else file.PatientID
    assert max(check(*COLUMNS).case_parts.values()) >= 4


def test_all_pages_of_a_study_s_series_are_read_but_for_reports(pacs, check, rows):
    for file in pacs.files[4:12]:
        file.update({key: rows[0][key] for key in COLUMNS[:2]} | {"PatientID": "P0"})
        file.Modality = "SR" if file.SeriesInstanceUID == rows[2]["SeriesInstanceUID"] else "MR"
    del rows[1:3]
    assert check().images == 20
    assert len(pacs.retrieved()) == 5


def test_a_pacs_that_ignores_the_offset_or_the_key_gives_no_other_patient(pacs, check):
    pacs.pages = pacs.matches = False
    assert len(check().skipped) == 5
    assert len(pacs.retrieved()) == 1


def test_a_row_that_cannot_be_had_is_named_with_its_cause_and_asked_for_again(pacs, check, rows):
    rows[0]["AccessionNumber"], rows[1]["AccessionNumber"] = "LATER", "A*"
    for file in pacs.files[-4:]:
        file.AccessionNumber = "A002"
    pacs.fault = lambda path, body: (
        (410, b"") if path.endswith(rows[3][COLUMNS[2]]) else (200, body)
    )
    assert reasons(check()) == {
        "LATER": "row 2: the PACS does not have it",
        "A*": "row 3: it is not a valid UID or accession number",
        "A002": "row 4: the PACS has studies of several patients under it",
        "A003": "row 5: the PACS lists it, but does not give its images (HTTP 410)",
    }
    pacs.fault = lambda path, body: (503, b"")
    assert len(check().skipped) == 4
    assert "still left out" in check.notes[0]
    pacs.fault = lambda path, body: (200, body)
    for file in pacs.files[:4]:
        file.AccessionNumber = "LATER"
    assert reasons(check()).keys() == {"A*", "A002"}


@pytest.mark.parametrize("status", [403, 406, 500])
def test_one_series_that_is_refused_holds_up_no_other(pacs, check, rows, status):
    pacs.fault = lambda path, body: (
        (status, b"") if path.endswith(rows[1][COLUMNS[2]]) else (200, body)
    )
    assert list(reasons(check())) == ["A001"]


def test_a_chosen_folder_keeps_each_pacs_apart_and_from_other_users(
    pacs, check, tmp_path, monkeypatch
):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.delenv("no_proxy")
    (folder := tmp_path / "copies").mkdir(0o755)
    for address in (pacs.address, pacs.address.replace("127.0.0.1", "localhost")):
        check(**{"data.image_folder": str(folder), "data.pacs": address})
    assert [stat.S_IMODE(each.stat().st_mode) for each in folder.iterdir()] == [0o700] * 2
    assert len(pacs.retrieved()) == 12


def test_a_scanned_form_in_a_study_is_no_part_of_its_case(pacs, check):
    form = copy.deepcopy(pacs.files[0])
    form.update({"Modality": "OT", "ConversionType": "SD", "SeriesInstanceUID": "1.2.9"})
    pacs.files.append(form)
    assert list(reasons(check()).values()) == ["it is a scanned document"]


def test_no_result_goes_to_a_study_that_is_gone_or_now_another_patient_s(pacs):
    own, result = service.Pacs(pacs.address), copy.deepcopy(pacs.files[0])
    assert own.why_not_its_study(result) is None
    result.PatientID = "before the correction"
    assert "another Patient ID" in own.why_not_its_study(result)
    result.StudyInstanceUID = "1.2.3"
    assert "does not have" in own.why_not_its_study(result)


def test_a_series_that_comes_in_part_is_no_case(pacs, check, rows):
    def drop_one(path, body):
        is_hit = path.endswith(rows[0][COLUMNS[2]])
        return (206, body[body.index(b"\r\n--b\r\n", 1) :]) if is_hit else (200, body)

    pacs.fault = drop_one
    assert reasons(check()) == {"A000": "row 2: the PACS sent only 3 of the 4 images of a series"}


@pytest.mark.parametrize("fault", [lambda body: (503, b""), lambda body: (200, body[:-200])])
def test_it_goes_on_where_a_pacs_went_away(pacs, check, fault):
    pacs.fault = lambda path, body: fault(body) if len(pacs.retrieved()) > 3 else (200, body)
    with pytest.raises(PacsAwayError, match="goes on from there"):
        check()
    pacs.fault = lambda path, body: (200, body)
    pacs.asked.clear()
    assert (check().images, len(pacs.retrieved())) == (24, 3)


def test_an_expired_token_is_named_and_a_renewed_file_is_read(pacs, check, tmp_path, monkeypatch):
    (file := tmp_path / "token").write_text("\ufefffirst-secret\r\n")
    monkeypatch.setenv("FEDPROMPT_PACS_TOKEN_FILE", str(file))
    pacs.token = "first-secret"

    def expire(path, body):
        pacs.token = "second-secret" if len(pacs.retrieved()) >= 2 else pacs.token
        return 200, body

    pacs.fault = expire
    with pytest.raises(InputError, match="token has expired") as raised:
        check()
    assert "secret" not in str(raised.value)
    file.write_text("second-secret\nand more")
    with pytest.raises(InputError, match="on one line"):
        check()
    file.write_text("second-secret")
    assert check().cases == 6
    assert not any(b"secret" in f.read_bytes() for f in tmp_path.glob("home/**/*.*") if f.is_file())


def test_a_wrong_address_is_told_from_a_missing_study(pacs, check):
    with pytest.raises(InputError, match="no DICOMweb service at"):
        check(**{"data.pacs": pacs.address + "x"})
    pacs.fault = lambda path, body: (200, b"<html>Sign in</html>")
    with pytest.raises(InputError, match="does not answer as a DICOMweb service"):
        check()


def test_a_uid_from_the_pacs_cannot_name_another_folder(pacs, check, tmp_path):
    with pytest.warns(UserWarning, match="UI"):
        pacs.files[0].SOPInstanceUID = "../../../out"
        assert "UID that is not valid" in reasons(check())["A000"]
    assert not list(tmp_path.rglob("out*"))


def test_a_result_that_the_pacs_accepts_and_lists_as_failed_is_an_error(pacs):
    reply, failed, result = Dataset(), Dataset(), copy.deepcopy(pacs.files[0])
    failed.FailureReason, result.SeriesInstanceUID = 0xA700, "1.2.3"
    reply.FailedSOPSequence = [failed]
    pacs.fault = lambda path, body: (
        (202, reply.to_json().encode()) if path == "store" else (200, body)
    )
    with pytest.raises(InputError, match="A700H"):
        service.Pacs(pacs.address).store(result)


def test_no_study_names_a_pacs_and_no_address_holds_credentials(tmp_path):
    own = {"data.pacs": "https://pacs.example.org/dicom-web"}
    (file := tmp_path / "study.json").write_text(json.dumps(own))
    with pytest.raises(InputError, match="study file cannot name a PACS"):
        given_values(file, {})
    with pytest.raises(InputError, match="study cannot name a PACS"):
        without_local_settings(own)
    sent = resolve(own)
    assert sent.shareable().data.pacs is None
    assert sent.data.at_site(resolve({}).data).pacs is None
    for address in ("https://me:secret@pacs.example.org", "https://pacs.example.org?key=secret"):
        with pytest.raises(InputError, match="without credentials") as raised:
            given_values(None, {"data.pacs": address})
        assert "secret" not in str(raised.value)
