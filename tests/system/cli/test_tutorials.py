"""The tutorials' own commands, outside the checkout, on the untrained backbone."""

import csv
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fedprompt import api
from ports import free_port
from studies import ROOT
from tutorials import Reader

PIP = [sys.executable, "-m", "pip", "--quiet"]
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org"]


def install(origin, folder):
    """Returns the environment in which `fedprompt` is that copy, with this one's dependencies."""
    source, target = folder / "source", folder / "installed"
    ignored = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info")
    shutil.copytree(ROOT, source, ignore=ignored)
    if origin == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "--wheel-dir", folder, source], check=True)
        (package,) = folder.glob("*.whl")
    else:
        for arguments in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "All"]):
            subprocess.run([*GIT, *arguments], cwd=source, check=True, capture_output=True)
        package = f"git+{source.as_uri()}"
    subprocess.run([*PIP, "install", *OFFLINE, "--target", target, package], check=True)
    shutil.rmtree(source)
    path = os.pathsep.join([str(target / "bin"), os.environ["PATH"]])
    return os.environ | {"PATH": path, "PYTHONPATH": str(target), "OMP_NUM_THREADS": "1"}


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_tutorials_run_as_written(origin, tmp_path):
    if origin == "git" and not shutil.which("git"):
        pytest.skip("git is not installed")
    environment, folder = install(origin, tmp_path), tmp_path / "empty"
    folder.mkdir()
    swaps = {
        "ViT-B-32:openai": "tiny",
        "9092": str(free_port()),
        "--listen": "--metrics-port 0 --listen",
    }
    with Reader(folder, environment, swaps) as reader:
        where = reader.run(f"{sys.executable} -c 'import fedprompt.api as a; print(a.__file__)'")
        assert Path(where.strip()).is_relative_to(tmp_path)
        reader.follow(ROOT / "docs/tutorials/simulation.md")
        assert (folder / "validation/report.html").exists()
        with (folder / "labels.csv").open() as labels:
            assert all(row["label"] in row["candidates"] for row in csv.DictReader(labels))
        if origin == "wheel":
            reader.follow(ROOT / "docs/tutorials/hospitals.md")
            summary = api.load_run(folder / "runs/clothes").summary
            assert summary["secure_aggregation"]
            assert summary["images"] == api.load_run(folder / "runs/first").summary["images"]
            assert api.audit(folder / "state-1").decisions
