"""Real processes on loopback. They share one federation, and run in order."""

import sys
from pathlib import Path

import pytest

import spinning
from commands import is_gone, wait_until
from fedprompt import api
from fedprompt.common.files.model_file import ModelFile
from services import Services
from studies import assert_same_prompts

STUDY = {"method": "fedmgp", "rounds": 25}


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    with Services(tmp_path_factory.mktemp("services")) as services:
        for name in ("server", *services.sites):
            spinning.start(services, name)
        services.worker()
        yield services
        print(*map(services.log, services.processes))


def prompts(run):
    return ModelFile.read(run.path / "model.safetensors").prompts


def after_more_rounds(run):
    target = len(run.rounds) + 2
    wait_until(lambda: len(run.rounds) >= target)


def test_a_hung_process_and_damaged_files_change_nothing(services):
    calm = services.submit("calm", wait=True, **STUDY)
    run = services.submit("disturbed", **STUDY)
    after_more_rounds(run)
    (hung := services.worker()).suspend()
    for name in ("checkpoint.safetensors", "rounds.jsonl", "progress.json"):
        (run.path / name).write_bytes(b"\0" * 100)
    assert services.progress("disturbed")["state"] == "unreadable"
    wait_until(lambda: is_gone(hung), 30)
    wait_until(lambda: services.progress("disturbed")["state"] == "finished")
    assert "has stopped responding. Starting it again" in services.log("server")
    assert len(list(run.path.glob("*.damaged-*"))) == 2
    assert [record["round"] for record in run.rounds] == list(range(1, 26))
    assert_same_prompts(prompts(run), prompts(calm))


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of another process's files")
def test_a_full_disk_and_hangs_while_busy_change_nothing(services):
    calm = services.submit("calm", wait=True, **STUDY)
    run = services.submit("troubled", **STUDY)
    after_more_rounds(run)
    with services.full_disk("site-1"):
        wait_until(
            lambda: services.progress("troubled").get("task") == "retrying after a fault", 30
        )
        assert services.progress("troubled")["waiting_for"] == ["site-1"]
        assert "disk may be full" in api.site_status(services.state("site-1"))["fault"]
    after_more_rounds(run)
    assert api.site_status(services.state("site-1"))["fault"] is None

    spinning.trigger(services, "site-2").touch()
    assert services.processes["site-2"].wait(60) == 1
    assert api.site_status(services.state("site-2"))["problem"].startswith("Its work")
    spinning.start(services, "site-2")
    hung = services.worker()
    spinning.trigger(services, "server").touch()
    wait_until(lambda: is_gone(hung))
    assert_same_prompts(prompts(services.submit("troubled", wait=True, **STUDY)), prompts(calm))


def test_a_site_whose_prompts_are_damaged_goes_on_as_a_new_one(services):
    run = services.submit("forgetful", **STUDY)
    after_more_rounds(run)
    services.processes["site-1"].suspend()
    for _ in range(5):  # A round under way may write a sound one.
        if list(services.state("site-1").glob("*/round-*.damaged-*")):
            break
        for snapshot in services.state("site-1").glob("*/round-*.safetensors"):
            snapshot.write_bytes(b"damaged")
        services.processes["site-1"].resume()
        after_more_rounds(run)
        services.processes["site-1"].suspend()
    services.processes["site-1"].resume()
    run = services.submit("forgetful", wait=True, **STUDY)
    assert {record["accepted"] for record in run.rounds} == {2}
    assert list(services.state("site-1").glob("*/round-*.damaged-*"))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", lambda path: path.write_bytes(b"damaged")),
        ("model.safetensors", Path.unlink),
        ("run.json", Path.unlink),
        ("run.json", lambda path: path.write_text(path.read_text().replace("rounds", "roundz"))),
    ],
)
def test_submitting_a_finished_study_repairs_it(services, name, damage):
    run = services.submit("brief", wait=True, rounds=1)
    before, info = prompts(run), (run.path / "run.json").read_text()
    damage(run.path / name)
    assert_same_prompts(prompts(services.submit("brief", wait=True, rounds=1)), before)
    assert (run.path / "run.json").read_text() == info


def test_without_a_sound_spare_the_message_gives_the_way_on(services):
    run = services.submit("lost", wait=True, rounds=1)
    for path in run.path.rglob("checkpoint.safetensors"):
        path.write_bytes(b"damaged")
    with pytest.raises(api.InputError, match=r"checkpoint\.safetensors.*--set name=lost-2"):
        services.submit("lost", rounds=1)


def test_a_site_that_never_came_does_not_hold_up_a_study_that_goes_on(services):
    services.submit("patient", wait=True, rounds=1, join_timeout=300)
    api.provision(services.folder / "kits", sites=["absent"])
    wait_until(lambda: "absent" in (services.runs / ".coordinator/sites.json").read_text())
    run = services.submit("patient", rounds=2, join_timeout=300)
    wait_until(lambda: len(run.rounds) == 2, 14)
    api.revoke("absent", kit=services.kit)
