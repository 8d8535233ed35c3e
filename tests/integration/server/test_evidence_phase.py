"""Clinical scores, calibration and validation elsewhere, from a study's end to `predict`."""

import csv
import io
import json
import re
import shutil
from dataclasses import replace

import numpy as np
import pytest
from flwr.app import Message
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from fedprompt import api
from fedprompt.cli import display
from fedprompt.cli import models as model_commands
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.observer import Observer
from fedprompt.common.queries.evaluation import ScoreQuery
from fedprompt.common.settings.loading import given_values, resolve
from fedprompt.common.statistics.calibration import Calibration
from fedprompt.common.wire.messages import Failure, FailureReply, holds, pack, unpack
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation import launch
from fedprompt.simulation.preparation import plan_new, plan_resumed
from pictures import picture, write_class_folders
from studies import METHODS, STORED, Federation

COLOURS = {"=benign": (120, 120, 120), "mel": (126, 120, 116), "rare": (120, 128, 122)}
HEADLINES = ("images", "balanced_accuracy", "auroc", "average_precision", "brier", "ece")


def write_table(folder, sites, seed=0):
    random, rows = np.random.default_rng(seed), []
    folder.mkdir()
    for number in range(150 * len(sites)):
        label = random.choice(list(COLOURS), p=[0.6, 0.3, 0.1])
        colour = COLOURS[label] + random.normal(0, 3, 3)
        row = [label, f"{seed}-{number}", sites[number % len(sites)], "FM"[number % 5 > 1]]
        for view in range(random.integers(1, 3)):
            picture(colour, random).save(folder / f"{number}-{view}.png")
            rows.append([f"{number}-{view}.png", *row, 20 + number % 60])
    with (folder / "labels.csv").open("w") as file:
        csv.writer(file).writerows([["image", "label", "patient", "site", "Sex", "age"], *rows])
    return folder / "labels.csv"


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("tables") / "three", ["north", "south", "west"])


@pytest.fixture(scope="module")
def elsewhere(tmp_path_factory):
    return write_table(tmp_path_factory.mktemp("tables") / "fourth", ["east"], 1)


def federation(out, table, method="oneshot", **settings):
    usual = {"classes": (), "partition.clients": None, "data.validation_share": 0.3}
    return Federation(out, table, method, usual | {"evidence.flag": "melanoma"} | settings)


@pytest.fixture(scope="module")
def run(table, tmp_path_factory):
    return api.load_run(federation(tmp_path_factory.mktemp("r") / "run", table).run().folder.path)


def test_the_scores_are_those_of_predict_on_the_test_images(run, table):
    sites = json.loads((run.path / "splits.json").read_text())["sites"]
    truth = {name: label for parts in sites.values() for name, label in parts["test"].items()}
    rows = list(run.predict([table.parent / name for name in truth], uncertainty=True))
    pooled, labels = run.evidence["pooled"], np.array(list(truth.values()))
    for name in COLOURS:
        expected = roc_auc_score(labels == name, [row.probabilities[name] for row in rows])
        assert pooled["per_class"][name]["auroc"] == pytest.approx(expected, abs=0.002)
    assert run.summary["auroc"] == pooled["auroc"] > 0.7
    assert run.summary["balanced_accuracy"] == pytest.approx(pooled["balanced_accuracy"])
    pairs = list(zip(rows, labels, strict=True))
    assert pooled["coverage"] == pytest.approx(np.mean([t in row.candidates for row, t in pairs]))
    assert pooled["unfamiliar"] == pytest.approx(np.mean([row.unfamiliar for row in rows]))
    flagged = np.mean([row.flagged for row, true in pairs if true == "mel"])
    assert pooled["operating_point"]["sensitivity"] == pytest.approx(flagged)
    assert sum(site["images"] for site in run.evidence["sites"].values()) == len(rows)
    groups = pooled["subgroups"]
    assert groups["sex: female"]["images"] + groups["sex: male"]["images"] == len(rows)
    assert all(site["without"] and site["alone"] for site in run.summary["sites"].values())


def test_calibration_by_class_is_that_of_predict(run, table):
    sites = json.loads((run.path / "splits.json").read_text())["sites"]
    truth = {name: label for parts in sites.values() for name, label in parts["test"].items()}
    rows = list(run.predict([table.parent / name for name in truth]))
    for name, own in run.evidence["pooled"]["per_class"].items():
        has = np.array([*truth.values()]) == name
        risk = np.array([row.probabilities[name] for row in rows])
        error = np.abs(np.bincount((risk * 15).astype(int).clip(max=14), risk - has)).sum()
        fit = LogisticRegression(C=1e12, tol=1e-10).fit(np.log(risk / (1 - risk))[:, None], has)
        assert own["ece"] == pytest.approx(error / len(has), abs=1e-4)
        assert own["observed_over_expected"] == pytest.approx(has.sum() / risk.sum(), abs=1e-4)
        assert own["calibration_slope"] == pytest.approx(fit.coef_.item(), rel=0.01)


def test_the_report_has_one_interval_and_says_what_it_counts(run, table, capsys):
    page, pooled = " ".join(run.report().read_text().split()), run.evidence["pooled"]
    low, high = pooled["intervals"]["accuracy"]
    card = page.partition('class="card global"')[2].partition("</div>")[0]
    assert f"95% interval {low * 100:.1f}\N{EN DASH}{high:.1%}" in card
    assert "of single images, not of patients" in page and "too narrow" not in page
    display.print_summary(run.summary, run.path)
    assert "of single images, not of patients" in capsys.readouterr().out
    cohort = json.loads((run.path / "splits.json").read_text())
    for name in (*COLOURS, "All"):
        expected = [
            len(
                {
                    cohort["patients"][n]
                    for site in cohort["sites"].values()
                    for n, label in site[part].items()
                    if name in (label, "All")
                }
            )
            for part in ("train", "validation", "test")
        ]
        row = re.search(f">{name}</th>(.*?)</tr>", page.partition('id="patients"')[2])[1]
        assert [*map(int, re.findall(r"\d+", row))] == expected
    assert "usable images<br>of 450 patients" in page


@pytest.mark.parametrize("shift", [0, 2])
def test_predict_says_once_how_often_the_label_is_not_the_most_probable(
    run, table, tmp_path, capsys, shift
):
    calibration = Calibration(temperature=1, offsets=(shift, 0, 0))
    file = replace(ModelFile.read(run.path / "model.safetensors"), calibration=calibration)
    file.write(tmp_path / "m.safetensors")
    (tmp_path / "broken.png").write_text("no image")
    paths = [*sorted(table.parent.glob("1*.png")), tmp_path / "broken.png"]
    with pytest.raises(api.InputError, match=r"broken\.png"):
        model_commands.predict(tmp_path / "m.safetensors", paths)
    shown = capsys.readouterr()
    header, *rows = csv.reader(io.StringIO(shown.out))
    count = sum(row[1] != header[2 + np.argmax([*map(float, row[2:])])] for row in rows)
    assert bool(count) == bool(shift) == shown.err.count("most probable")
    assert not shift or f"in {count} of {len(rows)} rows" in shown.err


def test_a_site_left_out_is_scored_on_the_model_of_the_others(table, tmp_path):
    fixed = {"oneshot.shrinkage": 1, "training.views": 1}
    whole = federation(tmp_path / "whole", table, **fixed).run().folder
    splits = json.loads((whole.path / "splits.json").read_text())["sites"]
    for site, parts in splits.items():
        for name, label in parts["test" if site == "west" else "train"].items():
            place = tmp_path / "data" / ("test" if site == "west" else "train") / label
            place.mkdir(parents=True, exist_ok=True)
            shutil.copy(table.parent / name, place)
    shutil.copytree(tmp_path / "data/test", tmp_path / "data/val")
    others = federation(tmp_path / "others", tmp_path / "data", **fixed).run().folder.summary()
    without = whole.summary()["sites"]["west"]["without"]
    assert without["accuracy"] == pytest.approx(others["accuracy"], abs=0.03)


def test_evaluate_and_a_study_of_a_given_model_agree_at_a_new_site(run, elsewhere, tmp_path):
    exported = run.model().export(tmp_path / "model.safetensors")
    scores = api.load_model(exported).evaluate(elsewhere).scores
    settings = {"given_model": exported, "data.path": elsewhere, "partition.clients": 3}
    settings |= {"partition.scheme": "iid", "partition.policy": "default"}
    (tmp_path / "run").mkdir()
    plan_new(resolve(given_values(None, settings)), Observer()).write(RunFolder(tmp_path / "run"))
    exported.unlink()
    launch.in_this_process(RunFolder(tmp_path / "run"), Observer(), 1)
    validated = api.load_run(tmp_path / "run")
    for name in HEADLINES:
        assert validated.summary[name] == pytest.approx(scores[name], abs=1e-5)
    assert validated.summary["intervals"]["auroc"] == pytest.approx(scores["intervals"]["auroc"])
    assert validated.model().calibration == run.model().calibration
    assert "External validation" in validated.report().read_text()
    sent = api.audit(tmp_path / "run/sites/site-1").studies[0].messages
    assert set(sent) == {"Hello", "EvaluateReply", "ScoreReply", "KeyReply", "SiteScoresReply"}
    assert scores["warnings"] == []


def test_a_given_model_s_own_settings_cannot_be_changed(run):
    with pytest.raises(api.InputError, match="keeps the model's seed = 0"):
        resolve(given_values(None, {"given_model": run.path, "seed": 3}))


def test_evaluate_leaves_out_training_images_and_writes_its_files(run, table, tmp_path, capsys):
    shutil.copytree(table.parent, tmp_path / "copy")
    model_commands.evaluate(run.path, str(tmp_path / "copy/labels.csv"), True, tmp_path / "out")
    shown = capsys.readouterr()
    used = sum(
        json.loads((run.path / "run.json").read_text())["images"][p]
        for p in ("train", "validation")
    )
    assert f"Left out {used} images" in shown.out + shown.err
    for name in HEADLINES:
        assert json.loads(shown.out)[name] == pytest.approx(run.summary[name], abs=1e-4)
    assert json.loads(shown.out) == json.loads((tmp_path / "out/evaluation.json").read_text())
    assert "trained or calibrated on those" in (tmp_path / "out/report.html").read_text()
    cells = list(csv.DictReader(io.StringIO((tmp_path / "out/scores.csv").read_text("utf-8-sig"))))
    assert {"'=benign", "mel", "(flagged)"} <= {row["class"] for row in cells}
    assert {row["name"] for row in cells if row["of"] == "site"} == {"north", "south", "west"}


def test_a_class_without_cases_has_no_score_and_shows_a_dash(run, tmp_path, capsys):
    data = write_class_folders(tmp_path / "data", 6, colours={"mel": COLOURS["mel"]})
    found = run.model().evaluate(data)
    assert found.scores["auroc"] is found.scores["per_class"]["rare"]["sensitivity"] is None
    assert "\N{EN DASH}" in found.write(tmp_path / "out").read_text()
    model_commands.evaluate(run.path, str(data))
    assert "6 images of 6 patients" in capsys.readouterr().out


@pytest.mark.parametrize("method", [*METHODS, "probe"])
def test_every_method_tells_an_unfamiliar_image(pictures, tmp_path, method, capsys):
    settings = {"rounds": 1, "data.validation_share": 0.5, "partition.clients": 2}
    folder = Federation(tmp_path / "run", pictures, method, settings).run().folder
    Image.new("RGB", (32, 32)).save(tmp_path / "black.png")
    model_commands.predict(folder.path, [tmp_path / "black.png"], uncertainty=True)
    (row,) = csv.DictReader(io.StringIO(capsys.readouterr().out))
    assert row["unfamiliar"] == "true"
    assert row["label"] in row["candidates"].split("|")
    assert folder.evidence()["pooled"]["unfamiliar"] < 0.2


def test_a_stored_model_keeps_its_probabilities_until_it_is_calibrated(pictures, tmp_path):
    model = api.load_model(STORED / "run/model.safetensors")
    with pytest.raises(api.InputError, match="fedprompt calibrate"):
        model.predict(pictures, uncertainty=True)
    (before, *_) = model.predict(pictures / "test")
    logits = np.array(list(before.logits.values()))
    softmax = np.exp(logits) / np.exp(logits).sum()
    assert list(before.probabilities.values()) == pytest.approx(softmax, abs=1e-6)
    out = tmp_path / "calibrated.safetensors"
    model_commands.calibrate(STORED / "run", str(pictures / "train"), out, "blue")
    (after, *_) = api.load_model(out).predict(pictures / "test", uncertainty=True)
    assert (after.label, after.logits) == (before.label, before.logits)
    assert after.probabilities != before.probabilities
    assert None not in (after.flagged, after.candidates, after.unfamiliar)


def test_more_rounds_discard_a_calibration_and_a_restart_does_not(pictures, tmp_path):
    class Interruption(Observer):
        def round_finished(self, record):
            raise InterruptedError

    made = Federation(tmp_path / "run", pictures, "vpt", {"rounds": 1}).run()
    calibration = ModelFile.read(made.folder.model_path).calibration
    assert calibration == ModelFile.read(made.run().folder.model_path).calibration is not None
    plan_resumed(made.folder, {"rounds": 3}, Observer()).write(made.folder)
    with pytest.raises(InterruptedError):
        made.run(Interruption())
    assert ModelFile.read(made.folder.model_path).calibration is made.folder.evidence() is None


@pytest.mark.parametrize("kind", ["cases", "histograms", "moments"])
def test_a_site_that_cannot_answer_is_left_out_of_these_scores_alone(table, tmp_path, run, kind):
    def tamper(site, request, reply):
        is_asked = holds(request.content, ScoreQuery) and site == 0
        if is_asked and unpack(request.content, ScoreQuery)[0].question.kind == kind:
            return Message(pack(FailureReply(failure=Failure.BAD_REQUEST)), reply_to=request)
        return reply

    made = federation(tmp_path / "run", table, **{"oneshot.leave_one_out": False})
    made.grid.tamper = tamper
    summary, found = made.run().folder.summary(), made.folder.evidence()
    assert (summary["missing"], summary["without_histograms"]) == ({}, {"north": "bad-request"})
    assert summary["images"] == run.summary["images"]
    lacking = run.evidence["sites"]["north"]["images"]
    assert found["pooled"]["images"] == summary["images"] - lacking


@pytest.mark.parametrize("rule", ["label_counts = false", "score_histograms = false"])
def test_a_policy_that_withholds_counts_withholds_histograms(pictures, tmp_path, rule):
    (tmp_path / "policy.toml").write_text(rule)
    settings = {"rounds": 1, "partition.policy": tmp_path / "policy.toml", "partition.clients": 2}
    run = api.load_run(Federation(tmp_path / "run", pictures, "vpt", settings).run().folder.path)
    assert run.summary["auroc"] is run.model().calibration is None
    assert (run.summary["declined"], len(run.summary["without_histograms"])) == ({}, 2)
    assert "not calibrated" in run.summary["notes"][-1]
    assert "ScoreReply" not in api.audit(run.path / "sites/site-1").studies[0].messages
    assert "which sent no histograms" in run.report().read_text()


def test_under_the_default_policy_no_sum_of_features_serves_the_calibration(table, tmp_path):
    made = federation(tmp_path / "run", table, "vpt", rounds=1, **{"partition.policy": "default"})
    calibration = ModelFile.read(made.run().folder.model_path).calibration
    assert calibration.familiarity is None
    assert "That needs sums of features" in calibration.notes[-1]
    assert api.audit(made.folder.path / "sites/north").studies[0].contents["masked subgroup counts"]


def test_sites_with_too_few_patients_to_sum_still_give_candidates(table, tmp_path):
    (tmp_path / "policy.toml").write_text('feature_sums = "clear"\nmin_summed_images = 1000')
    settings = {"partition.policy": tmp_path / "policy.toml", "rounds": 1}
    run = api.load_run(federation(tmp_path / "run", table, "vpt", **settings).run().folder.path)
    (row,) = run.predict(table.with_name("0-0.png"), uncertainty=True)
    assert (row.unfamiliar, row.label in row.candidates) == (None, True)
    assert "too few validation patients" in run.report().read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"evidence.flag": "melanomma"}, "none of the classes"),
        ({"evidence.subgroups": ["scanner"]}, "no table with a column 'scanner'"),
        ({"evidence.subgroups": ["patient"]}, "need their values"),
        ({"privacy.epsilon": 8}, "evidence.flag needs"),
    ],
)
def test_what_would_fail_at_the_end_is_refused_at_the_start(table, tmp_path, settings, message):
    with pytest.raises(api.InputError, match=message):
        federation(tmp_path / "run", table, **settings)


def test_a_policy_withholds_small_subgroups_and_keeps_the_totals_from_other_sites(table, tmp_path):
    rules = 'feature_sums = "clear"\nmin_subgroup = 1000\ntotals_to_sites = false'
    (tmp_path / "policy.toml").write_text(rules)
    settings = {"partition.policy": tmp_path / "policy.toml"}
    with pytest.raises(api.InputError, match="totals_to_sites"):
        federation(tmp_path / "asked", table, **settings, **{"oneshot.leave_one_out": True})
    folder = federation(tmp_path / "run", table, **settings).run().folder
    assert not any("alone" in site for site in folder.summary()["sites"].values())
    assert folder.evidence()["pooled"]["subgroups"] == {}
    assert any("subgroups are left out" in note for note in folder.summary()["notes"])
