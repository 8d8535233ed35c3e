"""A real federation that release 0.2.0 left in the middle of its studies goes on with them."""

import json

import pytest

from fedprompt import api
from release_0_2 import (
    RELEASE,
    SITES,
    Deployment,
    assert_predicts,
    assert_same_tensors,
    assert_scores,
    copied,
    recorded,
    stored_data,
)

FEDERATION = recorded()["federation"]
STUDIES = FEDERATION["studies"]
FEWER_CLASSES = {"classes": ["amber", "blue", "green"], "data.unknown_labels": "skip"}


@pytest.fixture(scope="module")
def data(tmp_path_factory, tiny):
    return stored_data(tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize("name", FEDERATION["predictions"])
def test_a_coordinator_s_run_predicts_the_same(name, data, tmp_path):
    run = api.load_run(copied(f"federation/runs/{name}", tmp_path))
    assert_predicts(run.model(), data, FEDERATION["predictions"][name])


def decisions(state):
    return {
        each.name: {"code": each.code, "verdict": each.verdict} for each in api.proposals(state)
    }


@pytest.mark.parametrize("site", SITES)
def test_a_stopped_site_s_audit_decisions_and_models_are_as_they_were(site, data, tmp_path):
    state, expected = copied(f"federation/state/{site}", tmp_path), FEDERATION["sites"][site]
    then = expected["audit"]
    audit = api.audit(state, expect=then["last_hash"])
    assert audit.lines >= then["lines"]
    assert {each.name: sum(each.messages.values()) for each in audit.studies} == then["messages"]
    assert audit.epsilon == pytest.approx(then["epsilon"])
    assert len(audit.decisions) == then["decisions"]
    assert api.repair(state) == []
    assert decisions(state) == expected["proposals"]
    assert_predicts(api.load_site_models(state, "masked").model(site), data, expected["personal"])


def test_the_coordinator_s_kit_still_renews_and_provisions(tmp_path):
    kits = copied("federation/kits", tmp_path)
    (kits / "server/runs.json").unlink()  # It names the folder where the runs were then.
    certificate = (kits / "server/server.pem").read_bytes()
    api.renew(kit=kits / "server")
    assert (kits / "server/server.pem").read_bytes() != certificate
    assert api.provision(kits, sites=["north", "former", "new"], if_missing=True) == ["new"]
    assert (kits / "new/ca.crt").read_bytes() == (kits / "north/ca.crt").read_bytes()
    assert {*api.status(kit=kits / "server")["sites"]} == {*SITES, "east", "new"}


@pytest.fixture(scope="module")
def deployed(tmp_path_factory, data):
    """The stored federation, started again with its kits. Each test has studies of its own."""
    folder = tmp_path_factory.mktemp("deployed")
    with Deployment(copied("federation", folder), data) as deployment:
        yield deployment


def assert_finishes(deployed, settings):
    status = deployed.play(settings)
    assert status["state"] == "finished", status
    return api.load_run(deployed.folder / "runs" / settings["name"])


def test_an_approved_masked_study_resumes_to_the_same_model(deployed, tmp_path):
    run = assert_finishes(deployed, STUDIES["masked"])
    assert_same_tensors(run, "federation/masked-resumed.safetensors", tmp_path)
    assert_scores(run, FEDERATION["masked_resumed"])


def test_an_approved_private_study_resumes_and_pays_for_no_round_twice(deployed):
    """The sites have answered round 2 and paid for it, and are asked for it again."""

    def charges(state):
        (account,) = json.loads((state / "privacy.json").read_text())["studies"].values()
        return account["charges"]

    run = assert_finishes(deployed, STUDIES["private"])
    for site, paid in FEDERATION["private_round_2"].items():
        state, got = deployed.state(site), run.rounds[1]["sites"][site]
        assert got["digests"] == paid["digests"]
        assert got["epsilon"] == pytest.approx(paid["epsilon"])
        # The label counts and two rounds, and now the third.
        assert charges(state)[:-1] == charges(RELEASE / "federation/state" / site)
        audit = api.audit(state, expect=FEDERATION["sites"][site]["audit"]["last_hash"])
        assert audit.epsilon == pytest.approx(FEDERATION["final_epsilon"][site], rel=1e-3)
        assert audit.repairs == []


def test_a_declined_study_stays_declined(deployed):
    status = deployed.play(STUDIES["declined"])
    assert "declined:approval: north" in status.get("error", ""), status


def test_a_waiting_study_still_waits_and_is_approved_by_its_code(deployed):
    state, then = deployed.state("north"), FEDERATION["sites"]["north"]["proposals"]["waiting"]
    status = deployed.play(STUDIES["waiting"])
    assert (status.get("task"), status.get("waiting_for")) == ("approval", ["north"]), status
    assert decisions(state)["waiting"] == then
    api.approve(state, then["code"])
    assert_finishes(deployed, STUDIES["waiting"])


def test_a_site_keeps_its_policy(deployed):
    status = deployed.play(STUDIES["waiting"] | {"name": "forbidden", "sites": ["west"]})
    assert "declined:methods: west" in status.get("error", ""), status


@pytest.mark.parametrize(
    ("name", "change", "earlier"),
    [
        ("other-classes", FEWER_CLASSES, "sums"),
        (
            "other-roster",
            {"method": "vpt", "secure_aggregation": True, "sites": ["east", "south", "west"]},
            "masked-sums",
        ),
    ],
)
def test_a_site_declines_sums_that_overlap_its_earlier_ones(deployed, name, change, earlier):
    status = deployed.play(STUDIES["sums"] | {"name": name, "join_timeout": 1} | change)
    assert "declined:overlap: south" in status.get("error", ""), status
    (proposal,) = (each for each in api.proposals(deployed.state("south")) if each.name == name)
    assert any(f"study {earlier} " in warning for warning in proposal.warnings)


def test_a_site_gives_the_same_sums_again(deployed, tmp_path):
    """So it holds the same split. Its record lacks the classes' weights, so it asks first."""
    again = STUDIES["sums"] | {"name": "sums-again", "join_timeout": 1}
    again["wording.fit_article"] = False
    assert "declined:overlap" in deployed.play(again).get("error", "")
    for site in again["sites"]:
        (asked,) = (p for p in api.proposals(deployed.state(site)) if p.name == "sums-again")
        assert any("weighted or computed in another way" in text for text in asked.warnings)
        api.approve(deployed.state(site), asked.code)
    run = assert_finishes(deployed, again)
    assert_same_tensors(run, "federation/runs/sums/model.safetensors", tmp_path)


def test_an_overlap_that_was_approved_stays_approved(deployed):
    assert_finishes(deployed, STUDIES["overlap"])
    then = FEDERATION["sites"]["west"]["proposals"]["overlap"]
    assert decisions(deployed.state("west"))["overlap"] == then
