"""A volume is one case, whose slices do not depend on how it was stored."""

from itertools import permutations

import nibabel
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedprompt.client.data.cases import spread_evenly
from fedprompt.client.data.checking import why_unusable
from fedprompt.common.settings.data import DataSettings
from scans import read_cases, seen_of, write_dicom, write_table
from volumes import CORONAL, SAGITTAL, volume, write_frames, write_nifti, write_series


def only_case(root, **settings):
    (case,) = read_cases(root, **settings)[1].values()
    return case


def reasons(dataset):
    return {entry.file: entry.reason for entry in dataset.skipped}


@pytest.mark.parametrize("spacing", [(3.0, 0.8, 0.6), (1.0, 1.0, 1.0), (0.7, 0.7, 4.0)])
@pytest.mark.parametrize("window", [None, (200, 300)])
def test_three_forms_in_every_orientation_give_the_same_slices(tmp_path, spacing, window):
    values = volume(shape=(12, 14, 10))
    for number, axes in enumerate(permutations(range(3))):
        stored = (values, spacing, axes, [axis for axis in range(3) if (number + 1) >> axis & 1])
        write_series(tmp_path / f"a/series{number}", *stored)
        write_frames(tmp_path / f"a/frames{number}.dcm", *stored)
        write_nifti(tmp_path / f"a/volume{number}.nii.gz", *stored)
    first, *others = map(seen_of, read_cases(tmp_path, case_images=5, window=window)[1].values())
    assert len(others) == 17 and len(first) == 5 and first.std() > 20
    for other in others:
        np.testing.assert_array_equal(other, first)


@pytest.mark.parametrize(
    ("spacing", "axes", "cut"),
    [
        ((1, 1, 1), SAGITTAL, lambda values: values),
        ((1, 3, 1), CORONAL, lambda values: values.transpose(1, 0, 2)[:, ::-1]),
        ((1, 1, 3), SAGITTAL, lambda values: values.transpose(2, 0, 1)[:, ::-1]),
    ],
)
def test_slices_are_shown_as_radiologists_see_them(tmp_path, spacing, axes, cut):
    values = volume(shape=(8, 8, 8))
    write_series(tmp_path / "a/s", values, spacing, axes, flips=(0, 2))
    shown = seen_of(only_case(tmp_path, window=(200, 401)))[..., 0]
    np.testing.assert_allclose(shown, ((cut(values) - 199.5) / 400 + 0.5) * 255, atol=0.51)


def test_a_volume_has_one_scale_of_greys_and_square_pixels(tmp_path):
    values = np.arange(1, 7, dtype=np.int16)[:, None, None] * np.full((6, 10, 10), 100, np.int16)
    write_series(tmp_path / "a/s", values, (5, 2, 1))
    shown = seen_of(only_case(tmp_path))[..., 0]
    assert shown[:, 10, 10].tolist() == [0, 51, 102, 153, 204, 255]
    assert shown.shape == (6, 20, 20) and (shown[-1] > 0).sum(1).tolist() == [10] * 20


def edit(path, **tags):
    file = pydicom.dcmread(path)
    file.update(tags)
    file.save_as(path)


def cut_short(path, kept):
    path.write_bytes(path.read_bytes()[:kept])


def resize(path):
    file = pydicom.dcmread(path)
    file.set_pixel_data(np.ones((9, 9), np.int16), "MONOCHROME2", 16)
    file.save_as(path)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda paths: paths[2].unlink(), "a slice is missing between the positions 3 and 9 mm"),
        (lambda paths: resize(paths[1]), "mixed sizes, 20 x 24 and 9 x 9 pixels"),
        (lambda paths: cut_short(paths[-1], -100), "cannot be read"),
        (lambda paths: cut_short(paths[0], 140), "cannot be read"),
        (lambda paths: cut_short(paths[0], 0), "cannot be read: it is empty"),
        (lambda paths: edit(paths[1], ImagePositionPatient=[0, 0, 0]), "at one position"),
        (lambda paths: edit(paths[1], ImageOrientationPatient=[0, 1, 0, 0, 0, 1]), "orientations"),
    ],
)
def test_a_series_that_is_not_whole_is_skipped_by_name(tmp_path, damage, cause):
    write_series(tmp_path / "a/good", volume(0))
    damage(write_series(tmp_path / "a/bad", volume(1)))
    dataset, cases = read_cases(tmp_path)
    assert list(cases) == ["a/good"] and list(reasons(dataset)) == ["a/bad"]
    assert cause in reasons(dataset)["a/bad"]
    assert "a/bad" in why_unusable(dataset, DataSettings())


def test_files_that_are_cut_or_hold_several_volumes_are_skipped_by_name(tmp_path):
    write_nifti(tmp_path / "a/good.nii", volume())
    for path in ("a/cut.nii", "a/cut2.nii.gz"):
        cut_short(write_nifti(tmp_path / path, volume(1)), -300)
    cut_short(write_frames(tmp_path / "a/cut.dcm", volume(2)), -300)
    film = nibabel.Nifti1Image(np.ones((4, 4, 4, 3), np.int16), np.eye(4))
    nibabel.save(film, tmp_path / "a/film.nii")
    dataset, cases = read_cases(tmp_path)
    found = reasons(dataset)
    assert list(cases) == ["a/good.nii"] and len(found) == 4
    assert "cut short" in found["a/cut.nii"] and "cut short" in found["a/cut2.nii.gz"]
    assert "cut short" in found["a/cut.dcm"] and "3 volumes" in found["a/film.nii"]


def test_a_change_of_spacing_and_a_slice_exported_twice_are_no_fault(tmp_path):
    paths = write_series(tmp_path / "a/s", volume(shape=(7, 8, 8)))
    for path, height in zip(paths, (0, 2.5, 5, 7.5, 10, 15, 20), strict=True):
        edit(path, ImagePositionPatient=[0, 0, height])
    (tmp_path / "a/s/copy.dcm").write_bytes(paths[3].read_bytes())
    assert len(only_case(tmp_path).images) == 7


def test_series_in_one_folder_go_by_their_uid_and_radiographs_stay_apart(tmp_path):
    uids = [
        pydicom.dcmread(write_series(tmp_path / "a", volume(n), prefix=str(n))[0]).SeriesInstanceUID
        for n in range(2)
    ]
    for view in (1, 2):
        write_dicom(tmp_path / f"b/{view}.dcm", volume(view)[0], SeriesInstanceUID="1.2.3")
    assert list(read_cases(tmp_path)[1]) == [*uids, "b/1.dcm", "b/2.dcm"]
    assert list(read_cases(tmp_path, case="series")[1]) == [*uids, "b"]
    assert len(read_cases(tmp_path, case="file")[1]) == 14


def test_a_table_that_labels_single_slices_keeps_them_cases(tmp_path):
    names = [p.relative_to(tmp_path).as_posix() for p in write_series(tmp_path / "s", volume())]
    table = write_table(tmp_path, [("image", "label"), *((name, "a") for name in names)])
    assert sorted(read_cases(table)[1]) == sorted(names)
    assert list(read_cases(table, case="series")[1]) == ["s"]


def test_a_study_of_an_earlier_release_reads_slices_as_it_did(tmp_path):
    write_series(tmp_path / "a/s", volume())
    write_frames(tmp_path / "a/frames.dcm", volume(1))
    write_nifti(tmp_path / "a/v.nii", volume(2))
    dataset, cases = read_cases(tmp_path, case=None)
    assert len(cases) == 7 and not any(case.images for case in cases.values())
    assert "data.case=auto" in reasons(dataset)["a/v.nii"]


def write_two_kinds(root, form):
    for number, patient in enumerate(("P01", "P02", "P03")):
        for shift, kind in enumerate(("t1", "t2", "t1ce")):
            values = volume(3 * number + shift)
            if form == "nifti":
                write_nifti(root / f"{patient}/{patient}_{kind}.nii.gz", values)
            else:
                write_series(root / f"{patient}/{shift}", values, SeriesDescription=f"Ax {kind}")
    return write_table(root, [("patient", "label"), ("P01", "a"), ("P02", "b"), ("P03", "a")])


@pytest.mark.parametrize("form", ["dicom", "nifti"])
def test_several_kinds_of_series_are_listed_and_never_pooled_in_silence(tmp_path, form):
    table = write_two_kinds(tmp_path, form)
    question = read_cases(table)[0].question.lower()
    assert all(f"{kind}' (3)" in question for kind in ("t1", "t2", "t1ce"))
    for chosen, slices in (("T1", 6), (["t1", "t2"], 12), ("all", 18)):
        dataset, cases = read_cases(table, series=chosen)
        assert why_unusable(dataset, DataSettings()) is None
        assert [len(case.images) for case in cases.values()] == [slices] * 3
    assert "No series matches" in read_cases(table, series="flair")[0].question


def test_kinds_are_found_in_class_folders_but_people_s_names_are_none(tmp_path):
    for number, name in enumerate(("smith", "jones", "meyer")):
        write_nifti(tmp_path / f"named/a/{name}.nii", volume(number))
        for shift, kind in enumerate(("t1", "t2")):
            write_nifti(tmp_path / f"kinds/a/s{number}_{kind}.nii", volume(2 * number + shift))
    assert read_cases(tmp_path / "named")[0].question is None
    assert "'t1' (3), 't2' (3)" in read_cases(tmp_path / "kinds")[0].question


@given(st.integers(1, 5000), st.integers(1, 256))
def test_the_cap_takes_one_image_of_each_equal_run(count, most):
    chosen = spread_evenly(count, most)
    assert chosen == sorted({*chosen}) == spread_evenly(count, most)
    assert len(chosen) == min(count, most) and 0 <= chosen[0] <= chosen[-1] < count
    assert np.diff([-1, *chosen, count]).max() <= 2 * -(-count // most)


def test_real_volumes_and_slides_are_one_case_each(real_data):
    dataset, cases = read_cases(real_data("volumes-and-slides"))
    assert len(cases) == 16 and not dataset.skipped
    assert all(seen_of(case).std() > 1 for case in cases.values())
