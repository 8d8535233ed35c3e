import zipfile

from commands import fedprompt
from packages import build_the_wheel


def test_the_wheel_runs_the_demo_outside_the_checkout(tmp_path, monkeypatch):
    with zipfile.ZipFile(build_the_wheel(tmp_path)) as wheel:
        assert {name.split("/")[0].split("-")[0] for name in wheel.namelist()} == {"fedprompt"}
        assert wheel.getinfo("fedprompt/simulation/sample/fashion-mnist.npz").file_size < 2e6
        wheel.extractall(tmp_path / "site")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"))
    small = ["backbone.model=tiny", "backbone.image_size=32", "rounds=1"]
    result = fedprompt("demo", *(f"--set={setting}" for setting in small), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert str(tmp_path / "site") in (tmp_path / "runs/demo-fedmap/run.json").read_text()
