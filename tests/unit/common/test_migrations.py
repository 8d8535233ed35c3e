import json

import pytest

from fedprompt.common import migrations
from fedprompt.common.errors import InputError
from fedprompt.common.files import storage

KIND = migrations.Format((lambda old: {"b": old["a"] + 1}, lambda old: {"c": 2 * old["b"]}))


@pytest.mark.parametrize(
    "stored", [{"format": 1, "a": 1}, {"format": 2, "b": 2}, {"format": 3, "c": 4}]
)
def test_every_format_is_read_as_the_latest_and_left_as_it_is(tmp_path, stored):
    (path := tmp_path / "file.json").write_text(json.dumps(stored))
    assert storage.read_json(path, KIND) == {"c": 4}
    assert json.loads(path.read_text()) == stored


def test_the_latest_format_is_written(tmp_path):
    storage.write_json(tmp_path / "file.json", {"c": 4}, KIND)
    assert json.loads((tmp_path / "file.json").read_text()) == {"format": 3, "c": 4}


@pytest.mark.parametrize("version", [4, 0, "1", None, [1]])
def test_any_other_format_is_refused(tmp_path, version):
    (path := tmp_path / "file.json").write_text(json.dumps({"format": version}))
    with pytest.raises(InputError, match=r"reads format 3\. Upgrade fedprompt"):
        storage.read_json(path, KIND)
