"""A slide is one case of tissue tiles, of one size in microns."""

import sys

import numpy as np
import pytest
import tifffile

from scans import read_cases, seen_of
from volumes import slide_pixels, write_dicom_slide, write_slide


def write_three_forms(root, pixels, microns=0.5):
    for name in ("aperio.svs", "pyramid.tif"):
        write_slide(root / name, pixels, microns)
    write_dicom_slide(root / "dicom", pixels, microns)


def test_three_forms_give_the_same_tiles_of_tissue_and_never_the_label(tmp_path):
    write_three_forms(tmp_path / "a", pixels := slide_pixels())
    dataset, cases = read_cases(tmp_path, tile_microns=128)
    assert list(cases) == ["a/aperio.svs", "a/pyramid.tif", "a/dicom/base.dcm"]
    assert not any(entry.is_fault for entry in dataset.skipped)
    tissue = pixels[:512, :512].reshape(2, 256, 2, 256, 3).swapaxes(1, 2).reshape(4, 256, 256, 3)
    for case in cases.values():
        np.testing.assert_array_equal(seen_of(case), tissue)


@pytest.mark.parametrize(("microns", "tiles", "stripes"), [(0.5, 16, 4), (0.25, 4, 8)])
def test_a_tile_has_its_size_in_microns_whatever_the_scanner(tmp_path, microns, tiles, stripes):
    write_slide(tmp_path / "a/s.svs", slide_pixels(), microns)
    seen = seen_of(read_cases(tmp_path, tile_microns=64)[1]["a/s.svs"])
    is_dark = seen[0].mean((0, 2)) < seen[0].mean()
    assert len(seen) == tiles and (np.diff(is_dark.astype(int)) == -1).sum() == stripes


def test_the_cap_spreads_over_the_tissue(tmp_path):
    write_slide(tmp_path / "a/s.tif", slide_pixels())
    case = read_cases(tmp_path, tile_microns=32, case_images=8)[1]["a/s.tif"]
    places = case.source.slide("a/s.tif").places[[int(image.name) for image in case.images]]
    assert places[:, 0].tolist() == list(range(8)) and len({*places[:, 1]}) > 3


def test_slides_that_cannot_be_used_are_skipped_with_the_cause(tmp_path):
    write_slide(tmp_path / "a/good.svs", slide_pixels())
    write_slide(tmp_path / "a/glass.svs", np.full((1024, 1024, 3), 245, np.uint8))
    write_slide(tmp_path / "a/unscaled.tif", slide_pixels(seed=1), microns=None)
    cut = write_slide(tmp_path / "a/cut.svs", slide_pixels(seed=2))
    cut.write_bytes(cut.read_bytes()[:200_000])
    found = {entry.file: entry.reason for entry in read_cases(tmp_path)[0].skipped}
    assert found.keys() == {"a/glass.svs", "a/unscaled.tif", "a/cut.svs"}
    assert "no tissue" in found["a/glass.svs"] and "cut short" in found["a/cut.svs"]
    assert "data.pixel_microns" in found["a/unscaled.tif"]
    assert "a/unscaled.tif" in read_cases(tmp_path, pixel_microns=0.5)[1]


def test_without_the_extra_a_slide_is_never_taken_for_a_picture(tmp_path, monkeypatch):
    write_three_forms(tmp_path / "a", slide_pixels())
    tifffile.imwrite(tmp_path / "a/tiled.tif", slide_pixels(side=256), tile=(64, 64))
    monkeypatch.setitem(sys.modules, "openslide", None)
    dataset, cases = read_cases(tmp_path)
    assert list(cases) == ["a/tiled.tif"] and not cases["a/tiled.tif"].images
    assert all("[slides]" in entry.reason for entry in dataset.skipped if entry.is_fault)
