"""What a run says before and during its long work."""

import time

import pytest

from fedprompt.cli import progress as display
from fedprompt.client.timing import StepTimes, time_steps
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import amend
from fedprompt.simulation import forecast
from fedprompt.simulation.runtime import progress
from learning import make_learner, samples_of
from studies import METHODS, Federation, study


class Listener(Observer):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


@pytest.fixture(scope="module")
def plan(tmp_path_factory, pictures):
    out = tmp_path_factory.mktemp("forecast") / "run"
    return Federation(out, pictures, "fedmap", {"rounds": 10}).plan


def images(plan, part):
    return sum(len(site[part]) for site in plan.sites.values())


@pytest.mark.parametrize("settings", [{}, {"backbone.prompt_mode": "full"}, {"privacy.epsilon": 8}])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_can_be_timed(tiny, pictures, method, settings):
    pace = time_steps(make_learner(tiny, study(method, settings)), samples_of(pictures)[:3])
    assert min(pace.frozen_image, pace.text_step, pace.scored_image) > 0


def test_the_work_is_that_of_the_rounds_left_and_the_images_not_cached(tiny, plan):
    learner = make_learner(tiny, plan.info.study)
    training = forecast.estimate_work(plan, learner, StepTimes(0, 0, 0, 1, 0), 4, 0, 1)
    assert training.busy == training.waited == 6 * images(plan, "train")
    held, frozen = images(plan, "train") + images(plan, "validation"), StepTimes(1, 0, 0, 0, 0)
    assert forecast.estimate_work(plan, learner, frozen, 0, 0.25, 1).filling == 0.75 * held
    assert forecast.total_seconds([forecast.estimate_work(plan, learner, frozen, 0, 1, 1)], 1) == 0


def test_what_the_cache_cannot_hold_is_paid_for_in_every_round(tiny, plan):
    none = amend(plan.info.study, {"compute.cache_gb": 0})
    plan = forecast.Plan(plan.info.model_copy(update={"study": none}), plan.sites, plan.novel, None)
    work = forecast.estimate_work(plan, make_learner(tiny, none), StepTimes(1, 0, 0, 0, 0), 0, 0, 1)
    each_round = images(plan, "train") + images(plan, "validation")
    assert work.busy == 10 * each_round + images(plan, "test")
    assert any(
        "compute.cache_gb=1" in line for line in forecast.suggest_speedups(none, [work], True)
    )


@pytest.mark.parametrize(("seconds", "is_long"), [(0.001, False), (100, True)])
def test_past_an_hour_it_says_what_would_shorten_it(plan, monkeypatch, seconds, is_long):
    monkeypatch.setattr(forecast, "time_steps", lambda *_: StepTimes(0, 0, 0, seconds, 0))
    forecast.announce([(plan, 0)], heard := Listener())
    assert " fp32" in heard.notes[0] or " bf16" in heard.notes[0]
    assert ("about a minute" in heard.notes[0]) != is_long
    assert any("partition.max_train_images" in note for note in heard.notes) == is_long


@pytest.mark.parametrize("backbone", ["ViT-B-16:openai", "ViT-B-32:openai", "tiny"])
def test_the_default_backbone_is_suggested_only_for_its_twin_of_smaller_patches(backbone):
    chosen, work = study("fedmap", {"backbone.model": backbone}), forecast.Work(1, 1, 0, 0, False)
    advice = " ".join(forecast.suggest_speedups(chosen, [work], True))
    assert ("ViT-B-32:openai" in advice) == (backbone == "ViT-B-16:openai")


def test_a_workers_progress_reaches_the_run_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(progress, "_SECONDS", 0)
    with progress.recording(tmp_path):
        site = progress.SiteProgress(tmp_path, "north")
        site.advanced("training", 16, 40)
        assert progress.sites_at_work(tmp_path) == ["north 16/40 images"]
        site.advanced("training", 40, 40)
        assert progress.sites_at_work(tmp_path) == []
    assert list(tmp_path.iterdir()) == []


def test_a_file_gets_lines_inside_a_round(capsys, monkeypatch):
    monkeypatch.setattr(display, "_QUIET_SECONDS", 0.02)
    with display.LiveProgress() as shown:
        shown.started(study("vpt"), 1)
        shown.working("training", 1, 4)
        shown.sites_at_work(["north 16/40 images"])
        time.sleep(0.3)
    assert "round 2/5, training: 1/4 sites (north 16/40 images)" in capsys.readouterr().err


def test_a_real_site_logs_the_time_left(capsys, monkeypatch):
    monkeypatch.setattr(display.time, "monotonic", lambda: now)
    log = display.ServiceLog()
    for done in (10, 20, 30):
        now = 2 * done
        log.advanced("round 1, training", done, 90)
    monkeypatch.undo()
    (line,) = capsys.readouterr().err.splitlines()
    assert line.endswith("round 1, training: 30/90 images, 0:02:00 left.")
