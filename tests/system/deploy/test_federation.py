"""One federation of real processes over TLS, as docker-compose.yml starts it.

Starting it is slow, so the tests share it. They run in order, and the last ones shrink it.
"""

import csv
import io
import json
import os
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import pytest

from commands import FEDPROMPT, fedprompt, wait_until
from compose import SITES, Compose
from fedprompt import api
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.settings.loading import given_values
from network import can_make_namespaces
from studies import METHODS, ROOT, Federation

pytestmark = pytest.mark.skipif(
    not can_make_namespaces(), reason="needs root and iproute2 to make network namespaces"
)

STUDY = ROOT / "deploy/demo-study.toml"
SMALL = {"partition.max_train_images": 40, "partition.max_evaluation_images": 20}
# With the study's own, a site that an earlier failure left down is awaited for 30 minutes.
DEADLINES = {"round_timeout": 180, "join_timeout": 120}

# A site that does what a file in its working folder says, each time that it has trained.
MISBEHAVING = """
import pathlib, time
from fedprompt.client import training
original = training.train
def train(learner, state, received, *rest):
    loss = original(learner, state, received, *rest)
    if pathlib.Path(f"nan-{received.round}").exists():
        state.prompts = {name: value * float("nan") for name, value in state.prompts.items()}
    while pathlib.Path(f"hold-{received.round}").exists():
        pathlib.Path("holding").touch()
        time.sleep(0.1)
    return loss
training.train = train
"""


@pytest.fixture(scope="module")
def compose(tmp_path_factory):
    stack = Compose(tmp_path_factory.mktemp("compose"))
    try:
        for _ in range(2):  # As on a second `docker compose up`.
            stack.run("provision")
            stack.run("demo-data", *(f"--set={key}={value}" for key, value in SMALL.items()))
        stack.start("server")
        stack.start("site-1")
        stack.start("site-2", patch=MISBEHAVING)
        yield stack
    finally:
        print(stack.logs())
        stack.close()


@pytest.fixture(autouse=True)
def leaving_no_study_behind(compose):
    """Or after a failure the next test's study would queue behind it, or behind a held site."""
    yield
    for hold in (compose.folder / "roots/site-2").glob("hold-*"):
        hold.unlink()
    for name, study in status(compose)["studies"].items():
        if study["state"] in ("queued", "running", "interrupted"):
            with suppress(api.InputError):  # It has just ended.
                api.stop(name, kit=compose.volume("kit-server"))


def status(compose):
    return api.status(kit=compose.volume("kit-server"))


def with_online(compose, *sites):
    for site in sites:
        if site not in compose.processes:
            compose.start(site)
    wait_until(lambda: all(status(compose)["sites"][site] == "online" for site in sites))


def submit(compose, name, wait=True, **settings):
    settings = {"name": name, "backbone.model": "tiny", "rounds": 2} | DEADLINES | settings
    return api.submit(STUDY, kit=compose.volume("kit-server"), settings=settings, wait=wait)


def waiting_for(compose, name):
    return status(compose)["studies"][name].get("waiting_for")


def assert_equals_the_simulation(run, tmp_path):
    values = given_values(STUDY, SMALL) | {
        "backbone.model": "tiny",
        "partition.clients": 3,
        "partition.policy": "default",
        "rounds": run.study.rounds,
        "method": run.study.method,
    }
    data = ROOT / "simulation/sample/fashion-mnist.npz"
    simulated = Federation(tmp_path / "simulated", data, run.study.method, values).run()
    real = ModelFile.read(run.path / "model.safetensors").prompts
    for name, expected in simulated.prompts.items():
        np.testing.assert_allclose(real[name], expected, atol=1e-5, rtol=0)
    assert [record["round"] for record in run.rounds] == list(range(1, run.study.rounds + 1))
    assert run.summary["sites"] == simulated.folder.summary()["sites"]


def test_one_site_never_starts_and_another_returns_nan(compose):
    with_online(compose, "site-1", "site-2")
    (poison := compose.folder / "roots/site-2/nan-1").touch()
    submit(compose, "short-handed", wait=False, min_sites=1, join_timeout=5)
    wait_until(lambda: waiting_for(compose, "short-handed") == ["site-3"])
    run = submit(compose, "short-handed", min_sites=1, join_timeout=5)
    poison.unlink()
    assert [record["refused"] for record in run.rounds] == [{"site-2": "not-finite"}, {}]
    assert [record["absent"] for record in run.rounds] == [["site-3"]] * 2
    assert run.summary["images"] == 40


def test_waiting_for_too_few_sites_ends_at_the_deadline(compose):
    with pytest.raises(api.RunError, match=r"needs 3\. Left out as not-connected: site-3"):
        submit(compose, "too-few", min_sites=3, join_timeout=0, round_timeout=8)


@pytest.mark.parametrize("method", METHODS if "FEDPROMPT_TEST_ALL" in os.environ else ["fedmap"])
def test_the_compose_file_runs_a_study_that_equals_the_simulation(compose, tmp_path, method):
    with_online(compose, *SITES)
    limits = (f"--set={key}={value}" for key, value in DEADLINES.items())
    compose.run(
        "study", f"--set=name={method}", f"--set=method={method}", "--set=rounds=2", *limits
    )
    assert "zero-shot" in compose.log("study")
    assert_equals_the_simulation(api.load_run(compose.volume("runs") / method), tmp_path)
    assert compose.log("site-1").count("Loaded tiny") == 1
    assert "In brief" in (compose.volume("runs") / method / "report.html").read_text()


def test_the_audit_log_has_the_digests_of_what_the_coordinator_received(compose, tmp_path):
    run, state = api.load_run(compose.volume("runs") / "fedmap"), compose.volume("state-site-1")
    lines = (state / "audit.jsonl").read_text().splitlines(keepends=True)
    sent = [
        {name: tensor["sha256"] for name, tensor in entry["tensors"].items()}
        for entry in map(json.loads, lines)
        if (entry["study"], entry["kind"]) == ("fedmap", "TrainReply")
    ]
    assert sent == [record["sites"]["site-1"]["digests"] for record in run.rounds]
    assert sent[0] != sent[1]
    assert "exact trained prompts: in 2" in fedprompt("audit", state).stdout

    shutil.copy(state / "audit-end.json", tmp_path)
    for altered in (lines[:-1], [lines[0].replace('"in"', '"out"'), *lines[1:]]):
        (tmp_path / "audit.jsonl").write_text("".join(altered))
        result = fedprompt("audit", tmp_path)
        assert (result.returncode, "is not intact" in result.stderr) == (1, True)


def test_a_site_reaches_the_fleet_port_and_no_other(compose):
    listing = [*compose.network.on("server"), "ss", "--listening", "--tcp", "--numeric", "-H"]
    lines = subprocess.run(listing, capture_output=True, text=True, check=True).stdout.splitlines()
    ports = {int(line.split()[3].rpartition(":")[2]) for line in lines}
    assert ports == {9092, 9192}

    def reaches(port):
        target = (compose.network.addresses["server"], port)
        code = f"import socket; socket.create_connection({target}, 3)"
        command = [*compose.network.on("site-1"), sys.executable, "-c", code]
        return subprocess.run(command, capture_output=True).returncode == 0

    assert set(filter(reaches, ports)) == {9092}


def test_a_killed_site_and_a_killed_coordinator_lose_nothing(compose, tmp_path):
    with_online(compose, *SITES)
    settings = {"method": "fedmgp", "rounds": 3, "min_sites": 3}
    (hold := compose.folder / "roots/site-2/hold-2").touch()
    run = submit(compose, "killed", wait=False, **settings)
    wait_until((hold.parent / "holding").exists)
    wait_until(lambda: waiting_for(compose, "killed") == ["site-2"])
    shown = fedprompt("status", "--kit", compose.volume("kit-server")).stdout
    assert "killed: running, 1 of 3 rounds done\n  training: waiting for site-2" in shown
    compose.kill("site-2")
    hold.unlink()
    compose.start("site-2", patch=MISBEHAVING)

    # The commit of round 2 gets as far as its checkpoint, and then blocks on reading the rounds.
    lines = (run.path / "rounds.jsonl").read_bytes()
    (run.path / "rounds.jsonl").unlink()
    os.mkfifo(run.path / "rounds.jsonl")
    wait_until(lambda: ModelFile.read(run.path / "model.safetensors").round == 2)
    compose.kill("server")
    (run.path / "rounds.jsonl").unlink()
    (run.path / "rounds.jsonl").write_bytes(lines)
    assert status(compose)["studies"]["killed"]["state"] == "interrupted"

    compose.start("server")
    assert_equals_the_simulation(submit(compose, "killed", **settings), tmp_path)


def test_predict_at_a_site_uses_its_personal_prompts(compose):
    images, run = compose.volume("data-site-2") / "test", compose.volume("runs") / "killed"
    state = compose.volume("state-site-2")
    result = fedprompt("predict", state, images, "--study", "killed", "--site", "site-2")
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    accuracy = np.mean([row["label"] == row["path"].split("/")[-2] for row in rows])
    assert accuracy == api.load_run(run).summary["sites"]["site-2"]["personal"]["accuracy"]
    shared = list(api.load_site_models(state, "killed").predict(images))
    assert shared == list(api.load_run(run).predict(images))
    assert float(rows[0]["bag"]) != pytest.approx(shared[0].probabilities["bag"], abs=1e-5)
    with pytest.raises(api.InputError, match="never leave it"):
        api.load_run(run).predict(images, site="site-2")


def test_a_site_that_is_cut_off_misses_a_round_and_comes_back(compose):
    with_online(compose, *SITES)
    settings = {"method": "capt", "rounds": 4, "round_timeout": 12}
    (hold := compose.folder / "roots/site-2/hold-2").touch()
    (hold.parent / "holding").unlink(missing_ok=True)
    run = submit(compose, "cut", wait=False, **settings)
    wait_until((hold.parent / "holding").exists)
    compose.network.unplug("site-2")
    hold.unlink()
    wait_until(lambda: len(run.rounds) >= 2)
    assert run.rounds[1]["refused"] == {"site-2": "no-reply"}

    assert api.stop(kit=compose.volume("kit-server")) == "cut"
    assert status(compose)["studies"]["cut"]["state"] == "stopped"
    compose.network.plug("site-2")
    run = submit(compose, "cut", **settings | {"round_timeout": 120})
    assert run.rounds[-1]["accepted"] == 3
    assert run.summary["missing"] == {}


def read(path):
    return path.read_bytes() if path.is_file() else b""


def test_a_patients_name_never_reaches_the_coordinator(compose):
    with_online(compose, *SITES)
    folder = next((compose.volume("data-site-2") / "test").iterdir())
    image = folder / "Zephyrine_Quillfeather_1961.png"
    shutil.copy(next(folder.iterdir()), image)
    intact = image.read_bytes()
    (hold := compose.folder / "roots/site-2/hold-1").touch()
    (hold.parent / "holding").unlink(missing_ok=True)
    settings = {"rounds": 1}
    submit(compose, "private", wait=False, **settings)
    wait_until((hold.parent / "holding").exists)
    image.write_bytes(b"damaged")
    hold.unlink()
    assert submit(compose, "private", **settings).summary["missing"] == {
        "site-2": "data-unreadable"
    }

    assert "Quillfeather" in (compose.volume("state-site-2") / "site.log").read_text()
    at_coordinator = [*compose.volume("runs").rglob("*"), *compose.volume("kit-server").rglob("*")]
    assert any(b"data-unreadable" in read(path) for path in at_coordinator)
    assert [path for path in at_coordinator if b"Quillfeather" in read(path)] == []
    assert "Quillfeather" not in compose.log("server")
    image.write_bytes(intact)
    assert submit(compose, "private", **settings).summary["missing"] == {}


def test_a_strict_site_declines_a_plain_study_and_joins_a_private_one(compose):
    compose.kill("site-1")
    compose.start("site-1", "--policy=strict")
    wait_until(lambda: "has joined" in compose.log("site-1"))
    with_online(compose, *SITES)
    assert submit(compose, "plain", rounds=1).summary["declined"] == {"site-1": "max_epsilon"}
    settings = {"privacy.epsilon": 8, "robust.max_norm": 1e-4}
    summary = submit(compose, "noised", rounds=1, **settings).summary
    assert (summary["declined"], len(summary["sites"])) == ({}, 3)
    shown = fedprompt("status", "--kit", compose.volume("kit-server")).stdout
    assert "declined by site-1 (rule max_epsilon)" in shown
    assert f"epsilon: {summary['epsilon']:.3g} of 8 spent\n  updates clipped: 3" in shown
    at_site = api.site_status(compose.volume("state-site-1"))
    assert at_site["epsilon"] == summary["sites"]["site-1"]["epsilon"]
    compose.kill("site-1")
    compose.start("site-1", "--policy=default")
    wait_until(lambda: "has joined" in compose.log("site-1"))


def test_a_site_with_other_classes_is_refused_by_name(compose):
    with pytest.raises(api.RunError, match="wrong-classes: site-1, site-2, site-3"):
        submit(compose, "other", classes=["cat", "dog"])


def test_a_revoked_key_an_unknown_key_and_a_wrong_ca_are_refused(compose, tmp_path):
    with_online(compose, *SITES)
    api.revoke("site-3", kit=compose.volume("kit-server"))
    host = compose.network.addresses["server"]
    api.provision(tmp_path, hosts=[host], port=9092, sites=["foreign", "unknown"])
    shutil.copy(compose.volume("kit-server") / "ca.crt", tmp_path / "unknown")

    def start(name):
        command = [FEDPROMPT, "site", tmp_path / name, "--state", tmp_path / f"state-{name}"]
        command += ["--data", compose.volume("data-site-1")]
        return subprocess.Popen(
            [*compose.network.on("site-1"), *command], stderr=subprocess.PIPE, text=True
        )

    with start("foreign") as foreign, start("unknown") as unknown:
        refusal = next(line for line in unknown.stderr if "coordinator" in line)
        unknown.terminate()
        assert "refuses the key of unknown: it is not registered" in refusal
        assert "was not signed by this kit's CA" in foreign.communicate(timeout=60)[1]
        assert foreign.returncode == 2
    wait_until(lambda: "so the site stops trying" in compose.log("site-3").splitlines()[-1], 30)
    assert compose.processes["site-3"].poll() is None  # Or the restart policy would start it again.
    assert status(compose)["sites"] == {"site-1": "online", "site-2": "online"}
    health = fedprompt("status", "--json", "--state", compose.volume("state-site-1"))
    assert (health.returncode, json.loads(health.stdout)["joined"]) == (0, True)
    assert fedprompt("status", "--state", compose.volume("state-site-3")).returncode == 1
