import numpy as np
import pytest
from PIL import Image

from fedprompt.client.data.checking import check_dataset
from fedprompt.client.data.loading import open_dataset
from fedprompt.common.errors import InputError
from fedprompt.common.settings.data import DataSettings
from pictures import CLASSES, write_class_folders


def write_npz(path, **changes):
    arrays = {"train_images": np.zeros((4, 8, 8), np.uint8), "train_labels": [[0], [1], [1], [0]]}
    np.savez(path, **{k: v for k, v in (arrays | changes).items() if v is not None})
    return path


def test_class_folders(tmp_path):
    write_class_folders(tmp_path, 2)
    (tmp_path / "blue/scan").mkdir()
    Image.new("L", (9, 7)).save(tmp_path / "blue/scan/deep.JPG", "JPEG")
    (tmp_path / "blue/._0.png").write_bytes(b"resource fork")
    (tmp_path / "blue/loop").symlink_to(tmp_path)
    Image.new("L", (9, 7)).save(tmp_path / "logo.png")
    (tmp_path / "blue/x.txt").touch()
    dataset = open_dataset(tmp_path)
    assert dataset.classes == CLASSES
    assert [sample.label for sample in dataset.samples].count("blue") == 3
    assert {sample.part for sample in dataset.samples} == {None}
    assert [entry.file for entry in dataset.skipped] == ["logo.png", "blue/x.txt"]


def test_parts_are_honoured_and_a_class_may_be_called_train(tmp_path):
    colours = {"train": (1, 2, 3), "bus": (4, 5, 6)}
    flat = write_class_folders(tmp_path / "flat", 1, colours=colours)
    assert open_dataset(flat).classes == ("bus", "train")
    write_class_folders(tmp_path / "split/Train", 2, colours=colours)
    write_class_folders(tmp_path / "split/test", 1, colours={"BUS": (4, 5, 6)})
    samples = open_dataset(tmp_path / "split").samples
    assert [(s.label, s.part) for s in samples if s.part != "train"] == [("bus", "test")]


def test_labels_are_matched_by_name_and_never_by_order(tmp_path):
    write_class_folders(tmp_path, 1)
    dataset = open_dataset(tmp_path, ["Red wine", "green", "unseen", "Blue", "amber"])
    assert {s.name: s.label for s in dataset.samples}["red_wine/0.png"] == "Red wine"
    with pytest.raises(InputError, match=r"class 'amber', .* Did you mean 'ambre'"):
        open_dataset(tmp_path, ["ambre", "blue", "green", "red wine"])


def test_a_few_unreadable_images_are_named_and_many_stop_the_run(tmp_path):
    write_class_folders(tmp_path, 5)
    (tmp_path / "blue/0.png").write_bytes((tmp_path / "blue/0.png").read_bytes()[:200])
    dataset = check_dataset(open_dataset(tmp_path), DataSettings())
    assert len(dataset.samples) == 19
    assert "blue/0.png" in dataset.notes[0]
    for index in range(3):
        (tmp_path / f"green/{index}.png").write_bytes(b"")
    with pytest.raises(InputError, match="4 of 20 images cannot be read"):
        check_dataset(open_dataset(tmp_path), DataSettings())


def test_npz_labels_take_the_names_given_in_order(tmp_path):
    test = {"test_images": np.zeros((1, 8, 8, 3), np.uint8), "test_labels": [1]}
    file = write_npz(tmp_path / "set.npz", **test)
    last = open_dataset(file, ["malignant", "benign"]).samples[-1]
    assert (last.name, last.label, last.part, last.open().mode) == (
        "test/0",
        "benign",
        "test",
        "RGB",
    )
    assert "no class names" in open_dataset(file).notes[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train_labels": None}, "no array 'train_labels'"),
        ({"train_labels": np.eye(4)}, "multi-label"),
        ({"train_labels": [0, 1]}, "each of the 4 images"),
        ({"train_labels": [0, 1, -1, 0]}, "whole numbers"),
        ({"train_images": np.zeros((4, 8, 8))}, "must be uint8"),
        ({"train_images": np.zeros((4, 8, 8, 8), np.uint8)}, "must be uint8"),
        ({"train_images": np.zeros((4, 0, 0), np.uint8)}, "must be uint8"),
        ({"class_names": ["naïve".encode()]}, "uses the label 1"),
        ({"class_names": np.array([{}], dtype=object)}, "Cannot read"),
    ],
)
def test_bad_npz(tmp_path, changes, message):
    with pytest.raises(InputError, match=message):
        open_dataset(write_npz(tmp_path / "set.npz", **changes))


def test_a_medmnist_file(real_data):
    dataset = open_dataset(real_data("formats") / "breastmnist.npz")
    parts = [sample.part for sample in dataset.samples]
    assert [parts.count(part) for part in ("train", "validation", "test")] == [546, 78, 156]
