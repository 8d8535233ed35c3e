"""From a real PACS to a model, and its results back."""

import csv
import io
import shutil
import subprocess

import highdicom
import numpy as np
import pydicom
import pytest

from archives import PASSWORD, orthanc, write_archive, write_rows
from commands import fedprompt, wait_until
from fedprompt import api
from services import Services
from studies import Federation, assert_same_prompts

PATIENTS = 24


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("hospital")


@pytest.fixture(scope="module")
def rows(folder):
    return write_archive(folder / "export", PATIENTS)


@pytest.fixture(scope="module")
def pacs(folder, rows):
    with orthanc(folder / "orthanc") as own, pytest.MonkeyPatch.context() as patch:
        for file in folder.glob("export/**/*.dcm"):
            own.post("/instances", content=file.read_bytes()).raise_for_status()
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setenv("FEDPROMPT_PACS_USER", "site")
        patch.setenv("FEDPROMPT_PACS_PASSWORD", PASSWORD)
        yield own


@pytest.fixture(scope="module")
def address(pacs):
    return f"{pacs.base_url}/dicom-web"


@pytest.fixture(scope="module")
def table(folder, rows):
    return write_rows(folder / "labels.csv", rows, "AccessionNumber", "label")


def train(out, table, **settings):
    study = {"classes": ["clear", "lésion"], "partition.clients": 2, "rounds": 2}
    return Federation(out, table, "fedmap", study | settings).run()


@pytest.fixture(scope="module")
def run(folder, table, address):
    return train(folder / "run", table, **{"data.pacs": address})


def test_the_pacs_gives_the_same_model_as_the_files(folder, rows, run, address):
    files = write_rows(folder / "export/labels.csv", rows, "folder", "label")
    assert_same_prompts(
        run.prompts, train(folder / "from-files", files, **{"data.image_column": "folder"}).prompts
    )
    for path in filter(lambda path: path.is_file(), run.folder.path.rglob("*")):
        assert PASSWORD.encode() not in path.read_bytes()
    assert address.encode() not in run.folder.model_path.read_bytes()


def test_evaluate_reads_from_the_pacs(folder, run, table, address):
    model = api.load_model(
        api.load_run(run.folder.path).model().export(folder / "model.safetensors")
    )
    assert model.evaluate(table, settings={"data.pacs": address}).scores["images"] == PATIENTS


def test_a_wrong_password_is_named_and_not_shown(table, address, tmp_path, monkeypatch):
    monkeypatch.setenv("FEDPROMPT_HOME", str(tmp_path))
    monkeypatch.setenv("FEDPROMPT_PACS_PASSWORD", "mistyped")
    done = fedprompt("check", table, "--set", f"data.pacs={address}")
    assert done.returncode == 2
    assert "refuses the credentials" in done.stderr
    assert "mistyped" not in done.stderr


def test_a_real_site_keeps_its_copies_in_its_state_and_tells_nothing_of_the_pacs(
    table, address, tmp_path
):
    with Services(tmp_path, sites=1, relayed=False) as services:
        services.start("server")
        services.start(site := services.sites[0], "", "--data", table, f"--set=data.pacs={address}")
        done = services.submit("pacs", classes=["clear", "lésion"], rounds=1, wait=True)
        wait_until(lambda: "MB of disk" in services.log(site))
        assert done.rounds[0]["accepted"] == 1
        assert len(list(services.state(site).glob("pacs/**/*.dcm"))) == 4 * PATIENTS
        assert api.check_site(services.state(site)).cases == PATIENTS
        told = [path.read_bytes() for path in services.runs.rglob("*") if path.is_file()]
        assert not any(
            text.encode() in each for text in (address, PASSWORD, "A001") for each in told
        )
        assert PASSWORD not in services.log(site)


@pytest.fixture(scope="module")
def predict(folder, rows, run, address):
    new = write_rows(folder / "new.csv", rows[:2], "StudyInstanceUID")

    def command(*flags):
        done = fedprompt(
            "predict", run.folder.path, new, f"--set=data.pacs={address}", "--uids", *flags
        )
        assert done.returncode == 0, done.stderr
        return list(csv.DictReader(io.StringIO(done.stdout)))

    return command


def count(pacs):
    return pacs.get("/statistics").json()["CountInstances"]


def test_results_go_back_only_when_asked_and_only_once(
    pacs, predict, folder, rows, table, address, monkeypatch
):
    before, printed = count(pacs), predict("--dicom", folder / "results")
    assert count(pacs) == before
    assert [row["series_uid"] for row in printed] == [row["SeriesInstanceUID"] for row in rows[:2]]
    for _ in range(2):
        assert predict("--store") == printed
        assert count(pacs) == before + 4

    for row, source in zip(printed, rows, strict=False):
        query = {"Level": "Instance", "Query": {"StudyInstanceUID": row["study_uid"]}}
        found = (
            pacs.get(f"/instances/{key}/file")
            for key in pacs.post("/tools/find", json=query).json()
        )
        files = {
            (file := pydicom.dcmread(io.BytesIO(each.content))).Modality: file for each in found
        }
        assert files.keys() == {"MR", "SR", "OT"}
        for result in (files["SR"], files["OT"]):
            assert (result.PatientName, result.AccessionNumber) == (
                "Müller^Test",
                source["AccessionNumber"],
            )
            assert (result.PatientID, result.ContentQualification) == (
                files["MR"].PatientID,
                "RESEARCH",
            )
            assert result.SeriesDescription.startswith("RESEARCH ONLY")
        assert np.ptp(files["OT"].pixel_array) > 200
        report = highdicom.sr.ComprehensiveSR.from_dataset(files["SR"]).content
        (group,) = report.get_image_measurement_groups()
        assert group.get_qualitative_evaluations()[0].value.meaning == row["label"]
        chances = {each.name.meaning: each.value for each in group.get_measurements()}
        assert chances == {
            f"Probability of {name}": float(row[name]) for name in ("clear", "lésion")
        }

    monkeypatch.setenv("FEDPROMPT_HOME", str(folder / "another-home"))
    assert api.check(table, settings={"data.pacs": address}).images == 4 * PATIENTS


@pytest.mark.skipif(
    not (shutil.which("dciodvfy") and shutil.which("dsrdump")), reason="needs dicom3tools and dcmtk"
)
def test_the_standard_s_validators_find_no_error(predict, folder):
    predict("--dicom", folder / "validated")
    files = list(folder.glob("validated/*.dcm"))
    assert len(files) == 4
    for file in files:
        said = subprocess.run(["dciodvfy", file], capture_output=True, text=True).stderr
        assert "ComprehensiveSR" in said or "SCImage" in said
        assert [line for line in said.splitlines() if line.startswith("Error")] == []
        if file.name.startswith("SR"):
            dumped = subprocess.run(["dsrdump", file], capture_output=True, text=True)
            assert (dumped.returncode, "E: " in dumped.stderr) == (0, False)
