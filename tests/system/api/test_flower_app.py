"""`flwr run`, on a SuperLink of the test's own that can reach nothing outside."""

import os
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest

from commands import FEDPROMPT, wait_until
from fedprompt import api
from fedprompt.common.files.model_file import ModelFile
from network import Network, can_make_namespaces
from studies import EXAMPLES, Federation, assert_same_prompts

BIN = Path(FEDPROMPT).parent
SUPERLINK = "127.0.0.1:8000"

pytestmark = pytest.mark.skipif(not can_make_namespaces(), reason="needs root and iproute2")


class Flower:
    """Flower's own programs, in a network that has only loopback."""

    def __init__(self, folder, network):
        self.folder, self.prefix, self.processes = folder, network.on("none"), []
        (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
        (folder / "config.toml").write_text(
            f'[superlink.own]\naddress = "{SUPERLINK}"\ninsecure = true\n'
        )
        self.environment = os.environ | {
            "HOME": str(folder),
            "FLWR_HOME": str(folder),
            "PATH": f"{BIN}:{os.environ['PATH']}",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }

    def start(self, program, port, *flags):
        command = [*self.prefix, program, "--insecure", "--host=127.0.0.1", f"--port={port}"]
        environment = self.environment | {"FLWR_HOME": str(self.folder / str(port))}
        self.processes.append(psutil.Popen([*command, *flags], env=environment))
        listing = [*self.prefix, "ss", "--listening", "--tcp", "--numeric"]
        wait_until(lambda: f":{port}" in subprocess.check_output(listing, text=True), 60)

    def run(self, config, *flags):
        """What it shows, and the run's folder."""
        config = f"out='{self.folder}/runs' backbone.model='tiny' backbone.image_size=64 {config}"
        command = ["flwr", "run", EXAMPLES / "flower-app", "own", "--stream", *flags]
        command = [*self.prefix, *command, "--run-config", config]
        shown = subprocess.check_output(command, env=self.environment, text=True, timeout=900)
        print(shown)
        (folder,) = (self.folder / "runs").iterdir()
        return shown, folder

    def close(self):
        for parent in self.processes:
            for process in (*parent.children(recursive=True), parent):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            parent.wait()


@pytest.fixture
def flower(tmp_path):
    with closing(Network([])) as network, closing(Flower(tmp_path, network)) as flower:
        yield flower


def test_flowers_own_command_gives_the_model_of_a_simulation(flower, pictures, tmp_path):
    flower.start("flower-superlink", 8000, "--simulation")
    nodes = ("--federation-config", "num-supernodes=3 client-resources-num-cpus=1")
    shown, folder = flower.run(f"data.path='{pictures}' rounds=2", *nodes)
    assert "Round 2: 3 sites" in shown
    settings = {"partition.clients": 3, "rounds": 2, "backbone.image_size": 64}
    expected = Federation(tmp_path / "ours", pictures, "fedmap", settings).run()
    assert_same_prompts(ModelFile.read(folder / "model.safetensors").prompts, expected.prompts)
    assert api.load_run(folder).summary["missing"] == {}
    assert (folder / "report.html").exists()


def test_two_supernodes_train_each_with_its_own_data_state_and_policy(flower, pictures, tmp_path):
    settings = {"partition.clients": 2, "partition.scheme": "iid", "backbone.image_size": 64}
    expected = Federation(tmp_path / "ours", pictures, "fedmap", settings | {"rounds": 1}).run()
    sites = api.partition(out=tmp_path / "data", settings=settings | {"data.path": pictures})
    (tmp_path / "site-1.toml").write_text("min_train_images = 1\n")
    (tmp_path / "site-2.toml").write_text("min_train_images = 1\nscore_histograms = false\n")
    flower.start("flower-superlink", 8000)
    for port, site in enumerate(sites, start=9094):
        own = f"name='{site}' data.path='{tmp_path}/data/{site}' state='{tmp_path}/state/{site}'"
        own += f" policy='{tmp_path}/{site}.toml' compute.threads=1"
        flower.start("flower-supernode", port, f"--superlink={SUPERLINK}", "--node-config", own)
    classes = ",".join(expected.plan.info.study.classes)
    shown, folder = flower.run(f"supernodes=2 min_sites=2 rounds=1 classes='{classes}'")
    assert "Round 1: 2 sites" in shown
    for name, prompts in ModelFile.read(folder / "model.safetensors").prompts.items():
        np.testing.assert_allclose(prompts, expected.prompts[name], atol=1e-5, rtol=0)
    assert api.load_run(folder).summary["missing"] == {}
    assert (folder / "report.html").exists()
    assert list(api.load_run(folder).summary["without_histograms"]) == ["site-2"]
    for site in sites:
        assert api.audit(tmp_path / "state" / site).repairs == []
        images = tmp_path / "data" / site / "test"
        assert list(api.load_site_models(tmp_path / "state" / site).predict(images))
