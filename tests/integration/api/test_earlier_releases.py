"""`format-1/` holds what the first release wrote: a run on `tiny` and one of its requests.

`clip/` is its FedMGP under the name of a real CLIP, with the `l2` term and codes for class names.
Beside the run of one round are the logits that it gave then, and after a second round.
"""

import json
import shutil

import numpy as np
import pytest

from fedprompt import api
from fedprompt.client.model import store
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import amend
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation import launch
from fedprompt.simulation.comparison import running
from fedprompt.simulation.comparison.design import Design
from fedprompt.simulation.preparation import plan_resumed
from models import write_clip
from pictures import COLOURS, write_class_folders
from studies import STORED


def test_its_run_predicts_reports_and_resumes(tmp_path, tiny):
    folder = RunFolder(shutil.copytree(STORED / "run", tmp_path / "run"))
    data, run = write_class_folders(tmp_path / "pictures", 6), api.load_run(folder.path)
    held = json.loads((folder.path / "splits.json").read_text())["sites"]["site-1"]["test"]
    guesses = run.predict([data / name for name in held], site="site-1")
    right = sum(guess.label == label for guess, label in zip(guesses, held.values(), strict=True))
    assert right / len(held) == run.summary["sites"]["site-1"]["personal"]["accuracy"]
    assert "FedMAP" in run.report().read_text()
    plan_resumed(folder, {"data.path": str(data), "rounds": 2}, Observer()).write(folder)
    launch.in_this_process(folder, Observer(), threads=1)
    assert run.summary["rounds_completed"] == 2


@pytest.fixture
def coded(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDPROMPT_HOME", str(tmp_path / "home"))
    with store.staging() as staged:
        store.install("ViT-B-32:openai", write_clip(staged))
    colours = dict(zip(("bcc", "mel", "nv"), COLOURS.values(), strict=False))
    return write_class_folders(tmp_path / "pictures", 6, colours=colours)


def test_its_run_on_clip_keeps_its_prompts_loss_and_defaults(tmp_path, coded):
    folder = RunFolder(shutil.copytree(STORED / "clip/run", tmp_path / "run"))
    expected = json.loads((STORED / "clip/logits.json").read_text())

    def logits():
        found = api.load_run(folder.path).predict(sorted(coded.glob("*/0.png")))
        return [list(prediction.logits.values()) for prediction in found]

    np.testing.assert_allclose(logits(), expected["round_1"], atol=1e-4)
    plan_resumed(folder, {"data.path": str(coded), "rounds": 2}, Observer()).write(folder)
    launch.in_this_process(folder, Observer(), threads=1)
    np.testing.assert_allclose(logits(), expected["round_2"], atol=1e-4)


def test_its_comparison_gives_further_runs_the_defaults_that_it_began_with(tmp_path, coded):
    shared = {"backbone.model": "ViT-B-32:openai", "data.path": str(coded), "rounds": 1}
    shared |= {"partition.clients": 2, "compute.precision": "fp32"}
    shared |= {"fedmgp.diversity": "l2", "fedmgp.diversity_weight": 10}
    stored = {"format": 1, "names": ["fedmgp"], "seeds": 1, "shared": shared, "only": {}}
    (tmp_path / "comparison.json").write_text(json.dumps(stored))
    first = RunFolder(shutil.copytree(STORED / "clip/run", tmp_path / "fedmgp/seed-0"))
    design = Design.read(tmp_path).amended(None, None, 2, {})
    ((_, added),) = running.plan_runs(design, tmp_path, Observer())
    assert added.info.study == amend(first.info().study, {"data.path": str(coded), "seed": 1})


def test_a_run_that_had_changed_a_removed_setting_opens_but_trains_no_further(tmp_path, tiny):
    folder = RunFolder(shutil.copytree(STORED / "run", tmp_path / "run"))
    stored = json.loads(folder.info_path.read_text())
    stored["study"]["training"]["max_gradient_norm"] = 2.0
    folder.info_path.write_text(json.dumps(stored))
    values = {"data.path": str(write_class_folders(tmp_path / "pictures", 6))}
    plan_resumed(folder, values, Observer()).write(folder)
    assert api.load_run(folder.path).summary["rounds_completed"] == 1
    with pytest.raises(api.InputError, match=r"ran with training\.max_gradient_norm = 2"):
        plan_resumed(folder, values | {"rounds": 2}, Observer())
