"""Flower's real Ray engine: interrupted, crowded, failing, and on a cluster."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import psutil
import pytest

from commands import FEDPROMPT, fedprompt, is_gone, wait_until
from fedprompt import api
from packages import with_packages
from pictures import write_class_folders
from ports import free_port
from ray_study import arguments, in_this_process, prompts
from studies import assert_same_prompts


@pytest.fixture(scope="module")
def expected(pictures, tmp_path_factory):
    return in_this_process(pictures, tmp_path_factory.mktemp("expected") / "run")


def test_two_workers_interrupted_killed_and_resumed_give_the_same_prompts(
    expected, pictures, tmp_path
):
    out = tmp_path / "run"
    command = [FEDPROMPT, *arguments(pictures, out, workers=2), "--resume"]
    # A shell's background job ignores Ctrl-C, and hands that down.
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    for stop, after in ((signal.SIGINT, 1), (signal.SIGTERM, 3), (signal.SIGKILL, 5)):
        with subprocess.Popen(
            command, stderr=subprocess.PIPE, text=True, preexec_fn=heed
        ) as process:
            for line in process.stderr:
                if line.startswith(f"round {after}/"):
                    break
            started = psutil.Process(process.pid).children(recursive=True)
            process.send_signal(stop)
            try:
                assert process.wait(60) == (-stop if stop == signal.SIGKILL else 128 + stop)
            finally:
                process.kill()
            wait_until(lambda started=started: all(map(is_gone, started)), 120)
            rest = [line for line in process.stderr if not line.startswith(("round", "  ... "))]
            advice = f"Stopped. To go on: fedprompt simulate --resume --out {out}\n"
            assert rest == ([] if stop == signal.SIGKILL else [advice])
        assert not (out / "summary.json").exists()
    assert fedprompt("simulate", "--out", out, "--resume").returncode == 0
    assert_same_prompts(prompts(out), expected)
    assert [record["round"] for record in api.load_run(out).rounds] == list(range(1, 9))


def test_ctrl_c_does_not_wait_for_a_site_and_leaves_no_thread_waiting_for_ray(tmp_path):
    command = [sys.executable, Path(__file__).with_name("interrupted_engine.py"), tmp_path / "log"]
    # Should a thread come back to Ray too late, it must not start one with Ray's defaults.
    environment = os.environ | {"RAY_ENABLE_AUTO_CONNECT": "0"}
    result = subprocess.run(command, capture_output=True, text=True, timeout=150, env=environment)
    assert set(result.stdout.splitlines()) == {"0 threads within Ray", "interrupted"}, result.stderr


def test_200_clients(tmp_path):
    data = write_class_folders(tmp_path / "data", 200)
    settings = {"data.path": data, "backbone.model": "tiny", "partition.clients": 200}
    settings |= {"compute.workers": 2}
    run = api.simulate(out=tmp_path / "run", settings=settings | {"method": "capt", "rounds": 2})
    assert [record["accepted"] for record in run.rounds] == [200, 200]
    assert run.summary["images"] == 200


def test_when_every_client_fails_the_run_ends_with_the_reason(pictures, tmp_path):
    out = tmp_path / "run"
    command = [FEDPROMPT, *arguments(pictures, out, workers=2)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until((out / "splits.json").exists)
        study_id = json.loads((out / "run.json").read_text())["id"]
        for number in range(1, 5):
            (out / f"sites/site-{number}").mkdir(parents=True)
            (out / f"sites/site-{number}" / study_id).write_text("in the way of the state folder")
        message = process.communicate(timeout=300)[1].splitlines()[-1]
    assert process.returncode == 1
    assert "Round 1 got 0 usable updates" in message
    assert "state-unavailable" in message
    assert "File exists" in message


@pytest.fixture
def ray_head():
    """A cluster of one node on loopback, which asks nobody outside where it is."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        (Path(home) / "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = os.environ | {"HOME": home, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
        port = free_port()
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"]
        command += [f"--port={port}", f"--temp-dir={home}", "--node-ip-address=127.0.0.1"]
        command += ["--include-dashboard=false", "--disable-usage-stats", "--num-cpus=3"]
        command += [f"--object-store-memory={2**28}"]
        log = Path(home) / "log"
        with (
            log.open("w") as file,
            subprocess.Popen(command, env=environment, stdout=file, stderr=file) as head,
        ):
            try:
                wait_until(lambda: "--block" in log.read_text() or head.poll() is not None)
                yield f"127.0.0.1:{port}", head
            finally:
                head.terminate()


def test_a_running_cluster_gives_the_same_prompts_and_outlives_the_study(
    expected, pictures, tmp_path, ray_head, example_package
):
    address, head = ray_head
    command = [*arguments(pictures, tmp_path / "run", workers=1), "--ray-address", address]
    result = fedprompt(*command)
    assert result.returncode == 0, result.stderr
    assert_same_prompts(prompts(tmp_path / "run"), expected)
    assert head.poll() is None

    # The method's package is here, but not on the node.
    command = [*arguments(pictures, tmp_path / "theirs", workers=1), "--ray-address", address]
    with with_packages(example_package):
        result = fedprompt(*command, "--method", "fedprox")
    assert result.returncode != 0
    assert re.search(r"On the Ray node .*'fedprox'.* install the package", result.stderr)


@pytest.mark.parametrize(
    ("address", "words"), [("nonsense", "HOST:PORT"), (None, "No Ray cluster")]
)
def test_a_wrong_ray_address_is_refused_before_anything_is_written(tmp_path, address, words):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        settings = {"compute.ray_address": address or f"127.0.0.1:{deaf.getsockname()[1]}"}
        with pytest.raises(api.InputError, match=words):
            api.simulate(out=tmp_path / "run", settings=settings)
    assert not (tmp_path / "run").exists()
