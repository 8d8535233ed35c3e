"""`format-1/` is a run on `tiny` and one of its requests, as the first release wrote them."""

import json
import shutil
from pathlib import Path

from fedprompt import api
from fedprompt.common.messages import TrainRequest
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import amend
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation import launch
from fedprompt.simulation.preparation import plan_resumed
from pictures import write_class_folders

STORED = Path(__file__).with_name("format-1")


def test_its_run_predicts_reports_and_resumes(tmp_path, tiny):
    folder = RunFolder(shutil.copytree(STORED / "run", tmp_path / "run"))
    data, run = write_class_folders(tmp_path / "pictures", 6), api.load_run(folder.path)
    held = json.loads((folder.path / "splits.json").read_text())["sites"]["site-1"]["test"]
    guesses = run.predict([data / name for name in held], site="site-1")
    right = sum(guess.label == label for guess, label in zip(guesses, held.values(), strict=True))
    assert right / len(held) == run.summary["sites"]["site-1"]["personal"]["accuracy"]
    assert "FedMAP" in run.report().read_text()
    plan_resumed(folder, {"data.path": str(data), "rounds": 2}, Observer()).write(folder)
    launch.in_this_process(folder, Observer(), threads=1)
    assert run.summary["rounds_completed"] == 2


def test_its_sites_get_the_requests_that_they_know():
    sent = (STORED / "request.json").read_text().strip()
    request = TrainRequest.model_validate_json(sent)
    study = amend(request.study, {"validation_period": 5, "training.server_momentum_steps": 4})
    assert request.model_copy(update={"study": study}).model_dump_json() == sent
