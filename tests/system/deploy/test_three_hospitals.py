"""Masking, consent and validation elsewhere, at three real sites. The tests share them."""

import numpy as np
import pytest

from commands import fedprompt, wait_until
from fedprompt import api
from fedprompt.common.files.model_file import ModelFile
from services import Services

POLICY = 'feature_sums = "clear"\nmin_summed_class = 1\nmin_summed_images = 1\n'
MASKED = {"secure_aggregation": True}


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    with Services(tmp_path_factory.mktemp("three"), sites=3) as running:
        for site in running.sites:
            running.state(site).mkdir(parents=True)
            (running.state(site) / "policy.toml").write_text(POLICY)
        for name in ("server", *running.sites):
            running.start(name)
        yield running


def assert_same_model(*runs):
    first, second = (ModelFile.read(run.path / "model.safetensors").prompts for run in runs)
    for name, value in first.items():
        np.testing.assert_allclose(value, second[name], rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    "method", ["promptfl", "fedmgp", "capt", "fedmap", "hybrid", "vpt", "oneshot"]
)
def test_a_masked_study_gives_the_plain_one_s_model(services, method):
    settings = {"method": method, "rounds": 1 if method == "oneshot" else 2, "capt.period": 1}
    settings["anchors"] = "measured" if method == "fedmap" else "text"
    plain = services.submit(f"plain-{method}", True, **settings)
    masked = services.submit(f"masked-{method}", True, **settings, **MASKED)
    assert_same_model(plain, masked)
    assert masked.summary["auroc"] == pytest.approx(plain.summary["auroc"], abs=1e-3)
    kept = api.load_site_models(services.state("site-1"), f"masked-{method}").model()
    assert kept.calibration == masked.model().calibration is not None


def test_two_sites_are_refused_at_once(services):
    settings = ["name=two", "classes=a,b", "secure_aggregation=true", "sites=site-1,site-2"]
    done = fedprompt("submit", "--kit", services.kit, *(f"--set={each}" for each in settings))
    assert (done.returncode, "there are 2" in done.stderr) == (2, True)


def test_one_site_validates_a_given_model_as_evaluate_does(services):
    model = services.runs / "plain-fedmap"
    arguments = ["--kit", services.kit, "--model", model, "--set=sites=site-3", "--wait"]
    assert "AUROC" in fedprompt("submit", *arguments, "--set=name=validation").stdout
    summary = api.load_run(services.runs / "validation").summary
    kept = api.load_site_models(services.state("site-3"), "plain-fedmap").model()
    scores = kept.evaluate(services.folder / "data/site-3").scores
    assert scores["images"] == len(list(services.folder.glob("data/site-3/test/*/*.png")))
    assert (list(summary["sites"]), summary["confusion"]) == (["site-3"], [])
    # A site by itself sends its scores rounded.
    assert summary["images"] == 5 * round(scores["images"] / 5)
    for name in ("accuracy", "ece"):
        assert summary[name] == pytest.approx(scores[name], abs=0.0051)


def test_a_masked_study_outlasts_a_killed_site_a_cut_line_and_a_killed_coordinator(services):
    settings = {"method": "vpt", "rounds": 30}
    services.submit("troubled", **settings, **MASKED)

    def after(rounds):
        wait_until(lambda: services.progress("troubled")["rounds_completed"] >= rounds)

    after(2)
    services.kill("site-2")
    services.start("site-2")
    after(services.progress("troubled")["rounds_completed"] + 2)
    services.relays["site-1"].cut()
    after(services.progress("troubled")["rounds_completed"] + 2)
    services.worker().kill()
    masked = services.submit("troubled", True, **settings, **MASKED)
    assert {record["accepted"] for record in masked.rounds} == {3}
    assert_same_model(masked, services.submit("calm", True, **settings))


def test_a_study_waits_for_a_decision_which_needs_no_restart(services):
    state = services.state("site-1")
    services.kill("site-1")
    (state / "policy.toml").write_text("approval = true")
    services.start("site-1")
    services.submit("asked", method="vpt", rounds=200, min_sites=2, join_timeout=120)
    wait_until(lambda: services.progress("asked").get("task") == "approval")
    assert "approval: waiting for site-1\n" in fedprompt("status", "--kit", services.kit).stdout
    assert api.site_status(state)["awaiting_approval"] == ["asked"]
    (proposal,) = api.proposals(state)
    assert "site-1, site-2, site-3" in proposal.description["Who takes part"][0]
    assert set(api.audit(state).studies[-1].messages) == {"Declined"}
    assert fedprompt("approve", state, proposal.code).returncode == 0
    wait_until(lambda: services.progress("asked")["rounds_completed"])
    api.decline(state, proposal.code)
    wait_until(lambda: services.progress("asked")["declined"] == {"site-1": "approval"})
    assert api.load_run(services.runs / "asked").rounds[0]["accepted"] == 3
    api.stop(kit=services.kit)
