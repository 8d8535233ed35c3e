"""Cross-validation of `oneshot`, in a simulation and at real sites."""

import shutil
from collections import Counter

import numpy as np
import pytest

from fedprompt import api
from fedprompt.client.data.site_cohort import StudyCohort
from fedprompt.client.snapshots import model_path
from fedprompt.common.errors import InputError, RunError
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.queries.greeting import HelloQuery
from fedprompt.server.history import History
from fedprompt.server.report.page import render
from hospitals import Hospital, Study, write_cases
from studies import Federation

TWO = {"classes": ("amber", "blue")}


def write_noise(folder, each):
    """Images of one colour under two labels, which only a model that has seen them can tell."""
    table = write_cases(folder, {"amber": 2 * each}, 0)
    header, *rows = table.read_text().splitlines()
    rows = [row.replace("amber", "blue") for row in rows[:each]] + rows[each:]
    table.write_text("\n".join([header, *rows]))
    return table


@pytest.fixture(scope="module")
def noise(tmp_path_factory):
    return write_noise(tmp_path_factory.mktemp("folds") / "data", 20)


@pytest.fixture(scope="module")
def run(noise, tmp_path_factory):
    settings = TWO | {"folds": 5, "partition.clients": 3, "oneshot.shrinkage": 0.001}
    return Federation(tmp_path_factory.mktemp("run") / "run", noise, "oneshot", settings).run()


def test_every_patient_is_tested_once_by_a_model_that_never_saw_them(run, noise, tmp_path):
    summary = run.folder.summary()
    assert (summary["images"], summary["train_images"], summary["folds"]) == (40, 40, 5)
    assert summary["intervals"]["auroc"][0] < 0.5 and "near chance" in summary["warnings"][0]
    exported = api.load_model(api.load_run(run.folder.path).model().export(tmp_path / "m"))
    assert exported.evaluate(noise).scores["auroc"] > 0.95
    with pytest.raises(InputError, match="whom the model's own study used"):
        api.load_run(run.folder.path).model().evaluate(noise)


def test_folds_have_the_same_mix_of_classes(run):
    cases = [case for parts in run.plan.sites.values() for case in parts["train"]]
    assert {*Counter((case.fold, case.label) for case in cases).values()} == {4}


def test_the_models_are_those_of_the_pooled_patients_however_they_are_dealt(run, noise, tmp_path):
    settings = TWO | {"folds": 5, "oneshot.shrinkage": 0.001, "secure_aggregation": True}
    masked = Federation(tmp_path / "masked", noise, "oneshot", settings).run()
    mine, theirs = (each.folder.checkpoint().strategy_arrays["weights"] for each in (run, masked))
    assert (
        len(mine) == 6 and masked.folder.summary()["accuracy"] == run.folder.summary()["accuracy"]
    )
    np.testing.assert_allclose(theirs, mine, atol=1e-3 * abs(mine).max())
    other = Federation(tmp_path / "two", noise, "oneshot", settings | {"folds": 2}).run()
    np.testing.assert_allclose(other.prompts["weights"], mine[-1], atol=1e-3 * abs(mine).max())


def test_the_report_says_what_was_scored(run):
    history = History.read(run.folder)
    page = render(History(**vars(history) | {"evidence": run.folder.evidence()})).decode()
    assert "5-fold cross-validation" in page and "AUROC by patient" in page
    assert "near chance" in page and run.folder.evidence()["pooled"]["coverage"] is None
    assert ModelFile.read(run.folder.model_path).calibration.candidate_log_odds


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("fedmap", {}, "folds needs --method oneshot"),
        ("oneshot", {"privacy.epsilon": 8}, "folds cannot go with privacy"),
        ("oneshot", {"oneshot.leave_one_out": True}, "a study with folds holds none out"),
    ],
)
def test_what_cannot_be_cross_validated_is_refused(noise, tmp_path, method, settings, message):
    with pytest.raises(InputError, match=message):
        Federation(tmp_path / "run", noise, method, TWO | {"folds": 5} | settings)


def hospitals(root, counts, **rules):
    tables = [write_cases(root / f"data{n}", counts, n) for n in range(3)]
    rules = {"feature_sums": "clear"} | rules
    return [
        Hospital(f"h{n}", t, root / f"state{n}", {"case": "auto"}, **rules)
        for n, t in enumerate(tables)
    ]


def folds_at(hospital, study):
    rows = StudyCohort.read(hospital.state / study.folder.info().id).rows
    return {row.case: row.fold for row in rows.values()}


def test_a_real_site_owns_its_folds(tmp_path):
    sites = hospitals(tmp_path, {"amber": 15, "blue": 15})
    first = Study(tmp_path / "a", sites, "oneshot", TWO | {"folds": 3}).run()
    summary = first.folder.summary()
    assert (summary["images"], summary["auroc"], summary["unit"]) == (90, 1, "case")
    assert [summary["sites"][site.name]["train_images"] for site in sites] == [30] * 3
    kept = ModelFile.read(model_path(sites[0].state / first.folder.info().id, False))
    assert kept.calibration == ModelFile.read(first.folder.model_path).calibration

    second = Study(tmp_path / "b", sites, "oneshot", TWO | {"folds": 3, "seed": 7}).run()
    assert folds_at(sites[0], second) == folds_at(sites[0], first)
    # A new patient moves nobody, and another sum of these patients waits for a decision.
    new = write_cases(tmp_path / "new", {"amber": 1}, 9)
    shutil.copy(new.with_name("P0_0.png"), sites[0].data.with_name("A1_0.png"))
    sites[0].data.write_text(sites[0].data.read_text() + "\nA1,amber")
    data = sites[0].started().parts_for
    third = Study(tmp_path / "c", sites, "oneshot", TWO | {"folds": 3})
    query = HelloQuery(**third.folder.info().heading())
    now = {case.name: case.fold for case in data(query)["train"]}
    assert now == folds_at(sites[0], first) | {"A1": 0}
    for name, settings in (
        ("d", {"folds": 2}),
        ("e", {}),
        ("f", {"folds": 3, "data.case_images": 3}),
    ):
        with pytest.raises(RunError, match="overlap"):
            Study(tmp_path / name, sites[1:], "oneshot", TWO | settings).run()


def test_each_fold_s_sum_obeys_the_thresholds(tmp_path):
    sites = hospitals(tmp_path, {"amber": 15, "blue": 15, "green": 7})
    settings = {"classes": ("amber", "blue", "green")}
    with pytest.raises(RunError, match="min_summed_images"):
        Study(tmp_path / "five", sites, "oneshot", settings | {"folds": 5}).run()
    summary = (
        Study(tmp_path / "three", sites, "oneshot", settings | {"folds": 3}).run().folder.summary()
    )
    # Only one fold of a site has three green patients. All are tested all the same.
    assert summary["train_counts"] == [45, 45, 9] and summary["images"] == 111
    assert "green (9 of 21)" in summary["warnings"][0]


def test_no_features_leave_whose_difference_from_the_folds_is_one_patient_s(tmp_path):
    """With two sites a calibration is of round numbers, so it lacks one of 16 patients."""
    sites, asked = hospitals(tmp_path, {"amber": 16, "blue": 15})[:2], []

    def claim_features(partition, request, reply):
        body = reply.content["body"]
        body["json"] = body["json"].replace('"offers_features":false', '"offers_features":true')
        if "signals" in reply.content["arrays"]:
            asked.append(reply.content["arrays"]["signals"].numpy())
        return reply

    Study(tmp_path / "run", sites, "oneshot", TWO | {"folds": 3}).run(claim_features)
    assert [each.any() for each in asked] == [False, False]
