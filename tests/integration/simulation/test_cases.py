"""Methods learn from cases of several images, and a model is scored and used by case."""

import shutil

import numpy as np
import pytest
import torch

from fedprompt import api
from fedprompt.client.answers.sums import sum_features
from fedprompt.client.data.cohort import Cohort
from fedprompt.client.learners.base import LocalState
from fedprompt.client.privacy.gradients import per_image
from fedprompt.client.training import backward
from fedprompt.common.errors import InputError
from fedprompt.simulation.forecast import announce
from fedprompt.simulation.partitioning.assignment import export_sites
from hospitals import write_cases
from learning import batch_of, first_round, make_learner
from pictures import CLASSES
from scans import read_cases, seen_of
from studies import METHODS, Federation, study
from volumes import SAGITTAL, volume, write_frames, write_nifti, write_series


class Notes(api.Observer):
    def __init__(self):
        self.said = []
        self.note = self.said.append


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    counts, root = dict.fromkeys(CLASSES, 12), tmp_path_factory.mktemp("cases") / "data"
    return write_cases(root, counts, 0, lambda number: (1, 2, 3, 11)[number % 4])


@pytest.fixture(scope="module")
def cases(table):
    return list(read_cases(table)[1].values())[::5]


@pytest.mark.parametrize("method", [*METHODS, "oneshot"])
def test_a_case_s_logits_are_the_mean_of_its_images(tiny, cases, method):
    learner = make_learner(tiny, study(method))
    prompts = {name: value + 0.1 * value.cos() for name, value in learner.first_prompts().items()}
    classifier = learner.classifier(prompts, CLASSES)
    with torch.no_grad():
        each = torch.stack([classifier(case.images).mean(0) for case in cases])
        torch.testing.assert_close(classifier(cases), each, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("mode", ["pooled", "read-only", "full"])
def test_private_gradients_by_case_add_up_to_the_plain_one(tiny, cases, mode):
    settings = {"backbone.prompt_mode": mode, "privacy.epsilon": 8}
    learner = make_learner(tiny, study("vpt", settings))
    received, batch = first_round(learner, cases), batch_of(learner, cases)
    state = LocalState({k: v.clone().requires_grad_() for k, v in received.prompts.items()})
    each = torch.cat([own["visual"] for own in per_image(learner, state, batch, received)])
    backward(learner, state, batch, received)
    assert len(each) == len(cases)
    torch.testing.assert_close(each.mean(0), state.prompts["visual"].grad, atol=1e-4, rtol=1e-3)


def test_each_case_weighs_the_same_in_the_sums(tiny, cases):
    learner = make_learner(tiny, study("oneshot"))
    given = {"class_weights": torch.ones(4)}
    found = sum_features("moments", learner, cases, given, lambda *_: None)
    features = [learner.summed_features(case.images).double().numpy() for case in cases]
    assert found["counts"].sum() == pytest.approx(len(cases))
    np.testing.assert_allclose(found["sums"].sum(0), sum(f.mean(0) for f in features), atol=1e-6)
    gram = sum(each.T @ each / len(each) for each in features)
    np.testing.assert_allclose(found["gram"], gram[np.tri(len(gram), dtype=bool)], atol=1e-6)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("fedmgp", {"rounds": 5}),
        ("capt", {"secure_aggregation": True, "rounds": 5}),
        ("fedmap", {"training.views": 2, "anchors": "measured"}),
        ("oneshot", {"privacy.epsilon": 1000}),
    ],
)
def test_a_study_learns_and_counts_by_case(tmp_path, table, method, settings):
    values = {
        "partition.clients": 3,
        "partition.scheme": "iid",
        "training.batch_size": 4,
    } | settings
    run = Federation(tmp_path / "run", table, method, values).run()
    summary, tested = run.folder.summary(), sum(len(s["test"]) for s in run.plan.sites.values())
    assert summary["images"] == tested < 20 and summary["balanced_accuracy"] > 0.6
    announce([(run.plan, 0)], notes := Notes())
    assert "it will take" in notes.said[0]
    assert summary["unit"] == "case" or "privacy.epsilon" in settings


def test_predict_and_evaluate_go_by_case_and_a_stored_cohort_gives_the_same_images(tmp_path, table):
    data = shutil.copytree(table.parent, tmp_path / "data") / table.name
    run = Federation(tmp_path / "run", data, "oneshot", {"data.case_images": 4}).run()
    model = api.load_run(run.folder.path).model()
    rows = {row.path: row.label for row in model.predict(data)}
    assert rows == {f"P{number}": CLASSES[number // 12] for number in range(48)}
    scores = model.evaluate(data).scores
    assert (scores["images"], scores["unit"]) == (run.folder.summary()["images"], "case")

    cohort = Cohort.read(run.folder.path)
    sites, novel = cohort.open(run.plan.info.study)
    export_sites(sites, tmp_path / "out", False)
    for site, parts in run.plan.sites.items():
        planned = sorted(seen_of(case).tobytes() for part in parts.values() for case in part)
        assert sorted(seen_of(c).tobytes() for p in sites[site].values() for c in p) == planned
        written = read_cases(tmp_path / "out" / site / "labels.csv")[1].values()
        assert sorted(seen_of(case).tobytes() for case in written) == planned
    cohort.require_same_pixels(sites, novel)
    shutil.copy(data.with_name("P0_0.png"), data.with_name("P3_9.png"))
    with pytest.raises(InputError, match="has changed"):
        cohort.require_same_pixels(*cohort.open(run.plan.info.study))


def test_a_volume_gets_one_prediction_in_all_three_forms(tmp_path):
    for number in range(24):
        label, values = ("plain", "bar")[number % 2], volume(number, bright=number % 2)
        write_series(tmp_path / f"data/{label}/s{number}", values, PatientID=f"p{number}")
    settings = {"classes": ("plain", "bar"), "partition.clients": 2}
    run = Federation(tmp_path / "run", tmp_path / "data", "oneshot", settings).run()
    values, new = volume(99, bright=True), tmp_path / "new"
    write_series(new / "series", values, flips=(0,))
    write_frames(new / "frames.dcm", values, flips=(1,))
    write_nifti(new / "volume.nii.gz", values, axes=SAGITTAL, flips=(2,))
    rows = list(api.load_run(run.folder.path).model().predict(new))
    assert [row.path for row in rows] == [
        str(new / n) for n in ("frames.dcm", "volume.nii.gz", "series")
    ]
    assert {row.label for row in rows} == {"bar"}
    assert rows[0].logits == rows[1].logits == rows[2].logits
    report = api.check(tmp_path / "data", sheet=tmp_path / "sheet.png")
    assert (report.cases, report.images, sum(report.case_parts.values())) == (24, 144, 24)
