"""A federation on a host with only loopback, whose backbone came as a file."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from families import VITS
from fedprompt import api
from network import Network, can_make_namespaces

FEDERATION = """
import sys
from pathlib import Path
from fedprompt import api
from services import Services

folder, settings = Path(sys.argv[1]), {"method": "hybrid", "rounds": 2}
settings["backbone.model"] = api.pull(import_from=folder / "backbone.zip")
with Services(folder, relayed=False) as services:
    for site in services.sites:
        services.state(site).mkdir(parents=True)
        (services.state(site) / "policy.toml").write_text(
            'feature_sums = "clear"\\nmin_summed_images = 10\\nmin_count = 1'
        )
    for name in ("server", *services.sites):
        services.start(name)
    services.submit("offline", wait=True, **settings)
"""


@pytest.mark.skipif(not can_make_namespaces(), reason="needs root and iproute2")
@pytest.mark.parametrize("name", ["hf:facebook/dinov2-small", "a seeded one"])
def test_a_federation_runs_on_an_imported_backbone_without_a_network(tmp_path, name):
    is_seeded = not name.startswith("hf:")
    if is_seeded:
        name = f"local-dir:{VITS['dinov2-registers'](tmp_path / 'source')}"
    try:
        api.pull(name, export_to=tmp_path / "backbone.zip")
    except api.InputError as error:
        if "Cannot download" not in str(error):
            raise
        pytest.skip(str(error))
    if is_seeded:
        (tmp_path / "source").rename(tmp_path / "gone")
    support = str(Path(sys.modules["network"].__file__).parent)
    environment = os.environ | {"FEDPROMPT_HOME": str(tmp_path / "home"), "PYTHONPATH": support}
    network = Network([])
    try:
        command = [*network.on("none"), sys.executable, "-c", FEDERATION, tmp_path]
        subprocess.run(command, env=environment, cwd=tmp_path, timeout=400, check=True)
    finally:
        network.close()
    summary = api.load_run(tmp_path / "runs/offline").summary
    assert (summary["backbone"], summary["images"], summary["missing"]) == (name, 32, {})
    assert summary["zero_shot_accuracy"] is None
