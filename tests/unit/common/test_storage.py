import json

import numpy as np
import pytest
import safetensors.numpy

from fedprompt.common import migrations
from fedprompt.common.errors import InputError
from fedprompt.common.files import storage

KIND = migrations.Format((lambda header: header,))
ARRAYS = {
    "prompts": np.arange(6, dtype=np.float32).reshape(2, 3),
    "sums": np.arange(6).reshape(3, 2).T,
    "none": np.zeros((0, 2), np.float32),
    "flags": np.array([True, False]),
}
HEADER = {"round": 3, "classes": ["nævus", "b"], "temperature": 0.1, "counts": {"2": None}}


def assert_whole(path):
    arrays, header = storage.read_tensors(path, KIND)
    assert header == HEADER
    np.testing.assert_equal(arrays, ARRAYS)
    assert all(arrays[name].dtype == ARRAYS[name].dtype for name in ARRAYS)


@pytest.mark.parametrize("bit", range(8))
def test_no_flipped_bit_changes_what_is_read(tmp_path, bit):
    storage.write_tensors(path := tmp_path / "file", ARRAYS, HEADER, KIND)
    assert_whole(path)
    sound, refused = path.read_bytes(), 0
    for place in range(len(sound)):
        path.write_bytes(sound[:place] + bytes([sound[place] ^ 1 << bit]) + sound[place + 1 :])
        try:
            assert_whole(path)
        except InputError:
            refused += 1
    assert refused > 0.98 * len(sound)


@pytest.mark.parametrize(("old", "new"), [(b'"F32"', b'"I32"'), (b"[2,3]", b"[3,2]")])
def test_the_same_bytes_in_another_type_or_shape_are_damage(tmp_path, old, new):
    storage.write_tensors(path := tmp_path / "file", ARRAYS, HEADER, KIND)
    path.write_bytes(path.read_bytes().replace(old, new))
    with pytest.raises(InputError, match="file is damaged"):
        storage.read_tensors(path, KIND)


def test_a_file_without_a_checksum_opens(tmp_path):
    arrays = {name: np.ascontiguousarray(array) for name, array in ARRAYS.items()}
    metadata = {"fedprompt": json.dumps({"format": 1, **HEADER})}
    safetensors.numpy.save_file(arrays, tmp_path / "file", metadata)
    assert_whole(tmp_path / "file")
