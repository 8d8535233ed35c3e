import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedprompt.client.data.checking import check_dataset
from fedprompt.client.data.labels import SeveralLabelsError
from fedprompt.client.data.loading import open_dataset
from fedprompt.client.data.tables.targets import split_joined_labels
from fedprompt.common.errors import InputError
from fedprompt.common.settings.data import DataSettings
from layouts import advised, read, table


def findings(dataset):
    return [(sample.findings, sample.unknown) for sample in dataset.samples]


@pytest.mark.parametrize("cell", ["-1", "-1.0", "Unknown", "--", "-999", "999", "n/d"])
def test_not_known_is_no_class_unless_it_is_made_one(tmp_path, cell):
    data = table(tmp_path, label=["a", "b", cell])
    dataset = read(data)
    assert (dataset.classes, dataset.skipped[0].is_fault) == (("a", "b"), False)
    assert "NAME" in read(data, **advised(dataset, "a missing label")).classes
    assert len(read(data, ["a", "b", cell]).samples) == 3


def test_one_and_minus_one_are_two_classes(tmp_path):
    assert read(table(tmp_path, label=["1", "-1"])).classes == ("-1", "1")


@pytest.mark.parametrize("cell", ["#DIV/0!", "#NUM!", "#WERT!", "#NV", "Err:502", "####"])
def test_a_spreadsheets_error_is_blank(tmp_path, cell):
    dataset = read(table(tmp_path, label=["a", "#1", cell], patient=[cell, "p", "p"]))
    assert [(s.label, s.group) for s in dataset.samples] == [("a", ""), ("#1", "p")]


@pytest.mark.parametrize("cell", ["-1", "unknown", "ANONYMOUS", "0", "99999"])
def test_a_placeholder_is_no_patient(tmp_path, cell):
    dataset = read(table(tmp_path, label="ab" * 5, patient=[cell] * 7 + [1, 2, 3]))
    assert [sample.group for sample in dataset.samples] == [""] * 7 + ["1", "2", "3"]


@pytest.mark.parametrize(
    ("ids", "note"),
    [
        (["1.23457E+17"] * 4 + [1, 2], "has rounded"),
        ([123456789012345000] * 4 + [1, 2], "has rounded"),
        (["extern"] * 6 + [1, 2], "'extern' has 6 of 8 rows"),
        ([0, 0, 1, 1, 123456789012345671, 123456789012345000], None),
    ],
)
def test_ids_that_lump_patients_together_are_named(tmp_path, ids, note):
    notes = read(table(tmp_path, label="a" * len(ids), patient=ids)).notes[1:]
    assert note in notes[0] if note else not notes


def test_an_implied_class_can_be_named(tmp_path):
    data = table(tmp_path, mel="1000", sk="0100")
    with pytest.raises(InputError, match=r"data\.blank_label=NAME"):
        check_dataset(open_dataset(data), DataSettings())
    assert [s.label for s in read(data, blank_label="nv").samples] == ["mel", "sk", "nv", "nv"]


def test_a_remark_in_a_label_and_a_nul_are_named_by_row(tmp_path):
    data = table(tmp_path, label=["cyst\nsee report", *["cyst", "solid"] * 4], remark="........\0")
    dataset = read(data)
    assert "NUL" in dataset.notes[1]
    assert read(data, **advised(dataset, "Only row 2")).classes == ("cyst", "solid")


@pytest.mark.parametrize(
    "cells",
    [
        ["a|b", "B | a", "a", "No Finding"],
        ["['a', 'b']", "[b, a]", "['a']", "[]"],
        ["a;b", "b;a", "a", ""],
        ["a, b", "b,a", "a", "none"],
    ],
)
def test_joined_labels_are_findings_or_name_the_task(tmp_path, cells):
    data = table(tmp_path, labels=cells)
    with pytest.raises(SeveralLabelsError, match='task = "multi-label"'):
        read(data)
    dataset = read(data, ["a", "b"], multi_label=True)
    assert findings(dataset) == [(("a", "b"), ()), (("a", "b"), ()), (("a",), ()), ((), ())]
    assert [sample.label for sample in dataset.samples] == ["a|b", "a|b", "a", "none"]


def test_a_sign_may_be_part_of_a_class(tmp_path):
    cells = ["carcinoma, NOS", "carcinoma", "3+4", "4+3", "basal cell", "CIN 2/3"]
    assert len(read(table(tmp_path, label=cells)).classes) == 6
    assert len(read(table(tmp_path, label=["a", "b", "a+b"]), ["a", "b", "a+b"]).samples) == 3


@given(
    st.lists(st.lists(st.sampled_from(["a", "b c", "d's", "é"]), unique=True), min_size=1),
    st.sampled_from([str, "|".join, "; ".join, ",".join]),
)
def test_joined_labels_come_back(rows, join):
    cells = {join(row): row for row in rows if join(row)}
    assert split_joined_labels(cells, is_expected=True) == cells


def test_a_column_for_each_finding(tmp_path):
    columns = {"No Finding": ["", "", 1], "Edema": [1, -1.0, ""], "Mass": ["", 0, ""]}
    data = table(tmp_path, sex="010", **columns)
    dataset = read(data, multi_label=True)
    assert dataset.classes == ("Edema", "Mass")
    assert findings(dataset) == [(("Edema",), ("Mass",)), ((), ("Edema",)), ((), ())]
    own = {"aliases": "edema=oedema", "unknown_labels": "skip"}
    dataset = read(data, ["oedema", "hernia"], multi_label=True, **own)
    assert findings(dataset)[::2] == [(("oedema",), ("hernia",)), ((), ("hernia",))]


@pytest.mark.parametrize("absent", ["", "-1"])
def test_without_a_zero_the_other_mark_means_absent(tmp_path, absent):
    dataset = read(table(tmp_path, a=[1, absent], b=[1, 1]), multi_label=True)
    assert findings(dataset) == [(("a", "b"), ()), (("b",), ())]
    assert "means absent" in dataset.notes[1]


def test_a_slip_does_not_lose_a_finding(tmp_path):
    with pytest.raises(InputError, match=r"Row 7 .* 'O'"):
        read(table(tmp_path, a="110000", b="100100", c="10001O"), multi_label=True)
    dataset = read(table(tmp_path, a="110000", b="100100", c="1000uu"), multi_label=True)
    assert "'c' is not taken for a finding" in dataset.notes[1]


def test_an_exponent_that_lost_no_digit_is_the_same_patient(tmp_path):
    dataset = read(table(tmp_path, label="ab", patient=["1.01E+02", "101"]))
    assert ([sample.group for sample in dataset.samples], dataset.notes[1:]) == (["101"] * 2, [])


def test_a_row_for_each_finding(tmp_path):
    data = table(tmp_path, image=["1.png", "1.png", "2.png"], label="abb")
    assert "task" in read(data).notes[1]
    assert findings(read(data, multi_label=True)) == [(("a", "b"), ()), (("b",), ())]


def test_findings_in_an_npz_file(tmp_path):
    images = np.zeros((2, 4, 4), np.uint8)
    np.savez(tmp_path / "x.npz", train_images=images, train_labels=[[1, 1], [0, -1]])
    dataset = open_dataset(tmp_path / "x.npz", ["b", "a"], task="multi-label")
    assert findings(dataset) == [(("a", "b"), ()), ((), ("a",))]


def test_two_signs_may_join_labels_in_one_column():
    assert split_joined_labels(["a;b", "a, b"], True) == {"a;b": ["a", "b"], "a, b": ["a", "b"]}


def test_columns_of_y_and_n_are_findings(tmp_path):
    dataset = read(table(tmp_path, a="YN", b="YY"), multi_label=True)
    assert findings(dataset) == [(("a", "b"), ()), (("b",), ())]
