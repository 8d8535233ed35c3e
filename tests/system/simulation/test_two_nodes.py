"""Two real Ray nodes in network namespaces. The second shares nothing but the data."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from commands import wait_until
from fedprompt import api
from network import Network, can_make_namespaces
from ray_study import prompts
from studies import Federation, assert_same_prompts

pytestmark = pytest.mark.skipif(not can_make_namespaces(), reason="needs root and `ip`")

ROUNDS = 20
# Ray then gives a silent node up after about 12 s.
HEALTH_CHECKS = {"period_ms": "1000", "timeout_ms": "3000", "failure_threshold": "3"}


class Cluster:
    def __init__(self, root):
        self.root, self.network, self.started = root, Network(["head", "second"]), {}
        self.address = f"{self.network.addresses['head']}:6379"
        for host in self.network.addresses:
            (root / host).mkdir()
            # Or Ray asks cloud metadata addresses where it is.
            (root / host / "ray_bootstrap_config.yaml").write_text("{}\n")

    def run(self, name, host, command):
        own = {"HOME": str(self.root / host), "FEDPROMPT_HOME": str(self.root / host / "home")}
        own |= {f"RAY_health_check_{key}": value for key, value in HEALTH_CHECKS.items()}
        if host != "head":  # In this process's own view of the files, the head's folder is empty.
            hide = 'mount -t tmpfs tmpfs "$0" && exec "$@"'
            command = ["unshare", "--mount", "sh", "-c", hide, self.root / "head", *command]
        with (self.root / f"{name}.log").open("w") as log:
            self.started[name] = subprocess.Popen(
                [*self.network.on(host), *command], env=os.environ | own, stdout=log, stderr=log
            )

    def start(self, host):
        command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
        command += [f"--node-ip-address={self.network.addresses[host]}", "--disable-usage-stats"]
        command += [f"--object-store-memory={2**27}"]
        head = ["--head", "--port=6379", "--include-dashboard=false", f"--temp-dir={self.root}/ray"]
        self.run(host, host, command + (head if host == "head" else [f"--address={self.address}"]))
        self.wait_for(host, lambda: "--block" in self.log(host))

    def log(self, name):
        return (self.root / f"{name}.log").read_text()

    def wait_for(self, name, condition):
        wait_until(lambda: condition() or self.started[name].poll() is not None)
        assert condition(), self.log(name)

    def end(self, name):
        process = self.started.pop(name)
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    child.kill()
        process.kill()
        process.wait()


@pytest.fixture
def cluster():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as root:
        made = Cluster(Path(root))
        try:
            yield made
        finally:
            for name in [*made.started][::-1]:
                made.end(name)
            made.network.close()


def test_a_node_that_leaves_and_joins_does_not_change_the_model(cluster, pictures, tmp_path):
    out, pace = cluster.root / "head/run", tmp_path / "pace"
    cache = cluster.root / "second/home/frozen"
    settings = {"data.path": str(pictures), "method": "fedmgp", "backbone.model": "tiny"}
    settings |= {"partition.clients": 4, "rounds": ROUNDS, "compute.threads": 1}
    settings |= {"compute.ray_address": cluster.address}
    second = f"({cluster.network.addresses['second']})"

    def hear(words):
        cluster.wait_for("study", lambda: words in cluster.log("study"))

    def wait_until_the_second_has_trained():
        cluster.wait_for("study", lambda: any(cache.glob("*")))

    pace.write_text("slow")
    cluster.start("head")
    cluster.start("second")
    script = Path(__file__).with_name("paced_study.py")
    cluster.run("study", "head", [sys.executable, script, out, pace, json.dumps(settings)])
    hear("Sending the backbone tiny")
    wait_until_the_second_has_trained()

    cluster.network.unplug("second")
    hear(f"{second} has left")
    cluster.end("second")
    shutil.rmtree(cache)
    cluster.network.plug("second")
    cluster.start("second")
    hear(f"{second} has joined")
    wait_until_the_second_has_trained()

    # The study is resumed while Ray still lists the node as alive.
    pace.write_text("hold")
    hear("held")
    cluster.end("second")
    pace.write_text("fast")
    assert cluster.started["study"].wait(300) == 0, cluster.log("study")

    assert cluster.log("study").count("Sending the backbone") == 1
    assert [record["accepted"] for record in api.load_run(out).rounds] == [4] * ROUNDS
    alone = Federation(tmp_path / "run", pictures, "fedmgp", {"rounds": ROUNDS}).run()
    assert_same_prompts(prompts(out), alone.prompts)
