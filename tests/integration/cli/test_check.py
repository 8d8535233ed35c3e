import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image

from commands import fedprompt
from fedprompt import api
from fedprompt.client.data.labels import UnknownClassError
from fedprompt.client.deployment.resources import SiteResources
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.settings.study import ComputeSettings
from fedprompt.simulation.partitioning.assignment import assign_sites
from layouts import table
from pictures import COLOURS, write_class_folders
from scans import write_dicom, write_images, write_table
from studies import Federation, study


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_check_counts_lists_and_previews_without_touching_the_data(tmp_path):
    data = write_class_folders(tmp_path / "data", 3)
    write_dicom(data / "blue/1.2.840.5", np.eye(40, 60, dtype=np.uint8))
    for name in ("blue/Thumbs.db", "blue/.DS_Store", "blue/empty.png", "blue/notes.txt"):
        (data / name).touch()
    before = contents(data)
    result = fedprompt("check", data, "--json", "--preview", tmp_path / "out")
    report = json.loads(result.stdout)
    assert (result.returncode, report["images"], report["classes"]["blue"]) == (0, 13, 4)
    assert [entry["file"] for entry in report["skipped"]] == ["blue/notes.txt", "blue/empty.png"]
    assert len(list((tmp_path / "out").glob("*.png"))) == 13
    assert Image.open(tmp_path / "out/1.2.840.5.png").size == (60, 40)
    assert (
        Image.open(tmp_path / "out/0.png").tobytes() == Image.open(data / "amber/0.png").tobytes()
    )
    assert (tmp_path / "out/contact-sheet.jpg").exists()
    with pytest.raises(api.InputError, match="inside the data"):
        api.check(data, preview=data / "out")
    with pytest.raises(api.InputError, match="not an empty folder"):
        api.check(data, preview=tmp_path)
    assert contents(data) == before

    result = fedprompt("check", data, "--set", "data.max_skipped_share=0")
    assert "blue/empty.png: it is empty" in result.stdout
    assert (result.returncode, result.stderr[:21]) == (2, "Error: 1 of 14 images")


def test_what_would_ruin_a_study_quietly_is_said(tmp_path):
    write_images(tmp_path / "flat", ["train/1.png", "test/2.png"])
    with pytest.raises(api.InputError, match="have no classes"):
        api.check(tmp_path / "flat")
    write_dicom(tmp_path / "data/a/IM1", np.eye(8, dtype=np.uint16) * 900 + 900)
    (tmp_path / "data/a/IM2").touch()
    report = api.check(tmp_path / "data", settings={"data.window": [40, 400]})
    assert report.notes == ["1 images are all one colour: a/IM1. Check data.window."]
    assert "a/IM2 (it is empty)" in report.refusal


def test_duplicates_and_straddling_groups_are_found(tmp_path):
    write_images(tmp_path, ["1.png", "2.png", "3.png"])
    Image.open(tmp_path / "1.png").save(tmp_path / "4.bmp")
    rows = ["image dx patient split", "1 a p train", "2 a q val", "3 b q test", "4 b r test"]
    report = api.check(write_table(tmp_path, map(str.split, rows)))
    assert report.duplicates == [
        {"files": ["1.png", "4.bmp"], "labels": ["a", "b"], "splits": ["test", "train"]}
    ]
    assert report.straddling == {"p": ["test", "train"], "q": ["test", "validation"]}
    assert report.skipped == [{"file": "1.png", "reason": "its patient is held out"}]
    assert report.splits["test"] == {"a": 0, "b": 2}


def test_a_site_reads_its_own_columns_under_the_studys_classes(tmp_path):
    write_images(tmp_path / "data", [f"{n}.png" for n in range(12)])
    rows = [["Bild", "Befund"], *([n, ["blau", "green"][n % 2]] for n in range(12))]
    own = {"image_column": "Bild", "label_column": "Befund", "aliases": "blau=blue"}
    data = DataSettings(path=str(write_table(tmp_path / "data", rows)), **own)
    site = SiteResources(data, tmp_path / "state", [], ComputeSettings(), api.Observer())
    theirs = study("promptfl", {"data.label_column": "dx", "data.window": "40,400"}).shareable()
    assert theirs.data == DataSettings(window=(40, 400), case="auto")
    assert {sample.label for sample in site.data.parts_for("0" * 32, theirs)["test"]} == {
        "blue",
        "green",
    }
    with pytest.raises(UnknownClassError):
        site.data.parts_for("0" * 32, study("promptfl", {"classes": ["blue", "red"]}))
    with pytest.raises(api.InputError, match=r"data\.window can be set only by the study"):
        api.serve_site("kit", data="data", state="state", settings={"data.window": "1,2"})


def test_a_studys_window_and_dicom_patients_hold_in_export_and_predict(tmp_path):
    random, data = np.random.default_rng(0), tmp_path / "data"
    for number in range(24):
        pixels = random.integers(0, 2000, (16, 16), np.int16)
        write_dicom(data / "ab"[number % 2] / f"IM{number}", pixels, PatientID=f"p{number // 3}")
    settings = {"classes": [], "data.window": [128, 256], "partition.clients": 2, "rounds": 1}
    federation = Federation(tmp_path / "run", data, "promptfl", settings).run()
    places = {
        (sample.group, site, part)
        for site, parts in federation.plan.sites.items()
        for part, samples in parts.items()
        for sample in samples
    }
    assert len(places) == 8
    api.partition(out=tmp_path / "sites", settings=settings | {"data.path": data})
    assert np.median(Image.open(next((tmp_path / "sites").rglob("*.png")))) == 255
    twins = tmp_path / "twins"
    twins.mkdir()
    shutil.copy(data / "b/IM23", twins)
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(twins / "windowed.tif")
    first, second = api.load_run(tmp_path / "run").predict([twins])
    assert first.probabilities == pytest.approx(second.probabilities, abs=1e-6)


def test_the_coordinator_needs_no_decoder_and_the_check_no_torch(pictures):
    code = "import sys, fedprompt.cli.main, fedprompt.api\n"
    code += "assert not {'PIL', 'pydicom'} & set(sys.modules)\n"
    code += "fedprompt.api.check(sys.argv[1]); assert 'torch' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code, pictures]).returncode == 0


@pytest.mark.parametrize("command", [api.simulate, api.partition])
def test_nothing_is_written_among_class_folders(pictures, command):
    with pytest.raises(api.InputError, match="inside the data"):
        command(out=pictures / "train/../out", settings={"data.path": pictures})
    assert not (pictures / "out").exists()


def test_a_terminal_may_lack_the_letters_of_a_class(tmp_path, monkeypatch):
    (write_class_folders(tmp_path, 4) / "blue").rename(tmp_path / "nævus")
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    result = fedprompt("check", tmp_path)
    assert (result.returncode, "n\\xe6vus" in result.stdout) == (0, True)


def test_prompts_never_cost_the_report(tmp_path):
    colours = dict(zip(("cat ", "dog"), COLOURS.values(), strict=False))
    data = write_class_folders(tmp_path / "data", 3, colours=colours)
    assert "cat: a photo of a cat." in fedprompt("check", data).stdout
    report = api.check(data, settings={"fedmap.codebook": tmp_path / "elsewhere.toml"})
    assert (report.images, report.prompts) == (6, {})
    assert "The prompts cannot be shown" in report.notes[-1]


class Listener(api.Observer):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


def test_check_simulate_and_site_give_the_same_notes(tmp_path):
    ends = (".png", "_mask.png")
    data = tmp_path / "data"
    write_images(data, [f"{c}/{c}{n // 2}/{n}{e}" for c in "ab" for n in range(12) for e in ends])
    notes, listener = api.check(data).notes[:2], Listener()
    assert all("--set data." in note for note in notes)
    SiteResources(DataSettings(path=str(data)), tmp_path, [], ComputeSettings(), listener)
    chosen = study("promptfl", {"data.path": data, "classes": [], "partition.clients": 2})
    assert set(notes) <= set(listener.notes) & set(assign_sites(chosen).notes)


def test_an_empty_part_is_a_refusal_everywhere(tmp_path):
    data = table(tmp_path / "data", label=["blue", "green"] * 4, patient="pppppppp")
    assert "No images are left for the validation and test parts" in api.check(data).refusal
    own = DataSettings(path=str(data))
    site = SiteResources(own, tmp_path, [], ComputeSettings(), api.Observer())
    with pytest.raises(api.InputError, match=r"data\.group_column=none"):
        site.data.parts_for("0" * 32, study("promptfl"))


@pytest.mark.parametrize(
    "columns", [{"a": "110000", "b": "101000"}, {"a": "110000", "b": "001100"}]
)
def test_findings_are_counted_and_a_site_starts_on_them(tmp_path, columns):
    data, listener = table(tmp_path / "data", **columns), Listener()
    report = api.check(data, settings={"task": "multi-label"})
    assert (report.classes, sum(report.parts.values())) == ({"a": 2, "b": 2}, 6)
    SiteResources(DataSettings(path=str(data)), tmp_path, [], ComputeSettings(), listener)
    assert "Data: 6 images in 2 classes." in listener.notes


@pytest.mark.parametrize(
    ("data", "images", "skipped"),
    [
        ("masks-beside/data", 12, 13),
        ("masks-beside/data-subfolders", 12, 12),
        ("scout-and-dose/data", 12, 12),
        ("report-dicoms/data", 12, 6),
        ("patient-folders/data", 32, 0),
        ("placeholder-patient/all.csv", 28, 0),
        ("study-rows/with_header.csv", 24, 0),
        ("odd-cells/error-label.csv", 11, 1),
        ("colour-12-bit/data", 6, 0),
        ("wide-sheet/wide.xlsx", 24, 0),
    ],
)
def test_awkward_exports(real_data, data, images, skipped):
    report = api.check(real_data("awkward-exports") / data)
    assert (report.images, len(report.skipped), report.refusal) == (images, skipped, None)
    assert "nearly blank" not in str(report.notes)
