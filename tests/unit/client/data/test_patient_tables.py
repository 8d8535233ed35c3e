"""A table with one row a patient finds each one's files."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedprompt.client.data.checking import why_unusable
from fedprompt.client.data.tables.by_id import files_by_id
from fedprompt.common.errors import InputError
from fedprompt.common.settings.data import DataSettings
from scans import read_cases, write_images, write_table


def files(cases):
    return {name: [file.name for file in case.files] for name, case in cases.items()}


@pytest.mark.parametrize(
    ("ids", "names", "expected"),
    [
        (["B22-10"], ["p/B22-10_1.png", "p/B22-101_1.png", "p/xB22-10.png"], [[0]]),
        (["B22", "B22-10"], ["B22_1.png", "B22-10_1.png"], [[0], [1]]),
        (["b22-10"], ["B22-10.png", "B22-10 left/1.png"], [[0, 1]]),
        (["7", "70"], ["007/1.png", "070_b/1.png"], [[0], [1]]),
        (["1", "2"], ["1/2.dcm", "2/1.dcm", "2/2.dcm", "9/1.dcm"], [[0], [1, 2]]),
        (["0", "1", "2"], ["0/1_a.png", "0/2_a.png", "1/0_a.png"], [[2], [0], [1]]),
        (["P1", "P2", "P3"], ["P1/a.png", "P2/a.png", "late/P3/a.png"], [[0], [1], [2]]),
    ],
)
def test_an_id_begins_a_name_and_ends_on_a_word_boundary(ids, names, expected):
    wanted = [[names[index] for index in own] for own in expected]
    assert files_by_id(ids, names) == dict(zip(ids, wanted, strict=True))


@given(st.sets(st.integers(1, 120), min_size=1), st.sampled_from(["{}_{}.png", "x/{} b/{}.png"]))
def test_no_patient_gets_another_s_file(numbers, form):
    names = {f"B-{n}": [form.format(f"B-{n}", k) for k in (1, 2)] for n in range(1, 121)}
    listed = [f"B-{number}" for number in numbers]
    found = files_by_id(listed, [name for own in names.values() for name in own])
    assert found == {each: names[each] for each in listed}


@pytest.fixture
def root(tmp_path):
    write_images(tmp_path, [f"scans/H-{n}_{k}.png" for n in (1, 10, 11) for k in (1, 2)])
    return tmp_path


@pytest.mark.parametrize("header", ["CODI,DENSITAT", "id,label", "patient_id,grade", "case,dx"])
def test_the_columns_need_no_usual_names(root, header):
    table = write_table(root, [[header], ("H-1", 0), ("H-10", 1), ("H-11", 1)])
    cases = read_cases(table)[1]
    assert files(cases)["H-1"] == ["scans/H-1_1.png", "scans/H-1_2.png"]
    assert [(c.label, c.group) for c in cases.values()] == [
        ("1", "h-10"),
        ("1", "h-11"),
        ("0", "h-1"),
    ]


def test_missing_patients_count_as_cases_against_the_limit(root):
    write_images(root, [f"scans/H-1_{k}.png" for k in range(3, 40)], seed=1)
    rows = [("patient", "label"), ("H-1", 0), ("H-10", 1), ("H-11", 1), ("H-2", 0)]
    dataset = read_cases(write_table(root, rows))[0]
    assert why_unusable(dataset, DataSettings()).startswith("1 of 4 cases cannot")


def test_data_case_chooses_among_files_lesions_and_patients(root):
    names = [f"H-{n}_{k}.png" for n in (1, 10, 11) for k in (1, 2)]
    others = zip(
        "aaaabc", ["Ann-01"] * 4 + ["Bo"] * 2, ["L1", "L1", "L2", "L2", "L3", "L4"], strict=True
    )
    rows = [(name, *rest) for name, rest in zip(names, others, strict=True)]
    table = write_table(root, [("image", "label", "patient", "spot"), *rows])
    assert len(read_cases(table)[1]) == 6
    assert sorted(read_cases(table, case="spot")[1]) == ["L1", "L2", "L3", "L4"]
    dataset, cases = read_cases(table, case="patient")
    assert list(cases) == ["Ann-01"] and len(cases["Ann-01"].images) == 4
    assert [(e.file, e.reason) for e in dataset.skipped] == [
        ("Bo", "its files have different labels, b, c")
    ]
    with pytest.raises(InputError, match="Did you mean 'spot'"):
        read_cases(table, case="spott")


def test_a_case_that_the_data_cannot_have_is_refused(root):
    for case, message in (("patient", "names no patients"), ("spot", "only a table")):
        with pytest.raises(InputError, match=message):
            read_cases(root, case=case)
    assert sorted(read_cases(root, case="patient", group_column="name:2")[1]) == [
        "H-1",
        "H-10",
        "H-11",
    ]


def test_the_published_tables_work_as_they_are(real_data):
    dataset, cases = read_cases(real_data("biopsies") / "patients.csv")
    assert (len(cases), len(dataset.samples), dataset.classes) == (92, 1096, ("0", "1"))
    given = {"label_column": "neoplasm_histologic_grade", "site_column": "name:2"}
    dataset, cases = read_cases(real_data("gliomas") / "data.csv", **given)
    assert len(cases) == 109 and len({case.site for case in cases.values()}) == 5
    assert not any("mask" in sample.name for sample in dataset.samples)


@pytest.mark.parametrize("counter", ["No", "id"])
@pytest.mark.parametrize("form", ["P{}/{}.png", "P{}/{:03}_ax.png"])
def test_a_column_that_counts_the_rows_does_not_take_numbered_slices(tmp_path, counter, form):
    write_images(tmp_path, [form.format(p, n) for p in range(1, 5) for n in range(1, 5)])
    rows = [(counter, "patient_id", "label"), *((p, f"P{p}", "ab"[p % 2]) for p in range(1, 5))]
    assert files(read_cases(write_table(tmp_path, rows))[1])["P2"] == [
        form.format(2, n) for n in range(1, 5)
    ]


def test_numbers_are_slices_in_many_folders_and_patients_in_few():
    ids = [str(number) for number in range(1, 7)]
    assert files_by_id(ids, [f"Patient_{p}/{n}.png" for p in ids for n in ids]) == {}
    assert files_by_id(ids, [f"{kind}/{p}.nii" for kind in ("T1", "T2") for p in ids])["3"] == [
        "T1/3.nii",
        "T2/3.nii",
    ]


def test_age_is_not_the_label_for_want_of_another_column(root):
    with pytest.raises(InputError, match="no label column"):
        read_cases(write_table(root, [("patient", "Age"), ("H-1", 40), ("H-10", 52)]))
