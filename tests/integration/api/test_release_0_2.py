"""The simulations, comparisons and models that release 0.2.0 stored mean what they meant."""

import json
from functools import cache

import numpy as np
import pytest
from matplotlib.figure import Figure

from fedprompt import api
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.privacy import enforcement
from fedprompt.client.privacy.budget import Budget
from fedprompt.simulation import launch
from fedprompt.simulation.comparison.design import Design
from release_0_2 import (
    assert_predicts,
    assert_same_tensors,
    assert_scores,
    copied,
    recorded,
    stored_data,
)
from sites import seed_the_noise
from studies import Federation

EXPECTED = recorded()
RUNS = EXPECTED["runs"]


@pytest.fixture(scope="module")
def data(tmp_path_factory, tiny):
    return stored_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module", autouse=True)
def backbone_loaded_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Backbone, "from_folder", staticmethod(cache(Backbone.from_folder)))
        yield


@pytest.fixture
def without_ray(monkeypatch):
    monkeypatch.setattr(launch, "on_ray", lambda *run: launch.in_this_process(*run, threads=1))


def assert_same_outcome(run, data, expected):
    assert_scores(run, expected["summary"])
    assert_predicts(run.model(), data, expected["global"])
    assert_predicts(run.model("site-1"), data, expected["site-1"])


@pytest.mark.parametrize("name", RUNS)
def test_a_run_opens_reports_and_predicts_the_same(name, data, monkeypatch, tmp_path):
    # The figures are built. Laying them out would take most of the test's time.
    monkeypatch.setattr(Figure, "savefig", lambda _, file, **options: file.write(b"<svg/>"))
    run = api.load_run(copied(f"runs/{name}", tmp_path))
    assert_same_outcome(run, data, RUNS[name])
    assert len(run.rounds) == run.summary["rounds_completed"]
    assert run.evidence["pooled"]["images"] == run.summary["images"]
    assert f"{run.summary['balanced_accuracy']:.1%}" in run.report().read_text()


@pytest.mark.parametrize("name", [name for name in RUNS if "settings" in RUNS[name]])
def test_the_same_settings_give_the_same_model(name, data, tmp_path, monkeypatch):
    settings = RUNS[name]["settings"] | {"wording.fit_article": False}  # As the changelog says.
    path = data / settings["data.path"]
    seed_the_noise(monkeypatch)
    # Sizes were exact and free. With them, a private study of one image a patient is as it was.
    monkeypatch.setattr(Budget, "draw_size", lambda _, patients: patients)
    monkeypatch.setattr(enforcement, "_has_noised_counts", lambda *_: True)
    Federation(tmp_path / "new", path, settings["method"], settings | {"data.path": path}).run()
    run = api.load_run(tmp_path / "new")
    assert_same_tensors(run, f"runs/{name}/model.safetensors", tmp_path)
    assert_scores(run, RUNS[name]["summary"])


def test_a_study_file_and_its_codebook_give_the_same_model(data, tmp_path, without_ray):
    copied("codebook.toml", tmp_path)
    settings = {"data.path": data / "pictures", "personal_prior": False}
    run = api.simulate(copied("study.toml", tmp_path), out=tmp_path / "new", settings=settings)
    assert_same_tensors(run, "runs/study-file/model.safetensors", tmp_path)
    assert_same_outcome(run, data, RUNS["study-file"])


@pytest.mark.parametrize("name", EXPECTED["half-finished"])
def test_a_half_finished_run_resumes_to_the_same_model(name, data, tmp_path, without_ray):
    expected, half = (
        EXPECTED["half-finished"][name],
        api.load_run(copied(f"half-finished/{name}", tmp_path)),
    )
    assert half.summary is None
    assert_predicts(half.model(), data, expected["halfway"])
    finished = [record["finished"] for record in half.rounds]
    run = api.simulate(out=half.path, resume=True, settings={"data.path": data / "pictures"})
    assert [record["finished"] for record in run.rounds[:2]] == finished
    assert_same_tensors(run, f"half-finished/{name}-resumed.safetensors", tmp_path)
    assert_same_outcome(run, data, expected["resumed"])


@pytest.mark.parametrize("name", EXPECTED["models"])
def test_an_exported_model_predicts_the_same(name, data, tmp_path):
    assert_predicts(
        api.load_model(copied(f"models/{name}", tmp_path)), data, EXPECTED["models"][name]
    )


def test_a_comparison_opens_and_has_nothing_left_to_run(data, tmp_path):
    class Idle(api.Observer):
        def run_ended(self, run, problem, runs_left):
            pytest.fail(f"{run} was run again")

    comparison = api.load_comparison(copied("comparison", tmp_path))
    assert [(row.name, len(row.runs)) for row in comparison.rows] == [("zeroshot", 2), ("vpt", 2)]
    api.compare(out=comparison.path, settings={"data.path": data / "pictures"}, observer=Idle())
    report = (comparison.path / "report.html").read_text()
    for name, scores in EXPECTED["comparison"].items():
        found = [comparison.run(name, seed).summary["balanced_accuracy"] for seed in (0, 1)]
        assert found == pytest.approx(scores)
        assert f"{100 * np.mean(scores):.1f}" in report


def test_a_comparison_on_the_former_default_backbone_stays_on_it(tmp_path):
    folder = copied("comparison", tmp_path)
    assert Design.read(folder).shared["backbone.model"] == "tiny"
    stored = json.loads((folder / "comparison.json").read_text())
    del stored["shared"]["backbone.model"]
    (folder / "comparison.json").write_text(json.dumps(stored))
    assert Design.read(folder).values("capt")["backbone.model"] == "ViT-B-16:openai"
