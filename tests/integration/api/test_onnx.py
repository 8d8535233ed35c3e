import csv
import json
import runpy
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import imagecodecs
import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torchvision import transforms

from exports import metadata, open_session, pixels_of, untrained, write_images
from fedprompt import api
from fedprompt.cli.main import main
from fedprompt.client.learners.linear import FixedLearner
from fedprompt.client.model.pixel_encoder import PixelEncoder
from fedprompt.client.onnx import checking, export
from fedprompt.client.onnx.preprocessing import find_preprocessing, find_resizing
from fedprompt.common.statistics.calibration import Calibration, OperatingPoint
from fedprompt.common.tasks.single_label import SingleLabel
from models import write_fp16_clip
from pictures import CLASSES
from studies import EXAMPLES, ROOT

_WITHOUT_TORCH = (
    "import runpy, sys; sys.modules.update(torch=None, fedprompt=None, onnx=None); "
    "del sys.argv[0]; runpy.run_path(sys.argv[0], run_name='__main__')"
)


def logits_of(file, images):
    return np.array([list(each.logits.values()) for each in api.Model(file).predict(images)])


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    """A calibrated model with packed weights, which its side stream reads a second time."""
    root = tmp_path_factory.mktemp("onnx")
    backbone = write_fp16_clip(root / "backbone")
    settings = {"backbone.model": f"local-dir:{backbone}", "backbone.prompt_mode": "read-only"}
    settings["data.window"] = [40, 400]
    file, images = untrained("vpt", settings), write_images(root / "images", 32, 32, 6)
    logits = logits_of(file, images)
    # The offset makes the most probable class another than the label.
    index = int(logits.max(0).argmin())
    calibration = Calibration(temperature=2, offsets=tuple(4.0 * (np.arange(4) == index)))
    middle = np.median(calibration.log_odds(logits)[:, index])
    point = OperatingPoint(index=index, sensitivity=0.95, log_odds=middle)
    calibration = calibration.model_copy(update={"operating_point": point})
    file = replace(file, calibration=calibration)
    path = api.Model(file).export(root / "new/model.ONNX")
    return SimpleNamespace(path=path, file=file, images=images, logits=logits, root=root)


@pytest.fixture(scope="module")
def plain():
    return untrained("zeroshot")


@pytest.mark.parametrize("count", [1, 6])
def test_the_outputs_follow_the_calibration(exported, count):
    calibration, logits = exported.file.calibration, exported.logits[:count]
    pixels = pixels_of(exported.images[:count])
    probabilities, labels, flagged = open_session(exported.path).run(None, {"pixels": pixels})
    expected, point = np.exp(calibration.log_probabilities(logits)), calibration.operating_point
    np.testing.assert_allclose(probabilities, expected, atol=1e-3)
    assert labels.tolist() == logits.argmax(1).tolist() != expected.argmax(1).tolist()
    assert flagged.tolist() == (expected[:, point.index] >= point.probability).tolist()


def test_the_file_describes_itself(exported):
    session, point = open_session(exported.path), exported.file.calibration.operating_point
    ends = [*session.get_inputs(), *session.get_outputs()]
    assert [(each.name, each.type, each.shape) for each in ends] == [
        ("pixels", "tensor(float)", ["N", 3, 32, 32]),
        ("probabilities", "tensor(float)", ["N", 4]),
        ("label", "tensor(int64)", ["N"]),
        ("flagged", "tensor(bool)", ["N"]),
    ]
    about = metadata(session)
    assert json.loads(about["classes"]) == list(CLASSES)
    assert (about["method"], about["backbone"], about["side"]) == ("vpt", "local-dir", "32")
    assert json.loads(about["window"]) == [40, 400]
    assert about["flagged_class"] == CLASSES[point.index]


def test_the_file_holds_the_image_tower_once_and_nothing_of_this_machine(exported):
    content = exported.path.read_bytes()
    onnx.checker.check_model(content, full_check=True)
    for private in (exported.root, ROOT, sys.prefix, '.py"', "stack_trace", "pkg.torch"):
        assert str(private).encode() not in content
    stored = sum(np.prod(each.dims) for each in onnx.load_from_string(content).graph.initializer)
    tower = export.load_learner(exported.file).backbone.network.visual
    assert 0.8 < stored / sum(weight.numel() for weight in tower.parameters()) < 1.15


def test_the_example_runs_without_torch(exported, tmp_path):
    images = [exported.images[0], *write_images(tmp_path / "wide", 128, 64, 2)]
    faded = Image.open(images[0])
    faded.putalpha(Image.linear_gradient("L").resize(faded.size))
    faded.save(tmp_path / "faded.png")
    Image.open(images[0]).quantize(4).save(tmp_path / "palette.png", transparency=0)
    images += [tmp_path / "faded.png", tmp_path / "palette.png"]
    script = [sys.executable, "-c", _WITHOUT_TORCH, EXAMPLES / "onnx_predict.py"]
    output = subprocess.check_output([*script, exported.path, *images], text=True, timeout=60)
    header, *rows = csv.reader(output.splitlines())
    assert header == ["path", "label", *CLASSES, "flagged"]
    logits = logits_of(exported.file, images)
    expected = np.exp(exported.file.calibration.log_probabilities(logits))
    np.testing.assert_allclose(np.array([r[2:-1] for r in rows], float), expected, atol=0.005)
    assert [row[1] for row in rows] == [CLASSES[label] for label in logits.argmax(1)]


def test_the_example_pools_a_folder_as_one_case(exported, tmp_path):
    images, example = write_images(tmp_path / "case", 64, 64, 3), EXAMPLES / "onnx_predict.py"
    session, calibration = open_session(exported.path), exported.file.calibration
    found = runpy.run_path(example)["classify"](session, tmp_path / "case", metadata(session))
    logits = logits_of(exported.file, images).mean(0, keepdims=True)
    np.testing.assert_allclose(
        found[0], np.exp(calibration.log_probabilities(logits))[0], atol=0.005
    )
    point = calibration.operating_point
    assert found[1:] == [
        logits.argmax(),
        calibration.log_odds(logits)[0, point.index] >= point.log_odds,
    ]


def test_the_example_refuses_what_it_would_read_otherwise(exported, tmp_path):
    read_pixels = runpy.run_path(EXAMPLES / "onnx_predict.py")["read_pixels"]
    about, image = metadata(open_session(exported.path)), Image.open(exported.images[0])
    image.save(tmp_path / "pages.tif", save_all=True, append_images=[image])
    (tmp_path / "ct.dcm").write_bytes(bytes(128) + b"DICM")
    (tmp_path / "deep.png").write_bytes(imagecodecs.png_encode(np.ones((4, 4, 3), np.uint16)))
    for name, words in (("pages.tif", "pages"), ("ct.dcm", "40.*400"), ("deep.png", "8 bits")):
        with pytest.raises(SystemExit, match=words):
            read_pixels(tmp_path / name, about)


def test_the_command_exports_and_never_replaces(plain, tmp_path, monkeypatch, capsys):
    source, out = api.Model(plain).export(tmp_path / "model"), tmp_path / "model.onnx"
    monkeypatch.setattr(sys, "argv", ["fedprompt", "export", str(source), "--out", str(out)])
    for code, message in ((0, "Wrote"), (2, "already exists")):
        with pytest.raises(SystemExit) as ended:
            main()
        assert (ended.value.code, message in "".join(capsys.readouterr())) == (code, True)
    assert [each.name for each in open_session(out).get_outputs()] == ["probabilities", "label"]


def _too_large(patch):
    patch.setattr(export, "MOST_BYTES", 1000)
    patch.setattr(export, "trace", None)


def _wrong_features(patch):
    patch.setattr(PixelEncoder, "features", lambda self, s: s[0].source.values[:, 0, 0] / 8)


def _opens_images(patch):
    def classifier(self, prompts, classes):
        return lambda samples: torch.ones(len([each.open() for each in samples]), len(classes))

    patch.setattr(FixedLearner, "classifier", classifier)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(_too_large, "under 2 GB"), (_wrong_features, "are off"), (_opens_images, "opens images")],
)
def test_a_refusal_leaves_no_file(plain, tmp_path, monkeypatch, spoil, message):
    spoil(monkeypatch)
    with pytest.raises(api.InputError, match=message):
        api.Model(plain).export(tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_the_check_sees_an_error_that_confidence_hides():
    task = SingleLabel("ab")
    calibration, logits = Calibration.identity(task), np.array([[20.0, 0]])
    wrong = np.exp(calibration.log_probabilities(logits / 2))
    assert "small probabilities" in checking._difference(
        logits, task, calibration, wrong, np.array([0])
    )


def backbone_with(*steps):
    normalize = transforms.Normalize((0.1, 0.2, 0.3), (0.2, 0.3, 0.4))
    preprocess = transforms.Compose([*steps, normalize])
    return SimpleNamespace(name="made-up", image_size=32, preprocess=preprocess)


@pytest.mark.parametrize(
    ("size", "side", "fit"), [(32, 32, "crop"), (35, 35, "crop"), ((37, 37), 37, "stretch")]
)
def test_the_side_is_that_before_the_crop(size, side, fit):
    resize, crop = transforms.Resize(size), transforms.CenterCrop(32)
    backbone = backbone_with(resize, crop, transforms.ToTensor(), lambda rgb: rgb.flip(0))
    preprocessing = find_preprocessing(backbone)
    assert (preprocessing.side, preprocessing.channels) == (side, [2, 1, 0])
    assert find_resizing(backbone, preprocessing) == (fit, "bilinear")


def test_other_preprocessing_is_refused():
    with pytest.raises(api.InputError, match="does more to an image"):
        find_preprocessing(backbone_with(transforms.Resize(32), transforms.ToTensor(), torch.sqrt))
