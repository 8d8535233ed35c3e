"""Studies on backbones that lack a text tower, or take no prompts."""

import pytest

from families import EXTRACTORS, VITS
from fedprompt import api
from fedprompt.server.monitoring.collector import RunsCollector
from learning import samples_of
from models import load
from sites import Visit
from studies import Federation, study


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("backbones")
    kinds = ("dinov2", "resnet", "siglip", "virchow")
    return {kind: (VITS | EXTRACTORS)[kind](root / kind) for kind in kinds}


@pytest.mark.parametrize("kind", ["dinov2", "resnet", "virchow"])
@pytest.mark.parametrize("method", ["hybrid", "probe"])
def test_a_method_that_needs_no_text_learns_predicts_and_reports(
    folders, pictures, tmp_path, kind, method
):
    settings = {"backbone.model": f"local-dir:{folders[kind]}", "partition.scheme": "iid"}
    Federation(tmp_path / "run", pictures, method, settings).run()
    run = api.load_run(tmp_path / "run")
    assert run.summary["balanced_accuracy"] > 0.6
    assert run.summary["zero_shot_accuracy"] is run.summary["zero_shot"]["accuracy"] is None
    is_noted = any("takes no prompts" in note for note in run.summary["notes"])
    assert is_noted == ((kind, method) == ("resnet", "hybrid"))
    assert any("mean of its patches" in n for n in run.summary["notes"]) == (kind == "virchow")
    exported = api.load_model(run.model().export(tmp_path / "model.safetensors"))
    assert list(exported.predict(pictures / "test")) == list(run.predict(pictures / "test"))
    assert "Before training (zero-shot)" not in run.report().read_text()
    assert list(RunsCollector(run.path, api.Observer()).collect())


@pytest.mark.parametrize("method", ["fedmgp", "capt"])
def test_the_papers_methods_train_both_towers_of_a_siglip(folders, pictures, tmp_path, method):
    settings = {"backbone.model": f"local-dir:{folders['siglip']}", "partition.clients": 2}
    rounds = Federation(tmp_path / "run", pictures, method, settings).run().folder.rounds()
    assert rounds[-1]["loss"] < rounds[0]["loss"]


@pytest.mark.parametrize("method", ["promptfl", "fedmgp", "capt", "zeroshot"])
def test_a_method_that_needs_text_is_refused_before_the_data_is_read(folders, tmp_path, method):
    settings = {"backbone.model": f"local-dir:{folders['dinov2']}"}
    with pytest.raises(api.InputError, match=r"no text tower.*work on it: .*hybrid.*probe"):
        Federation(tmp_path / "run", tmp_path / "no-data", method, settings)
    with pytest.raises(api.InputError, match="no text tower"):
        study(method, {"backbone.model": "timm:resnet18.a1_in1k"})


def test_a_real_site_says_what_its_backbone_lacks(folders, pictures, tmp_path):
    chosen = study("promptfl", {"backbone.model": "hf:maker/model"})
    visit = Visit(load(folders["dinov2"]), tmp_path, samples_of(pictures), chosen)
    assert visit.hello() == "no-text-tower"
