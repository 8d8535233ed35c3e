"""Heat maps find what decides a class, and every kind of case gets its picture."""

import numpy as np
import pydicom
import pytest
from PIL import Image

from families import write_timm
from fedprompt import api
from fedprompt.client.data.images.files import PREVIEW_MARK
from fedprompt.common.errors import InputError
from hospitals import write_cases
from pictures import CLASSES
from scans import write_images, write_table
from studies import METHODS, Federation
from volumes import slide_pixels, volume, write_nifti, write_series, write_slide

SIDE, MARK = 32, 6
MARKS = {"blue": (20, 40, 255), "red": (255, 30, 20)}


def write_marked(folder, count, seed):
    """Grey noise with a small mark, whose colour is the class. Gives each mark's centre."""
    random, centres = np.random.default_rng(seed), {}
    for label, colour in MARKS.items():
        (folder / label).mkdir(parents=True)
        for number in range(count):
            pixels = random.normal(128, 12, (SIDE, SIDE, 1)).repeat(3, 2)
            row, column = random.integers(0, SIDE - MARK + 1, 2)
            pixels[row : row + MARK, column : column + MARK] = colour
            Image.fromarray(pixels.astype(np.uint8)).save(folder / label / f"{label}{number}.png")
            centres[f"{label}{number}"] = np.array([row, column]) + MARK / 2
    return centres


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("marked")
    write_marked(folder / "train", 60, seed=0)
    return folder, write_marked(folder / "new", 10, seed=1)


def model_of(out, data, method, **settings):
    run = Federation(out, data, method, {"partition.clients": 2} | settings).run()
    return api.load_run(run.folder.path).model()


def share_found(model, marked, out):
    """Of the peaks, those in a cell that touches the mark."""
    hits = []
    for row in model.predict(marked[0] / "new", heatmaps=out):
        evidence = np.load(row.heatmap.with_suffix(".npy"))
        cell = SIDE / len(evidence)
        peak = (np.array(np.unravel_index(evidence.argmax(), evidence.shape)) + 0.5) * cell
        hits.append((abs(peak - marked[1][row.heatmap.stem]) < (cell + MARK) / 2).all())
    return np.mean(hits)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("oneshot", {}),
        ("oneshot", {"oneshot.views": 8}),
        ("hybrid", {}),
        ("fedmap", {"rounds": 20, "fedmap.tsa_weight": 0}),
        ("hybrid", {"backbone.prompt_mode": "full"}),
        ("fedmap", {"rounds": 20, "fedmap.tsa_weight": 0, "backbone.prompt_mode": "pooled"}),
    ],
)
def test_the_peak_finds_the_mark(marked, tmp_path, method, settings):
    model = model_of(tmp_path / "run", marked[0] / "train", method, classes=list(MARKS), **settings)
    # A guess finds a fifth. FedMAP learns the task less well on `tiny`.
    assert share_found(model, marked, tmp_path / "maps") >= (0.6 if method == "fedmap" else 0.8)


def test_a_backbone_without_patches_is_explained_by_occlusion(marked, tmp_path):
    folder = write_timm("resnet10t", {}, tmp_path / "resnet")
    settings = {"backbone.model": f"local-dir:{folder}", "backbone.image_size": SIDE}
    model = model_of(
        tmp_path / "run", marked[0] / "train", "oneshot", classes=list(MARKS), **settings
    )
    assert share_found(model, marked, tmp_path / "maps") >= 0.7


@pytest.mark.parametrize("method", [*METHODS, "zeroshot"])
def test_every_method_gives_a_map_and_the_same_answer(pictures, tmp_path, method):
    model, image = (
        model_of(tmp_path / "run", pictures, method, rounds=1),
        pictures / "test/blue/0.png",
    )
    (row,), (plain,) = model.predict(image, heatmaps=tmp_path / "maps"), model.predict(image)
    evidence = np.load(tmp_path / "maps/0.npy")
    assert row.logits == plain.logits
    assert evidence.ndim == 2
    assert np.isfinite(evidence).all()
    assert evidence.std() > 0


@pytest.fixture(scope="module")
def model(pictures, tmp_path_factory):
    return model_of(tmp_path_factory.mktemp("model") / "run", pictures, "oneshot")


def test_a_volume_a_slide_and_a_set_of_images_each_get_one_picture(model, tmp_path):
    write_series(tmp_path / "new/P1/T1", volume())
    write_nifti(tmp_path / "new/P2.nii.gz", volume(1))
    write_slide(tmp_path / "new/P3.svs", slide_pixels())
    table = write_cases(tmp_path / "sets", {CLASSES[0]: 2}, 0)
    rows = list(model.predict([tmp_path / "new", table], heatmaps=tmp_path / "maps"))
    written = {path.name for path in (tmp_path / "maps").iterdir()} - {PREVIEW_MARK}
    assert written == {"T1.png", "P2.png", "P3.png", "P0.png", "P0.npy", "P1.png"}
    heights = {row.heatmap.stem: Image.open(row.heatmap).height for row in rows}
    assert heights["P3"] > 2 * heights["P2"]


def test_images_of_one_name_keep_their_own_maps_and_no_file_is_replaced(model, pictures, tmp_path):
    images = [
        pictures / "test/blue/0.png",
        pictures / "test/amber/0.png",
        pictures / "test/amber/1.png",
    ]
    for _ in range(2):
        rows = model.predict(images, heatmaps=tmp_path / "maps")
        assert [row.heatmap.name for row in rows] == ["blue_0.png", "amber_0.png", "1.png"]
    with pytest.raises(InputError, match="not an empty folder"):
        model.predict(images, heatmaps=pictures / "test/blue")


def test_maps_beside_the_images_are_not_read_as_images(model, pictures, tmp_path):
    (tmp_path / "a.png").write_bytes((pictures / "test/blue/0.png").read_bytes())
    for _ in range(2):
        assert len(list(model.predict(tmp_path, heatmaps=tmp_path / "maps"))) == 1


def test_only_dicom_gets_a_dicom_result_and_nothing_is_sent_without_an_address(
    model, pictures, tmp_path
):
    write_series(tmp_path / "series", volume())
    inputs = [pictures / "test/blue/0.png", tmp_path / "series"]
    with pytest.raises(InputError, match=r"1 case got no DICOM result: .*0.png \(it is not DICOM"):
        list(model.predict(inputs, dicom=tmp_path / "results"))
    for file in (results := list(tmp_path.glob("results/*.dcm"))):
        file.rename(tmp_path / "series" / file.name)
    assert (len(results), len(list(model.predict(tmp_path / "series")))) == (2, 1)
    with pytest.raises(InputError, match="--store needs"):
        model.predict(inputs, store=True)


@pytest.mark.parametrize(
    ("given", "written"),
    [
        (
            {"SpecificCharacterSet": ["", "ISO 2022 IR 87"], "PatientName": "山田^太郎"},
            {"PatientName": "山田^太郎"},
        ),
        (
            {"PatientSex": "U", "PatientBirthDate": "00000000"},
            {"PatientSex": "", "PatientBirthDate": ""},
        ),
        (
            {"StudyDate": "2024.01.01", "StudyTime": "120000.5"},
            {"StudyDate": "", "StudyTime": "120000.5"},
        ),
        ({"BurnedInAnnotation": "YES", "PatientName": "ONEWORD"}, {"BurnedInAnnotation": "YES"}),
        ({}, {"BurnedInAnnotation": None}),
    ],
)
def test_a_result_is_written_whatever_the_header_s_blemishes(model, tmp_path, given, written):
    write_series(tmp_path / "series", volume(), **given)
    list(model.predict(tmp_path / "series", dicom=tmp_path / "out"))
    capture = pydicom.dcmread(next(tmp_path.glob("out/OT.*")))
    assert {name: capture.get(name) for name in written} == written


def test_an_id_names_its_picture_whole(model, tmp_path):
    write_images(tmp_path, ["a.png", "b.png"])
    table = write_table(tmp_path, [("image", "patient"), ("a.png", "2024/001"), ("b.png", "CT.1a")])
    rows = model.predict(table, heatmaps=tmp_path / "maps", settings={"data.case": "patient"})
    assert [row.heatmap.name for row in rows] == ["2024_001.png", "CT.1a.png"]
