"""The first release had fewer upper bounds. What it stored beyond today's still opens."""

import json
import shutil

import pytest

from fedprompt import api
from fedprompt.simulation.comparison.design import Design
from pictures import write_class_folders
from studies import STORED


def test_a_run_and_its_comparison_open_but_train_no_further(tmp_path, tiny):
    out = tmp_path / "comparison"
    folder = shutil.copytree(STORED / "run", out / "fedmap/seed-0")
    info = json.loads((folder / "run.json").read_text())
    info["study"]["training"]["epochs"] = 20_000
    (folder / "run.json").write_text(json.dumps(info))
    Design(["fedmap"], 1, {"training.epochs": 20_000}).write(out)
    data, run = write_class_folders(tmp_path / "pictures", 6), api.load_run(folder)
    assert list(run.predict(data, site="site-1"))
    assert "FedMAP" in run.report().read_text()
    assert api.load_comparison(out).report().exists()
    with pytest.raises(api.InputError, match=r"training\.epochs = 20000: .* at most 10,000"):
        api.simulate(out=folder, resume=True, settings={"data.path": data, "rounds": 2})
