"""A personal model allows for its site's class shares, and gives away none that were hidden."""

import numpy as np
import pytest

from exports import assert_exports_alike, write_images
from fedprompt import api
from fedprompt.client import inference
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import given_values, resolve
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation import launch
from fedprompt.simulation.preparation import plan_new
from learning import make_learner
from pictures import CLASSES, write_class_folders
from studies import Federation, study

SKEWED = {"partition.clients": 3, "partition.alpha": 0.2}


@pytest.fixture(scope="module")
def alike(tmp_path_factory):
    """The classes look the same, so only their shares can tell anything."""
    root = tmp_path_factory.mktemp("alike")
    for seed, (part, count) in enumerate({"train": 30, "val": 6, "test": 20}.items()):
        write_class_folders(root / part, count, seed, dict.fromkeys(CLASSES, (120, 120, 120)))
    return root


def logits(model, image):
    (row,) = model.predict(image)
    return np.array(list(row.logits.values()))


def test_a_site_scores_what_predict_gives_and_gains_from_its_shares(alike, tmp_path):
    federation = Federation(tmp_path / "run", alike, "oneshot", SKEWED).run()
    run = api.load_run(tmp_path / "run")
    assert run.summary["personal"]["accuracy"] > run.summary["accuracy"] + 0.15
    for site, parts in federation.plan.sites.items():
        rows = run.predict([alike / sample.name for sample in parts["test"]], site=site)
        hits = [row.label == row.path.split("/")[-2] for row in rows]
        assert np.mean(hits) == pytest.approx(run.summary["sites"][site]["personal"]["accuracy"])


def test_an_exported_personal_model_keeps_the_shares(alike, tmp_path):
    federation = Federation(tmp_path / "run", alike, "oneshot", SKEWED).run()
    run, image = api.load_run(tmp_path / "run"), write_images(tmp_path / "new", 32, 32)[0]
    own = api.load_model(run.model("site-1").export(tmp_path / "own.safetensors"))
    labels = [sample.label for sample in federation.plan.sites["site-1"]["train"]]
    expected = np.log([labels.count(name) + 1 for name in CLASSES])
    assert logits(own, image) - logits(run.model(), image) == pytest.approx(expected, abs=1e-4)
    assert_exports_alike(own, tmp_path)


def test_a_study_can_validate_an_exported_personal_model(alike, tmp_path):
    Federation(tmp_path / "run", alike, "oneshot", SKEWED).run()
    exported = api.load_run(tmp_path / "run").model("site-1").export(tmp_path / "own.safetensors")
    data = write_class_folders(tmp_path / "new", 8, 9, dict.fromkeys(CLASSES, (120, 120, 120)))
    settings = {"given_model": exported, "data.path": data, "partition.clients": 1}
    (folder := RunFolder(tmp_path / "validation")).path.mkdir()
    plan_new(resolve(given_values(None, settings)), Observer()).write(folder)
    launch.in_this_process(folder, Observer(), 1)
    expected = api.load_model(exported).evaluate(data).scores
    for name in ("accuracy", "auroc", "brier"):
        assert folder.summary()[name] == pytest.approx(expected[name], abs=1e-4)
    assert folder.summary()["confusion"] == [*map(list, expected["confusion"])]


def test_in_a_cross_validation_a_site_s_model_is_the_one_that_was_scored(alike, tmp_path):
    Federation(tmp_path / "run", alike, "oneshot", SKEWED | {"folds": 2}).run()
    run, image = api.load_run(tmp_path / "run"), write_images(tmp_path / "new", 32, 32)[0]
    assert run.summary["personal"]["confusion"] == run.summary["confusion"]
    assert logits(run.model("site-1"), image) == pytest.approx(logits(run.model(), image))


def test_a_finding_that_a_site_does_not_label_is_not_ruled_out(tiny):
    learner = make_learner(tiny, study("oneshot", {"task": "multi-label"}))
    prior = inference.personal_model(learner, {}, (10, 50, 0, 0), 100)[inference.LOG_PRIOR]
    assert prior.tolist() == pytest.approx([np.log(11.5 / 91.5), 0, 0, 0])


@pytest.mark.parametrize(("novel", "expected"), [((), True), ("half", False)])
def test_only_novel_classes_that_exist_switch_the_default_off(novel, expected):
    assert study("fedmgp", {"partition.novel_classes": novel}).personal_prior == expected


@pytest.mark.parametrize(
    "settings",
    [
        {"personal_prior": False},
        {"secure_aggregation": True},
        {"privacy.epsilon": 1000},
        {"partition.policy": "label_counts = false"},
    ],
)
def test_counts_that_stay_hidden_do_not_shape_the_scores(pictures, tmp_path, monkeypatch, settings):
    if rules := settings.get("partition.policy"):
        (tmp_path / "policy.toml").write_text(rules)
        settings = settings | {"partition.policy": str(tmp_path / "policy.toml")}
    scored, classifier = [], inference.model_classifier
    monkeypatch.setattr(
        inference, "model_classifier", lambda *given: scored.append(given[1]) or classifier(*given)
    )
    Federation(tmp_path / "run", pictures, "vpt", {"rounds": 1} | settings).run()
    assert scored
    assert not any(inference.LOG_PRIOR in model for model in scored)
