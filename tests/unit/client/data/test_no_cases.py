import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from fedprompt.client.data.checking import why_unusable
from fedprompt.common.errors import InputError
from fedprompt.common.settings.data import DataSettings
from layouts import advised, read, table
from scans import dicom, write_dicom, write_images

NOISE = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)


def names(form):
    return [form.format(c=label, n=n) for label in "ab" for n in range(3)]


@pytest.mark.parametrize(
    ("scan", "other"),
    [
        ("{c}/x ({n}).png", "{c}/x ({n})_mask_1.png"),
        ("{c}/ISIC_{n}.jpg", "{c}/ISIC_{n}_segmentation.png"),
        ("{c}/img_{n}.png", "{c}/seg_{n}.png"),
        ("{c}/{n}.png", "{c}/{n}-Overlay.png"),
        ("{c}/seg_study/x{n}.png", "{c}/seg_study/x{n}lesionMask.png"),
        ("{c}/images/{n}.png", "{c}/labels/{n}.png"),
        ("{c}/{n}.png", "{c}/masks/m{n}.png"),
        ("images/{c}/{n}.png", "ground_truth/{c}/{n}.png"),
        ("train/{c}/{n}.png", "train/{c}_masks/{n}.png"),
    ],
)
def test_masks_are_left_out_until_the_setting_takes_them_back(tmp_path, scan, other):
    write_images(tmp_path, names(scan) + names(other))
    dataset = read(tmp_path)
    assert ([s.name for s in dataset.samples], dataset.classes) == (names(scan), ("a", "b"))
    assert [(e.file, e.is_fault) for e in dataset.skipped] == [(n, False) for n in names(other)]
    assert len(read(tmp_path, **advised(dataset, "not ordinary scans")).samples) == 12


def test_a_mask_of_any_name_is_told_by_its_few_colours(tmp_path):
    write_images(tmp_path, names("{c}/{n}.png"))
    (tmp_path / "a/Masken").mkdir()
    for name in ("a/1_Umriss.png", "a/1_2.png", "a/Masken/2.png"):
        Image.fromarray(NOISE > 99).save(tmp_path / name)
    dataset = read(tmp_path)
    assert [entry.file for entry in dataset.skipped] == ["a/1_Umriss.png", "a/Masken/2.png"]
    assert "1 images are nearly blank or saturated: a/1_2.png" in str(dataset.notes)


@pytest.mark.parametrize("classes", [("mask", "no_mask"), ("with mask", "bare"), ("seg", "band")])
def test_a_class_may_be_called_mask(tmp_path, classes):
    write_images(tmp_path, [f"{label}/{n}.png" for label in classes for n in range(3)])
    dataset = read(tmp_path)
    assert (len(dataset.samples), dataset.notes) == (6, [])


def test_a_table_may_list_masks_too(tmp_path):
    dataset = read(table(tmp_path, image=["1.png", "1_mask.png", "2.png"], label="aab"))
    assert [sample.name for sample in dataset.samples] == ["1.png", "2.png"]


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"ImageType": ["ORIGINAL", "PRIMARY", "LOCALIZER"]}, "LOCALIZER"),
        ({"ImageType": ["DERIVED", "SECONDARY", "SCREEN SAVE"]}, "SCREEN SAVE"),
        ({"ImageType": ["DERIVED", "SECONDARY", "OTHER", "CT_SOM5 PROT"]}, "PROT"),
        ({"SeriesDescription": "AAHead_Scout"}, "AAHead_Scout"),
        ({"Modality": "SEG"}, "SEG"),
    ],
)
def test_localizers_and_screens_are_left_out_unless_they_are_all_there_is(tmp_path, tags, reason):
    write_dicom(tmp_path / "a/IM0", NOISE, **tags)
    assert len(read(tmp_path).samples) == 1
    write_dicom(tmp_path / "a/IM1", NOISE.T, SeriesDescription="low dose", ImageType=["PROTON"])
    dataset = read(tmp_path)
    assert [sample.name for sample in dataset.samples] == ["a/IM1"]
    assert reason in dataset.skipped[0].reason
    assert len(read(tmp_path, keep_all_images=True).samples) == 2


@pytest.mark.parametrize("kind", [uid.BasicTextSRStorage, uid.EncapsulatedPDFStorage])
def test_a_report_is_no_damage(tmp_path, kind):
    write_dicom(tmp_path / "a/IM0", NOISE)
    report = dicom(NOISE, SOPClassUID=kind)
    del report[0x00280000:]
    report.save_as(tmp_path / "a/SR0", enforce_file_format=True)
    dataset = read(tmp_path)
    assert "DICOM report" in dataset.skipped[0].reason
    assert why_unusable(dataset, DataSettings()) is None


def test_faint_images_are_counted_whatever_the_cause(tmp_path):
    write_dicom(tmp_path / "a/dark", NOISE // 32)
    write_dicom(tmp_path / "a/hard", NOISE, WindowCenter=99.5, WindowWidth=1)
    write_dicom(tmp_path / "a/sparse", np.pad(NOISE, 30))
    (note,) = read(tmp_path).notes
    assert note.startswith("2 images are nearly blank or saturated: a/dark, a/hard.")
    assert "data.window" in note


def test_very_deep_folders_are_refused(tmp_path):
    write_images(tmp_path, ["a/" * 101 + "1.png"])
    with pytest.raises(InputError, match="over 100 deep"):
        read(tmp_path)


@pytest.mark.parametrize(
    "other", ["masks/{c}{n}_mask.png", "{c}/1st_manual/q{n}.png", "{c}/lbl_{c}{n}.png"]
)
def test_a_kind_of_image_that_has_no_tones_is_a_mask_by_any_name(tmp_path, other):
    random = np.random.default_rng(0)
    for name in names("{c}/{n}.png") + names(other):
        pixels = random.integers(0, 256, (32, 32), np.uint8)
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels > 99 if name in names(other) else pixels).save(tmp_path / name)
    dataset = read(tmp_path)
    assert ([s.name for s in dataset.samples], dataset.classes) == (
        names("{c}/{n}.png"),
        ("a", "b"),
    )
