"""`check`, training, `evaluate` and `predict` take the same inputs and leave out the same files."""

import shutil

import numpy as np
import pytest
from PIL import Image

from fedprompt import api
from fedprompt.client.deployment.site_data import SiteData
from fedprompt.common.errors import InputError
from fedprompt.common.observer import Observer
from fedprompt.common.settings.data import DataSettings
from hospitals import write_patients
from pictures import CLASSES, write_class_folders
from scans import write_dicom, write_table
from studies import Federation, study

NOISE = np.random.default_rng(0).integers(0, 256, (32, 32), np.uint8)
AGES = ("018M", "45,5", "90+", "-1")
UNREAD = "20 of 80 images are in no subgroup by age"


class Notes(Observer):
    def __init__(self):
        self.text = ""

    def note(self, text):
        self.text += text + "\n"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export") / "data"
    return write_patients(folder, dict.fromkeys(CLASSES, 20), 0, lambda n: {"age": AGES[n % 4]})


@pytest.fixture(scope="module")
def trained(table, tmp_path_factory):
    settings = {"partition.clients": 2, "evidence.subgroups": "auto"}
    return Federation(tmp_path_factory.mktemp("runs") / "run", table, "oneshot", settings).run()


@pytest.fixture(scope="module")
def model(trained, tmp_path_factory):
    out = tmp_path_factory.mktemp("model") / "model.safetensors"
    return api.load_model(api.load_run(trained.folder.path).model().export(out))


def test_predict_leaves_out_what_check_does(model, tmp_path):
    data = write_class_folders(tmp_path / "data", 3)
    scans = sorted(data.glob("*/*"))
    for name in ("blue/0_mask.png", "green/1_Umriss.png"):
        Image.fromarray(NOISE > 99).save(data / name)
    write_dicom(data / "blue/scout.dcm", NOISE, ImageType=["A", "B", "LOCALIZER"])
    assert api.check(data).images == len(scans)
    for given in (data, sorted(data.glob("*/*"))):
        notes = Notes()
        assert [p.path for p in model.predict(given, observer=notes)] == list(map(str, scans))
        assert "3 images are not ordinary scans" in notes.text
    assert len(list(model.predict(data, settings={"data.keep_all_images": True}))) == len(scans) + 3


def test_predict_names_the_formats_that_it_cannot_read(model, table, tmp_path):
    shutil.copy(table.with_name("5000.png"), tmp_path)
    (tmp_path / "volume.nrrd").write_bytes(NOISE.tobytes())
    predictions = model.predict(tmp_path)
    assert next(predictions).path == str(tmp_path / "5000.png")
    with pytest.raises(InputError, match=r"volume.nrrd \(it is .* not read"):
        next(predictions)


def test_predict_refuses_a_folder_that_leaves_nothing_to_classify(model, tmp_path):
    write_dicom(tmp_path / "x.dcm", NOISE, Modality="SM", ImageType=["A", "B", "LABEL"])
    with pytest.raises(InputError, match="No images to classify"):
        model.predict(tmp_path)


def test_predict_takes_a_table_with_or_without_labels(model, table, tmp_path):
    assert list(model.predict(table)) == list(model.predict(table.parent))
    bare = write_table(tmp_path, [["Bild"], [5001], [5000], [5001], ["gone"]])
    settings = {"data.image_column": "Bild", "data.image_folder": str(table.parent)}
    predictions = model.predict(bare, settings=settings)
    assert [next(predictions).path[-8:] for _ in range(2)] == ["5001.png", "5000.png"]
    with pytest.raises(InputError, match="row 5 is missing"):
        next(predictions)
    with pytest.raises(InputError, match="is fixed by the model"):
        model.predict(table, settings={"rounds": 2})


def test_ages_that_cannot_be_read_are_told_by_every_command(trained, model, table, tmp_path):
    evaluated, at_site = Notes(), Notes()
    scores = model.evaluate(table, observer=evaluated).scores
    assert [group["images"] for group in scores["subgroups"].values()] == [20, 20, 20]
    site = SiteData(DataSettings(path=str(table)), tmp_path, at_site)
    site.parts_for("0" * 32, study("oneshot", {"evidence.subgroups": ["age"]}))
    for notes in (evaluated.text, at_site.text, api.check(table).notes, trained.plan.info.notes):
        assert UNREAD in str(notes)
        assert "-1" in str(notes)
