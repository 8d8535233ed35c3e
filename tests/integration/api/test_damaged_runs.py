"""A run folder or a backbone that has lost a file, or a part of one."""

import shutil

import pytest
from typer.testing import CliRunner

from fedprompt import api
from fedprompt.cli.main import app
from fedprompt.client.model import store
from fedprompt.common.observer import Observer
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation.launch import in_this_process
from fedprompt.simulation.preparation import plan_resumed
from studies import Federation


@pytest.fixture(scope="module")
def finished(tmp_path_factory, pictures):
    return Federation(tmp_path_factory.mktemp("sound") / "run", pictures, "vpt").run().folder.path


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def zero_the_end(path):
    path.write_bytes(path.read_bytes()[:-256] + bytes(256))


def resume(run):
    return plan_resumed(RunFolder(run), {}, Observer())


def test_a_damaged_model_never_predicts(run, pictures, tmp_path):
    exported = api.load_run(run).model().export(tmp_path / "exported.safetensors")
    for path in (exported, run / "model.safetensors"):
        zero_the_end(path)
        with pytest.raises(api.InputError, match=f"{path.name} is damaged"):
            api.load_model(path).predict(pictures)


def test_damaged_weights_of_a_backbone_are_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDPROMPT_HOME", str(tmp_path))
    zero_the_end(store.find(api.pull("tiny")) / store.WEIGHTS)
    with pytest.raises(api.InputError, match=f"{store.WEIGHTS} is damaged.* pull"):
        api.pull("tiny")


@pytest.mark.parametrize(
    ("file", "use"),
    [
        ("run.json", api.load_run),
        ("model.safetensors", lambda run: api.load_run(run).model()),
        ("rounds.jsonl", lambda run: api.load_run(run).report()),
        ("rounds.jsonl", lambda run: api.load_run(run).rounds),
        ("rounds.jsonl", resume),
        ("evidence.json", lambda run: api.load_run(run).report()),
        ("checkpoint.safetensors", lambda run: api.load_run(run).model("site-1").export(run / "x")),
        ("checkpoint.safetensors", resume),
        ("splits.json", resume),
    ],
)
def test_a_missing_file_is_named(run, file, use):
    (run / file).unlink()
    with pytest.raises(api.InputError, match=file):
        use(run)


def test_a_report_without_the_summary_names_it(run):
    (run / "summary.json").unlink()
    assert "summary.json" in CliRunner().invoke(app, ["report", str(run)]).output


def test_evaluate_says_that_it_cannot_know_the_training_images(run, pictures):
    (run / "splits.json").unlink()
    with pytest.raises(api.InputError, match=r"lacks splits\.json"):
        api.load_run(run).model().evaluate(pictures / "test")


def test_resuming_brings_lost_evidence_back(run):
    folder, before = RunFolder(run), api.load_run(run).evidence
    folder.evidence_path.unlink()
    assert not folder.is_finished(folder.info().study)
    in_this_process(folder, Observer(), 1)
    assert folder.evidence() == before
