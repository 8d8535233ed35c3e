"""Exports as archives and converters write them: kinds of series are never pooled in silence."""

import nibabel
import numpy as np
import pytest

from fedprompt.client.data.checking import why_unusable
from fedprompt.common.settings.data import DataSettings
from scans import read_cases, write_dicom, write_images, write_table
from volumes import slide_pixels, volume, write_nifti, write_series, write_slide

PATIENTS = (1, 2, 3)
KINDS = ("T1", "T2")


def table(root):
    return write_table(root, [("patient", "label"), *((f"P{p}", "ab"[p % 2]) for p in PATIENTS)])


def sizes(data, **settings):
    dataset, cases = read_cases(data, **settings)
    assert why_unusable(dataset, DataSettings()) is None
    return [len(case.images) for case in cases.values()]


@pytest.mark.parametrize(
    ("form", "choice"),
    [
        ("P{p}/{kind}", "T2"),
        ("P{p}_000{n}.nii.gz", "0001"),
        ("P{p}/{kind}/image.nii.gz", "T2"),
        ("{kind}/P{p}.nii.gz", "T2"),
        ("P{p}_{kind}_2019010112000{p}_{n}.nii.gz", "T2"),
    ],
)
def test_without_a_description_the_path_tells_the_kind(tmp_path, form, choice):
    for p in PATIENTS:
        for n, kind in enumerate(KINDS):
            path = tmp_path / form.format(p=p, n=n, kind=kind)
            (write_nifti if path.suffix else write_series)(path, volume(2 * p + n))
    assert "3 patients have several kinds" in read_cases(table(tmp_path))[0].question
    assert sizes(table(tmp_path), series=choice) == [6] * 3


def test_a_series_that_was_not_chosen_is_no_fault_and_no_part_of_a_case(tmp_path):
    for p in PATIENTS:
        write_series(tmp_path / f"P{p}/a", volume(p), SeriesDescription="T2")
        for b in (0, 1):
            own = {"SeriesDescription": "DWI", "SeriesInstanceUID": f"1.2.3.{p}"}
            write_series(tmp_path / f"P{p}/b", volume(10 * p + b), prefix=f"b{b}", **own)
        write_dicom(tmp_path / f"P{p}/mip.dcm", volume(50 + p)[0], SeriesDescription="MIP")
        several = np.stack([volume(60 + p)] * 3, -1)
        nibabel.save(nibabel.Nifti1Image(several, np.eye(4)), tmp_path / f"P{p}_dwi.nii.gz")
    assert sizes(table(tmp_path), series="T2") == [6] * 3


def test_the_choice_holds_for_a_table_of_slices(tmp_path):
    rows = [("image", "patient", "label")]
    for p in PATIENTS:
        for n, kind in enumerate(KINDS):
            paths = write_series(tmp_path / f"P{p}/{n}", volume(2 * p + n), SeriesDescription=kind)
            rows += [(path.relative_to(tmp_path), f"P{p}", "ab"[p % 2]) for path in paths]
    data = write_table(tmp_path, rows)
    assert read_cases(data, case="patient")[0].question
    assert sizes(data, case="patient", series="T2") == [6] * 3


def test_notes_name_kinds_that_differ_between_patients_and_visits_that_are_pooled(tmp_path):
    for number, folder in enumerate(("P1/2019", "P1/2021", "P2", "P3")):
        write_series(tmp_path / folder, volume(number), SeriesDescription=KINDS[number > 2])
    notes = " ".join(read_cases(table(tmp_path))[0].notes)
    assert "'MR: T1' (2), 'MR: T2' (1)" in notes
    assert "1 cases have several volumes, which are combined into one prediction: P1" in notes


def test_a_row_that_holds_several_dicom_patients_is_no_case(tmp_path):
    for number, folder in enumerate(("P1/a", "P1/b", "P2", "P3")):
        write_series(tmp_path / folder, volume(number), SeriesDescription="T2", PatientID=folder)
    dataset, cases = read_cases(table(tmp_path))
    assert list(cases) == ["P2", "P3"]
    assert "several DICOM Patient IDs" in dataset.skipped[0].reason


def test_an_archive_s_lock_file_costs_no_volume(tmp_path):
    for p in PATIENTS:
        for path in write_series(tmp_path / f"P{p}", volume(p)):
            path.rename(path.with_suffix(""))
        (tmp_path / f"P{p}/LOCKFILE").touch()
    (tmp_path / "P3/IM2").write_bytes(b"")
    assert list(read_cases(table(tmp_path))[1]) == ["P1", "P2"]


def test_photographs_of_a_slide_beside_it_are_not_its_tiles(tmp_path):
    for p in PATIENTS:
        write_slide(tmp_path / f"P{p}.svs", slide_pixels(seed=p))
        write_images(tmp_path, [f"P{p}_{name}.jpg" for name in ("macro", "overview", "label")], p)
    assert [len(case.files) for case in read_cases(table(tmp_path))[1].values()] == [1] * 3
