"""Whole studies with several findings per image."""

import csv

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from fedprompt import api
from fedprompt.client.data.dataset import Sample
from fedprompt.client.gate.disclosure import summable
from fedprompt.client.gate.policy import Policy
from fedprompt.client.task import TorchMultiLabel
from pictures import picture
from sites import seed_the_noise
from studies import Federation, study

FINDINGS = ("blue", "green", "red")
MULTI = {"task": "multi-label", "classes": (), "partition.clients": 3, "partition.scheme": "iid"}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Each finding lights up its colour. A tenth of the cells are not known."""
    folder, random, rows = tmp_path_factory.mktemp("findings"), np.random.default_rng(0), []
    for number in range(180):
        has = random.random(3) < (0.2, 0.3, 0.5)
        picture(70 + 100 * has[::-1], random).save(folder / f"{number}.png")
        rows.append([f"{number}.png", *np.where(random.random(3) < 0.1, -1, has)])
    with (folder / "labels.csv").open("w") as file:
        csv.writer(file).writerows([["image", *FINDINGS], *rows])
    return folder / "labels.csv"


def played(out, table, method, settings=None):
    return api.load_run(Federation(out, table, method, MULTI | (settings or {})).run().folder.path)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        *((method, {}) for method in ("oneshot", "probe", "hybrid")),
        *((method, {"training.epochs": 3}) for method in ("fedmap", "fedmgp", "promptfl")),
        ("fedmap", {"anchors": "measured"}),
    ],
)
def test_a_method_learns_them(table, tmp_path, method, settings):
    run = played(tmp_path / "run", table, method, settings)
    assert run.summary["auroc"] > 0.8
    pooled = run.evidence["pooled"]
    assert (pooled["images"], pooled["accuracy"]) == (
        run.summary["images"],
        run.summary["accuracy"],
    )
    assert "judged each finding by itself" in run.report().read_text()


@pytest.mark.parametrize("method", ["oneshot", "fedmap"])
def test_masking_changes_nothing(table, tmp_path, method):
    plain, masked = (
        played(tmp_path / str(on), table, method, {"secure_aggregation": on, "rounds": 1})
        for on in (False, True)
    )
    for name in ("images", "balanced_accuracy", "auroc", "train_images"):
        assert masked.summary[name] == pytest.approx(plain.summary[name], abs=1e-3)


def test_predict_evaluate_and_onnx_give_each_finding_its_own_probability(table, tmp_path):
    run = played(tmp_path / "run", table, "oneshot", {"evidence.flag": "red"})
    random, images = np.random.default_rng(1), [tmp_path / "both.png", tmp_path / "none.png"]
    for path, colour in zip(images, [(170, 70, 170), (70, 70, 70)], strict=True):
        picture(colour, random).save(path)
    both, none = rows = list(run.predict(images, uncertainty=True))
    assert (both.label, none.label, none.flagged) == ("blue|red", "", False)
    assert sum(both.probabilities.values()) > 1.5
    assert {"blue", "red"} <= {*both.candidates}
    scores = run.model().evaluate(table).scores
    assert (scores["images"] + scores["used_by_model"]["images"], scores["auroc"] > 0.95) == (
        180,
        True,
    )
    session = onnxruntime.InferenceSession(run.model().export(tmp_path / "model.onnx"))
    pixels = np.float32([np.array(Image.open(path)).transpose(2, 0, 1) / 255 for path in images])
    probabilities, labels, _ = session.run(None, {"pixels": pixels})
    expected = [list(row.probabilities.values()) for row in rows]
    np.testing.assert_allclose(probabilities, expected, atol=0.005)
    assert labels.tolist() == [[1, 0, 1], [0, 0, 0]]


def test_a_finding_that_is_not_known_gives_no_gradient():
    logits = torch.zeros(2, 3, requires_grad=True)
    TorchMultiLabel(FINDINGS).losses(
        logits, torch.tensor([[1, 0, -1], [-1, -1, -1]])
    ).sum().backward()
    assert logits.grad.tolist() == [[-0.5, 0.5, 0], [0, 0, 0]]


def test_images_that_a_sum_would_single_out_are_left_out_of_all_sums():
    kinds = (
        [{"findings": ("red",)}] * 10 + [{}] * 10 + [{"findings": ("blue",)}, {"unknown": ("red",)}]
    )
    samples = [Sample(None, str(number), **kind) for number, kind in enumerate(kinds)]
    chosen = study("oneshot", {"task": "multi-label", "classes": FINDINGS})
    assert summable(samples, chosen, Policy(), False) == samples[:20]


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("capt", {}, "made for single-label"),
    ],
)
def test_what_cannot_have_them_says_why(method, settings, message):
    with pytest.raises(api.InputError, match=message):
        study(method, settings | {"task": "multi-label"})


@pytest.mark.parametrize(
    ("method", "more"), [("oneshot", {}), ("hybrid", {}), ("fedmap", {"anchors": "measured"})]
)
def test_they_go_with_privacy(table, tmp_path, monkeypatch, method, more):
    seed_the_noise(monkeypatch)
    summary = played(tmp_path / "run", table, method, {"privacy.epsilon": 100} | more).summary
    # At the least noise multiplier, a single release cannot spend so much.
    assert (45 if method == "oneshot" else 90) < summary["epsilon"] <= 100
    assert summary["auroc"] > 0.65
