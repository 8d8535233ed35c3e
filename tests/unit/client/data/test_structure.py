from itertools import product

import pytest

from fedprompt.common.errors import InputError
from layouts import advised, read, table
from scans import write_images


def laid_out(root, form, **values):
    fillings = (dict(zip(values, each, strict=True)) for each in product(*values.values()))
    names = [form.format(**filling) for filling in fillings]
    write_images(root, names)
    return names


def kinds(dataset, field):
    return {getattr(sample, field) for sample in dataset.samples}


@pytest.mark.parametrize("form", ["{c}/Patient {p}/s/{n}.png", "sub-0{p}/{c}/{n}.png"])
def test_folders_named_as_patients_are_used(tmp_path, form):
    laid_out(tmp_path, form, c="ab", p="123", n="12")
    dataset = read(tmp_path)
    assert (dataset.classes, len(kinds(dataset, "group"))) == (("a", "b"), 3)
    assert kinds(read(tmp_path, **advised(dataset, "3 patients")), "group") == {""}


@pytest.mark.parametrize("form", ["{c}/{c}X{p}/{n}.png", "{c}/CNV-{c}{p}-{n}.png"])
def test_what_may_be_patients_gets_a_note_whose_setting_groups_them(tmp_path, form):
    laid_out(tmp_path, form, c="ab", p="123", n="12")
    dataset = read(tmp_path)
    assert kinds(dataset, "group") == {""}
    dataset = read(tmp_path, **advised(dataset, "names no patients"))
    assert len(kinds(dataset, "group")) == 6


@pytest.mark.parametrize("form", ["{c}/image_{n}.png", "{c}/{c}_{n}.png", "{c}/images/{n}.png"])
def test_plain_numbering_gets_no_note(tmp_path, form):
    laid_out(tmp_path, form, c="abcd", n="1234")
    assert read(tmp_path).notes == []


@pytest.mark.parametrize("form", ["{s}_set/{c}/1.png", "{c}/{s}/1.png", "chest/{s}/{c}/1.png"])
def test_splits_at_any_level(tmp_path, form):
    names = laid_out(tmp_path, form, s=("train", "test"), c="ab")
    listed = table(tmp_path, image=names, label="abab")
    for dataset in (read(tmp_path), read(listed)):
        assert dataset.classes == ("a", "b")
        assert all(sample.part in sample.name for sample in dataset.samples)
    assert kinds(read(listed, split_column="none"), "part") == {None}


def test_sites_above_the_classes(tmp_path):
    laid_out(tmp_path / "sure", "hospital_{h}/{c}/1.png", h="AB", c="ab")
    assert kinds(read(tmp_path / "sure"), "site") == {"hospital_A", "hospital_B"}
    laid_out(tmp_path / "open", "{h}/{c}/1.png", h=("Bern", "Graz"), c="ab")
    settings = advised(read(tmp_path / "open"), "same names")
    dataset = read(tmp_path / "open", **settings, site_column="folder:1")
    assert (dataset.classes, kinds(dataset, "site")) == (("a", "b"), {"Bern", "Graz"})


def test_folds_get_a_note_whose_setting_tests_on_one(tmp_path):
    laid_out(tmp_path / "folders", "Fold_{f}/{c}/1.png", f="012", c="ab")
    for data in (tmp_path / "folders", table(tmp_path / "t", label="ababab", kfold="001122")):
        settings = advised(read(data), "may be folds")
        assert [s.part for s in read(data, **settings).samples] == ["train"] * 4 + ["test"] * 2
        with pytest.raises(InputError, match="held_out names '7'"):
            read(data, **settings | {"held_out": "7=test"})


def test_columns_of_other_names(tmp_path):
    other = {"Anon Patient UID": "ppqr", "Einsatz": ["train", "train", "test", ""]}
    dataset = read(table(tmp_path, label="abab", **other, **{"Hospital name": "xxyy"}))
    assert [(s.group, s.part) for s in dataset.samples][1:3] == [("p", "train"), ("q", "test")]
    dataset = read(tmp_path / "labels.csv", **advised(dataset, "may hold sites"))
    assert kinds(dataset, "site") == {"x", "y"}


def test_a_place_that_no_path_has_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"data\.group_column is folder:3"):
        read(table(tmp_path, label="ab"), group_column="folder:3")


def test_a_row_may_name_a_folder_and_begin_above_the_table(tmp_path):
    laid_out(tmp_path / "Set", "s{s}/{n}.png", s="123", n=("1", "2", "2_mask"))
    (tmp_path / "Set/t.csv").write_text("path,label\nSet/s1/,a\ns2,b\nSet/s3/1.png,b\n")
    found = [(sample.name, sample.label) for sample in read(tmp_path / "Set/t.csv").samples]
    assert found == list(
        zip(["s1/1.png", "s1/2.png", "s2/1.png", "s2/2.png", "s3/1.png"], "aabbb", strict=True)
    )


def test_a_patient_anywhere_in_the_file_names_keeps_its_images_together(tmp_path):
    write_images(
        tmp_path, [f"{'ab'[p % 2]}/slice{s}_Patient{p}.png" for p in range(6) for s in range(3)]
    )
    assert all(f"Patient{sample.group}." in sample.name for sample in read(tmp_path).samples)
