"""`flwr run`, on a SuperLink of the test's own that can reach nothing outside."""

import os
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import psutil
import pytest

from commands import FEDPROMPT, wait_until
from fedprompt import api
from fedprompt.common.files.model_file import ModelFile
from network import Network, can_make_namespaces
from studies import EXAMPLES, Federation, assert_same_prompts

BIN = Path(FEDPROMPT).parent


@pytest.mark.skipif(not can_make_namespaces(), reason="needs root and iproute2")
def test_flowers_own_command_gives_the_model_of_a_simulation(pictures, tmp_path):
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}\n")
    (tmp_path / "config.toml").write_text(
        '[superlink.own]\naddress = "127.0.0.1:8000"\ninsecure = true\n'
    )
    environment = os.environ | {"HOME": str(tmp_path), "FLWR_HOME": str(tmp_path)}
    environment |= {"PATH": f"{BIN}:{os.environ['PATH']}", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    config = f"out='{tmp_path}/runs' data.path='{pictures}' backbone.model='tiny' rounds=2"
    link = ["flower-superlink", "--insecure", "--simulation", "--host=127.0.0.1", "--port=8000"]
    run = ["flwr", "run", EXAMPLES / "flower-app", "own", "--stream", "--run-config", config]
    run += ["--federation-config", "num-supernodes=3 client-resources-num-cpus=1"]
    with closing(Network([])) as network:
        superlink = psutil.Popen([*network.on("none"), *link], env=environment)
        try:
            listing = [*network.on("none"), "ss", "--listening", "--tcp", "--numeric"]
            wait_until(lambda: b":8000" in subprocess.check_output(listing), 60)
            command = [*network.on("none"), *run]
            shown = subprocess.check_output(command, env=environment, text=True, timeout=300)
        finally:
            for process in (*superlink.children(recursive=True), superlink):
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            superlink.wait()
    assert "Round 2: 3 sites" in shown
    (folder,) = (tmp_path / "runs").iterdir()
    settings = {"partition.clients": 3, "rounds": 2, "backbone.image_size": 64}
    expected = Federation(tmp_path / "ours", pictures, "fedmap", settings).run()
    assert_same_prompts(ModelFile.read(folder / "model.safetensors").prompts, expected.prompts)
    assert api.load_run(folder).summary["missing"] == {}
    assert (folder / "report.html").exists()
