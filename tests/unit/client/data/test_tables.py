import csv
import io
import shutil
from collections import Counter
from contextlib import suppress

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedprompt.client.data.labels import UnknownClassError
from fedprompt.client.data.loading import open_dataset
from fedprompt.client.data.tables import reading
from fedprompt.common.errors import InputError
from fedprompt.common.settings.data import DataSettings
from scans import write_images, write_table

CLEAN = """image,label,patient,site,split
007,nævus,01,Zürich,train
008,1,01,Zürich,train
a9,nævus,2,Bern,test
b.1,nævus,p3,Bern,
"""
EXPECTED = [
    ("scans/007.png", "nævus", "train", "1", "Zürich"),
    ("scans/008.png", "1", "train", "1", "Zürich"),
    ("scans/a9", "nævus", "test", "2", "Bern"),
    ("scans/b.1.jpg", "nævus", None, "p3", "Bern"),
]
FORMS = {
    "clean": CLEAN,
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-le")},
    "crlf": CLEAN.replace("\n", "\r\n"),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n"),
    "title": "Image, as of May\nExported by: me;;\n\n" + CLEAN,
    "header twice": CLEAN.replace("a9", "image,label,patient,site,split\na9"),
    "spaces": CLEAN.replace(",", " ,\N{NO-BREAK SPACE} "),
    "letter case": CLEAN.replace("image,label", "Image ID,DX").replace(
        "a9,nævus,2,Bern,test", "A9,NÆVUS,2,BERN,Test"
    ),
    "accents": CLEAN.replace("ü", "u\u0308", 1),
    "full width": CLEAN.replace("a9", "\uff41\uff19").replace("008,1,01", "008,1,\uff11"),
    "a final dot": CLEAN.replace("a9,nævus", "a9,nævus.").replace("008,1,01", "008,1,1."),
    "zeros lost": CLEAN.replace("00", "").replace("01", "1", 1),
    "zeros guarded": CLEAN.replace("007", '="007"'),
    "decimals": CLEAN.replace("008,1,01", "8.0,1.0,1.0"),
    "decimal commas": CLEAN.replace(",", ";").replace("008;1;01", "8,0;1,0;1,0"),
    "suffixes": CLEAN.replace("007", "007.PNG").replace("b.1", "b.1.jpeg").replace("a9", "a9.dcm"),
    "slashes": CLEAN.replace("007", "scans\\007.png").replace("008", "./scans/008"),
    "another machine": CLEAN.replace("007", "D:\\export\\scans\\007.png"),
}


@pytest.fixture
def root(tmp_path):
    write_images(tmp_path, [row[0] for row in EXPECTED])
    (tmp_path / "scans/007.json").write_text("{}")
    return tmp_path


def read(root, content, classes=(), **settings):
    (root / "table").write_bytes(content.encode() if isinstance(content, str) else content)
    return open_dataset(root / "table", classes, DataSettings(**settings))


def rows(dataset):
    return [(s.name, s.label, s.part, s.group, s.site) for s in dataset.samples]


def workbook(**pages):
    book, out = openpyxl.Workbook(), io.BytesIO()
    for title, lines in pages.items():
        page = book.create_sheet(title)
        for line in lines:
            page.append([float(cell) if cell.isdigit() else cell for cell in line.split(",")])
    book.save(out)
    return out.getvalue()


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_the_same_however_it_was_saved(root, form):
    dataset = read(root, FORMS[form])
    assert (rows(dataset), dataset.skipped, len(dataset.notes)) == (EXPECTED, [], 1)


@pytest.mark.parametrize(
    ("encoding", "label"), [("cp1252", "nævus"), ("cp1251", "опухоль"), ("gbk", "良性")]
)
def test_an_encoding_that_was_guessed_is_named_and_can_be_set(root, encoding, label):
    content = f"image,label\n007,{label}\n".encode(encoding)
    assert "data.encoding=" in read(root, content).notes[1]
    dataset = read(root, content, encoding=encoding)
    assert (dataset.classes, "encoding" in str(dataset.notes)) == ((label,), False)


def test_windows_1252_is_found_and_a_mix_with_utf_8_is_refused(root):
    assert rows(read(root, CLEAN.encode("cp1252"))) == EXPECTED
    mixed = CLEAN.encode("utf-8-sig").replace("b.1,nævus".encode(), "b.1,nævus".encode("cp1252"))
    with pytest.raises(InputError, match="line 1 is in UTF-8, but line 5 is not"):
        read(root, mixed)


@pytest.mark.parametrize("value", [None, "", " "])
def test_far_off_cells_cost_nothing_or_are_refused(root, value):
    book = openpyxl.load_workbook(io.BytesIO(workbook(Labels=CLEAN.splitlines())))
    book["Labels"].cell(6000, 16384, value).number_format = "0.0"
    book.save(root / "labels.xlsx")
    if value:
        with pytest.raises(InputError, match=r"XFD6000, .* over 20 million cells"):
            open_dataset(root / "labels.xlsx")
    else:
        assert rows(open_dataset(root / "labels.xlsx")) == EXPECTED


def test_a_table_may_begin_anywhere_on_its_sheet(root):
    book = openpyxl.Workbook()
    for row, cells in enumerate([["image", "dx"], ["a9", "x"], ["007"], ["008", "y"]], 3):
        for column, cell in enumerate(cells, 4):
            book.active.cell(row, column, cell)
    book.active.merge_cells("E4:E5")
    book.active["E6"] = "#DIV/0!"
    book.save(root / "labels.xlsx")
    dataset = open_dataset(root / "labels.xlsx")
    assert [sample.label for sample in dataset.samples] == ["x", "x"]
    assert dataset.skipped[0].reason == "row 6 has no label"


def test_xlsx(root):
    lines = ["Export of May", "", *CLEAN.splitlines()]
    assert rows(read(root, workbook(About=["Made by us"], Labels=lines))) == EXPECTED
    two = workbook(Old=lines[:4], New=lines)
    with pytest.raises(InputError, match=r"Which sheet .* Old, New"):
        read(root, two)
    assert rows(read(root, two, sheet="new")) == EXPECTED


def test_a_merged_cell_counts_for_each_of_its_rows(root):
    book = openpyxl.load_workbook(io.BytesIO(workbook(Labels=["Title", "", *CLEAN.splitlines()])))
    for cells in ("A1:E2", "C4:C5", "D4:D5", "B6:B7", "D6:D9"):
        book["Labels"].merge_cells(cells)
    book.save(root / "labels.xlsx")
    dataset = open_dataset(root / "labels.xlsx")
    assert (rows(dataset), dataset.skipped) == (EXPECTED, [])


def test_the_choice_is_printed_and_settings_override_it(root):
    text = "Bild,dx,label,Fall,site\n007,a,b,x,arm\n"
    given = {"image_column": "bild", "label_column": "dx", "group_column": "Fall"}
    dataset = read(root, text, **given, site_column="none")
    assert rows(dataset) == [("scans/007.png", "a", None, "x", "")]
    assert dataset.notes[0] == "Columns: image 'Bild'; label 'dx'; patient 'Fall'."


def test_one_hot_columns(root):
    text = "image,MEL,NV,smoker\n007,1.0,0.0,1\n008,0,1,1\na9,0,0,0\nb.1,1,1,0\n"
    with pytest.raises(InputError, match="not one-hot"):
        read(root, text)
    dataset = read(root, text, label_column="mel, nv")
    assert [sample.label for sample in dataset.samples] == ["MEL", "NV"]
    assert [s.reason for s in dataset.skipped] == ["row 4 has no label", "row 5 has several labels"]


def test_no_one_hot_class_is_lost(root):
    text = "image,normal,polyp,lesion\n007,1,0,0\n008,0,1,0\na9,0,0,1\nb.1,NA,NA,NA\n"
    found = [(sample.label, sample.group) for sample in read(root, text).samples]
    assert found == [("normal", ""), ("polyp", ""), ("lesion", "")]
    with pytest.raises(InputError, match=r"Row 3 .* 'O' in the one-hot column 'DF'"):
        read(root, "image,MEL,NV,DF\n007,1,0,0\n008,0,1,O\na9,0,0,1\n")


def test_a_patient_outranks_a_lesion(root):
    text = "image,dx,lesion_id,patient_id\n007,a,l1,p\n008,a,l2,p\na9,a,l2,\nb.1,a,l3,\n"
    assert [sample.group for sample in read(root, text).samples] == ["p", "p", "p", "l3"]


def test_images_without_a_patient_are_pointed_out(root):
    text = "image,dx,Pat. Nr.\n007,a,p\n008,a,\n"
    assert "1 images have no patient or lesion" in read(root, text).notes[-1]
    assert "If one of 'Akte' is" in read(root, text.replace("Pat. Nr.", "Akte")).notes[0]


def test_bad_rows_are_listed(root):
    text = "image,label\n007,a\n7,a\n008,a\n008,b\na9,N/A\ngone,a\n,a\nb.1,a,b\n007.jpg,a\n"
    dataset = read(root, text)
    assert [sample.name for sample in dataset.samples] == ["scans/007.png"]
    assert [(entry.file, entry.reason) for entry in dataset.skipped] == [
        ("scans/007.png", "row 3 repeats an earlier row"),
        ("scans/008.png", "row 5 contradicts an earlier row"),
        ("scans/a9", "row 6 has no label"),
        ("gone", "the file of row 7 is missing"),
        ("row 8", "it names no image"),
        ("scans/b.1.jpg", "row 9 has more cells than the header"),
        ("007.jpg", "the file of row 10 is missing"),
    ]


def test_a_name_is_never_taken_for_another_folders(root):
    write_images(root, ["masks/007.png", "scans/7.png"])
    with pytest.raises(InputError, match=r"masks/007\.png or scans/007\.png"):
        read(root, CLEAN)
    assert rows(read(root, CLEAN, image_folder="scans"))[0][0] == "007.png"
    dataset = read(root, "file,class\nmasks/007,a\nmasks/008,a\n7,b\n")
    assert [sample.name for sample in dataset.samples] == ["masks/007.png", "scans/7.png"]
    assert "4 images have no row" in dataset.notes[1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("image,dx,label\n007,a,b", "Which column .* label: 'dx' or 'label'.*data.label_column"),
        ("file,path,dx\n007,007,b", "'file' or 'path'"),
        ("id,scan,dx\n7,008.png,b", "image: 'id' or 'scan'"),
        ("image,target,m,f\n007,a,1,0\n008,a,0,1", "label: 'target' or 'm', 'f'"),
        ("Bild,Befund\nx07,a", "no image column .* Bild, Befund"),
        ("scans/007.png,a\nscans/008.png,b", "has no header"),
        ("007,a\n008,b", "has no header"),
        ("image,Befund\n007,a", "no label column"),
        ("image,label\n", "a row for each image"),
        ("", "a row for each image"),
        ("image,label\nx,a", "None of the images"),
        ("image,label,split\n007,a,tset", "Row 2 .* 'tset'"),
        ('image,label\n007,"a\n008,b\n', "Row 2 .* opens a quote"),
        (b"\xd0\xcf\x11\xe0", "Save it as xlsx"),
        (b"PK\x03\x04", "as xlsx"),
    ],
)
def test_a_mistake_is_named(root, content, message):
    with pytest.raises(InputError, match=message):
        read(root, content)


def test_a_huge_table_is_refused(tmp_path):
    with (tmp_path / "labels.csv").open("wb") as file:
        file.truncate(reading.MOST_BYTES + 1)
    with pytest.raises(InputError, match="over 100 MB"):
        open_dataset(tmp_path / "labels.csv")


def test_labels_are_matched_by_name_or_alias(root):
    text, classes = "image,dx\n007,MEL\n008,1\na9,nevuss\n", ["unseen", "nevus", "Melanoma"]
    with pytest.raises(UnknownClassError, match="classes '1', 'nevuss'"):
        read(root, text, classes)
    with pytest.raises(UnknownClassError, match=r"'nevuss'.* Did you mean 'nevus'"):
        read(root, text, classes, aliases={"1.0": "nevus"})
    dataset = read(root, text, classes, aliases="1=nevus", unknown_labels="skip")
    assert [sample.label for sample in dataset.samples] == ["Melanoma", "nevus"]
    assert [(entry.file, entry.is_fault) for entry in dataset.skipped] == [("scans/a9", False)]
    assert read(root, text, aliases="1=mole,nevuss=mole").classes == ("mole", "MEL")


CELL = st.text("ab7é ,;\t|\"'", max_size=6).map(str.strip)


@given(
    st.lists(st.tuples(CELL.filter(bool), CELL, CELL), min_size=1, max_size=6),
    st.sampled_from(",;\t"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([[], [["A title"], []], [["Labels", "May", "", ""]]]),
)
def test_any_cells_come_back(tmp_path_factory, cells, delimiter, encoding, ending, above):
    out, path = io.StringIO(), tmp_path_factory.getbasetemp() / "any.csv"
    writer = csv.writer(out, delimiter=delimiter, lineterminator=ending)
    writer.writerows([*above, ["image", "label", "note"], *cells])
    path.write_bytes(out.getvalue().encode(encoding))
    given = encoding if encoding == "cp1252" else None
    table = reading.read_table(path, ["image", "label"].__contains__, encoding=given)
    assert list(zip(*table.columns, strict=True)) == cells


@given(st.integers(0, len(CLEAN)), st.binary(max_size=6))
def test_a_damaged_table_gives_its_own_files_or_a_message(tmp_path_factory, place, junk):
    root = tmp_path_factory.getbasetemp() / "damaged"
    write_images(root, [row[0] for row in EXPECTED])
    with suppress(InputError):
        dataset = read(root, CLEAN.encode()[:place] + junk + CLEAN.encode()[place:])
        assert all((root / sample.name).is_file() and sample.label for sample in dataset.samples)


@pytest.mark.parametrize("name", ["ISIC_2019_Training_GroundTruth.csv", "train_test_split"])
def test_the_published_isic_tables(tmp_path, real_data, name):
    table = shutil.copy(real_data("formats") / name, tmp_path / name)
    published = list(csv.DictReader(table.read_text().splitlines()))
    write_images(tmp_path, [f"input/{row['image']}.jpg" for row in published])
    found = {sample.name[6:-4]: sample for sample in open_dataset(table).samples}
    for row in published:
        sample = found[row["image"]]
        assert float(row[sample.label]) == 1
        assert (sample.site, sample.part) == (row.get("center", ""), row.get("fold"))


def test_camelyon17(tmp_path):
    header = ["", "patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split"]
    cells = [[0, "004", 4, 32, 64, 1, 0, 0, 0], [1, "020", 2, 0, 96, 0, 10, 1, 1]]
    names = [
        "patches/patient_004_node_4/patch_patient_004_node_4_x_32_y_64.png",
        "patches/patient_020_node_2/patch_patient_020_node_2_x_0_y_96.png",
    ]
    write_images(tmp_path, names)
    assert rows(open_dataset(write_table(tmp_path, [header, *cells]))) == [
        (names[0], "tumor", "train", "4", "0"),
        (names[1], "normal", "validation", "20", "1"),
    ]


def test_ham10000(real_data):
    dataset = open_dataset(real_data("ham10000") / "HAM10000_metadata.csv")
    labels = Counter(sample.label for sample in dataset.samples)
    assert (labels.total(), labels["nv"], labels["df"]) == (5934, 3911, 79)
    assert len({sample.site for sample in dataset.samples}) == 4
