import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedprompt.common.errors import InputError
from fedprompt.common.language.codebook import read_codebook

CLASSES = ["nævus", "basal_cell"]
TEXT = """[classes]
"Basal cell" = ["pearly", "with vessels"]
"NÆVUS" = "evenly  brown"
spare = ["unused"]
"""


def read(tmp_path, content, name="codebook.toml"):
    (tmp_path / name).write_bytes(content)
    return read_codebook(tmp_path / name, CLASSES)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_entries_are_matched_by_name(tmp_path, encoding):
    codebook = read(tmp_path, TEXT.replace("\n", "\r\n").encode(encoding))
    expected = {"nævus": ("evenly brown",), "basal_cell": ("pearly", "with vessels")}
    assert codebook.descriptions == expected


def test_accents_match_in_either_encoding_and_letter_case(tmp_path):
    (tmp_path / "c.toml").write_text('[Classes]\n"ME\u0301LANOME" = "irre\u0301gulier"', "utf-8")
    codebook = read_codebook(tmp_path / "c.toml", ["mélanome"])
    assert codebook.descriptions == {"mélanome": ("irrégulier",)}


def test_the_digest_follows_the_descriptions_alone(tmp_path):
    original = read(tmp_path, TEXT.encode())
    as_json = json.dumps({"source": "a model", "classes": original.descriptions}).encode()
    assert read(tmp_path, as_json, "codebook.json").digest == original.digest
    assert read(tmp_path, TEXT.replace("pearly", "shiny").encode()).digest != original.digest


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("Basal cell", "basel cell"), "no entry for 'basal_cell'.*'basel cell'"),
        (TEXT + 'basal_cell = ["again"]', "twice"),
        (TEXT.replace('["unused"]', "[]"), "'spare' needs a list"),
        (TEXT.replace("[classes]", ""), "needs a 'classes' table"),
        ("format = 2\n" + TEXT, "Upgrade"),
        ('sorce = "x"\n' + TEXT, "Did you mean 'source'"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, text.encode())


@given(st.integers(0, len(TEXT)), st.binary(max_size=6))
def test_a_damaged_file_gives_a_whole_codebook_or_a_message(tmp_path_factory, place, junk):
    content = TEXT.encode()[:place] + junk + TEXT.encode()[place:]
    try:
        codebook = read(tmp_path_factory.getbasetemp(), content)
    except InputError as error:
        assert "codebook" in str(error)
    else:
        assert list(codebook.descriptions) == CLASSES
