import shutil
import subprocess
import sys
import zipfile

from commands import fedprompt
from studies import ROOT


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path, monkeypatch):
    source = tmp_path / "source"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "runs", "*.egg-info")
    )
    pip = [sys.executable, "-m", "pip", "--quiet"]
    offline = ["--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "wheel", *offline, "--wheel-dir", tmp_path, source], check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"fedprompt"}
        assert wheel.getinfo("fedprompt/simulation/sample/fashion-mnist.npz").file_size < 2e6
        wheel.extractall(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    small = ["backbone.model=tiny", "backbone.image_size=32", "rounds=1"]
    result = fedprompt("demo", *(f"--set={setting}" for setting in small), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert str(tmp_path / "site") in (tmp_path / "runs/demo-fedmap/run.json").read_text()
