"""Inputs that are easy to misread: each gives the right value, or a message with the cause."""

import numpy as np
import pytest
from PIL import Image
from pydicom import uid

from fedprompt.client.data.checking import why_unusable
from fedprompt.client.data.labels import UnknownClassError
from fedprompt.common.errors import InputError
from fedprompt.common.language.names import closest_class
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.statistics.evidence.subgroups import parse_subgroups, ungrouped_notes
from layouts import read, table
from scans import item, read_image, write_dicom, write_images, write_table

NOISE = np.random.default_rng(0).integers(0, 256, (8, 8), np.uint8)
SCANS = [f"{label}/{n}.png" for label in "ab" for n in range(10)]


def refusal(dataset, **settings):
    return why_unusable(dataset, DataSettings(**settings))


def write_other_format(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    kinds = {".pgm": "PPM", ".gif": "GIF", "": "PPM"}
    if path.suffix in kinds:
        Image.fromarray(NOISE).save(path, kinds[path.suffix])
    else:
        path.write_bytes(b"\x1f\x8b" + NOISE.tobytes())


@pytest.mark.parametrize("suffix", [".pgm", ".gif", ".nrrd", ".MHA", ".czi", ".heic", ""])
def test_a_format_that_is_not_read_counts_as_skipped(tmp_path, suffix):
    write_images(tmp_path, SCANS)
    for n in range(5):
        write_other_format(tmp_path / f"a/other{n}{suffix}")
    dataset = read(tmp_path)
    assert refusal(dataset).startswith("5 of 25 images cannot be read")
    assert all(suffix.lower() in entry.reason for entry in dataset.skipped)
    assert refusal(dataset, max_skipped_share=0.2) is None


def test_a_converted_file_beside_its_copy_is_no_loss(tmp_path):
    data = table(tmp_path, image=["1.png", "2.png"], label="ab")
    write_other_format(tmp_path / "1.gif")
    write_table(tmp_path, [["image", "label"], [1, "a"], [2, "b"]])
    assert [sample.name for sample in read(data).samples] == ["1.png", "2.png"]
    write_images(tmp_path / "folders", ["a/1.png", "b/1.png"])
    write_other_format(tmp_path / "folders/a/1.nrrd")
    write_other_format(tmp_path / "folders/a/1.nii.gz")  # `read` takes no volumes, as in 0.2.0.
    assert refusal(read(tmp_path / "folders")) is None


@pytest.mark.parametrize("name", ["x.pgm", "x.png", "x.npy", "scout.dcm"])
def test_a_class_that_is_lost_whole_is_refused(tmp_path, name):
    write_images(tmp_path, SCANS)
    write_other_format(tmp_path / "normal" / name)
    if name == "scout.dcm":
        write_dicom(tmp_path / "normal" / name, NOISE, ImageType=["A", "B", "LOCALIZER"])
    assert "left of the class 'normal'" in refusal(read(tmp_path), max_skipped_share=1)
    assert refusal(read(tmp_path, aliases="normal=a")) is None
    assert refusal(read(tmp_path, ["a", "b"], unknown_labels="skip")) is None


def test_a_class_whose_files_are_missing_is_lost_but_a_total_is_no_class(tmp_path):
    write_images(tmp_path, SCANS)
    rows = [["image", "label"], *([name, name[0]] for name in SCANS)]
    assert refusal(read(write_table(tmp_path, [*rows, ["Total", 20]]))) is None
    assert "class 'c'" in refusal(read(write_table(tmp_path, [*rows, ["x", "c"], ["y", "c"]])))


@pytest.mark.parametrize("cell", ["s{n}", "s{n}.nii.gz", "scans/s{n}"])
def test_a_table_of_nifti_files_says_that_they_are_not_read(tmp_path, cell):
    for n in range(2):
        write_other_format(tmp_path / f"scans/s{n}.nii.gz")
    rows = [["image", "label"], *([cell.format(n=n), "ab"[n]] for n in range(2))]
    assert "NIfTI" in refusal(read(write_table(tmp_path, rows)))


def test_dropped_pages_and_frames_and_burned_in_text_are_counted(tmp_path):
    write_images(tmp_path, SCANS)
    pages = [Image.fromarray(np.roll(NOISE, n)) for n in range(3)]
    for name in ("p.tif", "p.png", "p.webp"):
        pages[0].save(tmp_path / "a" / name, save_all=True, append_images=pages[1:])
    write_dicom(tmp_path / "b/cine", np.stack(pages), BurnedInAnnotation="YES")
    write_dicom(tmp_path / "b/still", NOISE.T, BurnedInAnnotation="NO")
    frames, text = read(tmp_path).notes
    assert frames.startswith("4 files have several pages or frames")
    assert text.startswith("1 DICOM files have Burned In Annotation")


@pytest.mark.parametrize("kind", ["VOLUME", "LABEL", "OVERVIEW", "THUMBNAIL"])
def test_no_part_of_a_dicom_slide_passes_as_a_scan(tmp_path, kind):
    tags = {"SOPClassUID": uid.VLWholeSlideMicroscopyImageStorage}
    write_dicom(tmp_path / "a/x", np.stack([NOISE] * 4), ImageType=["A", "B", kind], **tags)
    dataset = read(tmp_path, keep_all_images=True)
    (entry,) = dataset.skipped
    assert (dataset.samples, entry.is_fault) == ([], kind == "VOLUME")
    assert ("whole-slide" if entry.is_fault else kind) in entry.reason


def test_the_label_image_of_an_mr_series_is_a_scan(tmp_path):
    write_dicom(tmp_path / "a/x", NOISE, Modality="MR", ImageType=["A", "B", "ASL", "LABEL"])
    assert len(read(tmp_path).samples) == 1


@pytest.mark.parametrize(
    "tags",
    [
        {"PresentationIntentType": "FOR PROCESSING"},
        {"SOPClassUID": uid.DigitalMammographyXRayImageStorageForProcessing},
    ],
)
def test_raw_radiographs_are_left_out_or_else_named(tmp_path, tags):
    write_dicom(tmp_path / "a/raw", NOISE, **tags)
    assert "FOR PROCESSING" in read(tmp_path).notes[0]
    write_dicom(tmp_path / "a/shown", NOISE.T, PresentationIntentType="FOR PRESENTATION")
    assert [sample.name for sample in read(tmp_path).samples] == ["a/shown"]


@pytest.mark.parametrize(
    "kind", [uid.XRayAngiographicImageStorage, uid.XRayRadiofluoroscopicImageStorage]
)
def test_angiograms_are_shown_without_their_modality_lut(tmp_path, kind):
    lookup = item(LUTDescriptor=[256, 0, 16], LUTData=(np.arange(256, dtype="<u2") ** 2).tobytes())
    path = write_dicom(tmp_path / "x", NOISE, SOPClassUID=kind, ModalityLUTSequence=lookup)
    np.testing.assert_array_equal(np.asarray(read_image(path))[..., 0], NOISE)


def write_npz(folder, labels):
    images = np.zeros((len(labels), 4, 4), np.uint8)
    np.savez(folder / "x.npz", train_images=images, train_labels=labels)
    return folder / "x.npz"


@pytest.mark.parametrize("labels", [range(11), [2, 10]])
@pytest.mark.parametrize("form", ["{}", "{:02}"])
def test_an_npz_label_is_the_class_of_that_number(tmp_path, labels, form):
    classes = [form.format(int(name)) for name in sorted(map(str, range(11)))]
    dataset = read(write_npz(tmp_path, list(labels)), classes)
    assert [sample.label for sample in dataset.samples] == list(map(form.format, labels))


def test_npz_labels_are_never_shifted_onto_other_numbers(tmp_path):
    with pytest.raises(UnknownClassError, match="the class '0'"):
        read(write_npz(tmp_path, [0, 1, 2]), ["1", "2", "3"])


def test_the_order_of_unnamed_npz_labels_is_told_and_can_be_set(tmp_path):
    data, classes = write_npz(tmp_path, [0, 1, 2]), ["benign", "malignant", "normal"]
    assert "0 is 'benign', 1 is 'malignant', 2 is 'normal'" in read(data, classes).notes[0]
    named = read(data, classes, aliases="0=malignant,1=normal,2=benign")
    assert [sample.label for sample in named.samples] == ["malignant", "normal", "benign"]


def test_all_wrong_labels_are_named_at_once(tmp_path):
    data = table(tmp_path, label=["Pleural Effusion", "Edema", "Lesion", "Hernia"])
    with pytest.raises(UnknownClassError) as caught:
        read(data, ["Edema", "Effusion", "Lung Lesion"])
    assert "classes 'Hernia', 'Lesion', 'Pleural Effusion', which" in str(caught.value)
    assert "mean 'Lung Lesion' for 'Lesion', 'Effusion' for 'Pleural Effusion'?" in str(
        caught.value
    )


@pytest.mark.parametrize(
    "pair",
    [
        ("Lesion", "Effusion"),
        ("abnormal", "normal"),
        ("non-melanoma", "melanoma"),
        ("no tumor", "tumor"),
        ("grade 3", "grade 2"),
        ("stage III", "stage II"),
        ("hypodense", "hyperdense"),
        ("HER2+", "HER2-"),
    ],
)
def test_a_name_of_another_meaning_is_not_suggested(pair):
    assert closest_class(pair[0], pair[1:]) is closest_class(pair[1], pair[:1]) is None


@pytest.mark.parametrize(
    "form", ["TCGA_CS_{:04}_1996", "patient{}", "P{:03}", "400{:03}", "x{:07x}"]
)
def test_patient_folders_are_no_classes(tmp_path, form):
    write_images(tmp_path, [f"{form.format(n)}/1.png" for n in range(30)])
    with pytest.raises(InputError, match=r"30 folders .* named like patients"):
        read(tmp_path)
    assert len(read(tmp_path, label_column="folder:1").classes) == 30


@pytest.mark.parametrize("form", ["{n}", "class_{n}", "kind {n}", "n0144{n:04}", "{n:03}.{word}"])
def test_numbered_classes_stay_classes(tmp_path, form):
    folders = [form.format(n=n, word=chr(97 + n) + "ing") for n in range(25)]
    write_images(tmp_path, [f"{folder}/1.png" for folder in folders])
    assert len(read(tmp_path).classes) == 25


def test_a_decimal_comma_gives_the_same_class(tmp_path):
    data = table(tmp_path, label=["0", "0,5", "0.5", "0.50", "0.5", "1", "1.0"])
    assert read(data).classes == ("0", "0.5", "1")
    assert read(data, ["0", "0,5", "1"]).samples[2].label == "0,5"


def test_a_finding_that_no_row_names_is_not_known(tmp_path):
    data = table(tmp_path, label=["No Finding", "Edema", "Edema|Effusion"])
    dataset = read(data, ["Edema", "Effusion", "Lung Lesion"], multi_label=True)
    assert {sample.unknown for sample in dataset.samples} == {("Lung Lesion",)}
    assert "not known: Lung Lesion" in str(dataset.notes)


@pytest.mark.parametrize(
    ("first", "settings", "message"),
    [
        ("100 i0.jpg benign", {}, "no header and no separators"),
        ("100 i0.jpg benign", {"image_column": "i0.jpg"}, "no header and no separators"),
        ("patient image label", {}, "has no separators"),
    ],
)
def test_a_list_with_spaces_is_told_what_it_lacks(tmp_path, first, settings, message):
    (tmp_path / "train.txt").write_text(f"{first}\n101 i1.jpg malignant\n")
    with pytest.raises(InputError, match=message):
        read(tmp_path / "train.txt", **settings)


@pytest.mark.parametrize(
    ("group", "cells"),
    [
        (0, "018M|003W|010D|025Y|0|<1|<40|<=39|30-39|[30-40)|18 months|30s|39,9|6 Monate"),
        (1, "40|45,5|45 yrs|45 years old|45 Jahre|40-59|50 to 54|540M|50's"),
        (2, "90+|>89|> 89|>=90|≥90|>59|70-79|70\N{EN DASH}79|90+ years|90Y+|060Y"),
        (None, "-1|999|000Y|unknown||35-44|50+|<65|79-70|1970-01-01|45 kg|1e400"),
    ],
)
def test_an_age_is_in_its_group_or_else_named(group, cells):
    groups = parse_subgroups(["age"])
    for cell in cells.split("|"):
        trait = {"age": cell}.get
        assert [n for n in range(3) if groups[n].holds(trait)] == [group] * (group is not None), (
            cell
        )
        assert len(ungrouped_notes(groups, [trait])) == (group is None)


@pytest.mark.parametrize(
    ("cells", "female", "male", "note"),
    [
        (["weiblich", "Männlich", "F", "m."], 2, 2, None),
        (["Femme", "homme", "女", "男"], 2, 2, None),
        (["1", "2", "2", "F"], 1, 0, "3 of 4 images are in no subgroup by sex"),
        (["H", "M", "M", ""], 0, 0, "'M (male or mujer)' (2), 'H' (1), blank (1)"),
    ],
)
def test_a_sex_is_in_its_group_or_else_named(tmp_path, cells, female, male, note):
    traits = [s.trait for s in read(table(tmp_path, label="abab", sex=cells)).samples]
    groups = parse_subgroups(["sex"])
    assert [sum(map(group.holds, traits)) for group in groups] == [female, male]
    assert [note in each for each in ungrouped_notes(groups, traits)] == [True] * bool(note)
