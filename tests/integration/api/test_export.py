import shutil
import sys
from dataclasses import replace

import pytest

from fedprompt import api
from fedprompt.cli.main import main
from fedprompt.client.model.pull import pull
from fedprompt.common.files.model_file import ModelFile
from studies import METHODS, Federation


def logits(model, pictures):
    return [each.logits for each in model.predict(sorted(pictures.glob("test/*/0.png")))]


@pytest.mark.parametrize("method", METHODS)
def test_an_export_gives_the_same_logits_elsewhere(pictures, method, tmp_path, monkeypatch):
    run = api.load_run(Federation(tmp_path / "run", pictures, method).run().folder.path)
    expected = {site: logits(run.model(site), pictures) for site in (None, "site-3")}
    assert expected[None] != expected["site-3"]
    files = {site: run.model(site).export(tmp_path / f"{site}.safetensors") for site in expected}
    monkeypatch.setenv("FEDPROMPT_HOME", str(tmp_path / "another machine"))
    for site, file in files.items():
        model = api.load_model(file)
        assert (model.site, model.round, model.study.method) == (site, 3, method)
        assert logits(model, pictures) == expected[site]
        assert str(pictures).encode() not in file.read_bytes()


def test_the_precision_travels_and_the_backbone_may_lie_elsewhere(pictures, tmp_path):
    settings = {"rounds": 1, "compute.precision": "fp32", "compute.threads": 1}
    Federation(tmp_path / "run", pictures, "promptfl", settings).run()
    model = api.load_model(api.load_run(tmp_path / "run").model().export(tmp_path / "m"))
    assert (model.study.compute.precision, model.study.compute.threads) == ("fp32", None)
    moved = model.with_backbone(f"local-dir:{shutil.copytree(pull('tiny'), tmp_path / 'moved')}")
    assert logits(moved, pictures) == logits(model, pictures)


def test_the_commands_export_and_predict(runs, pictures, tmp_path, monkeypatch, capsys):
    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedprompt", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, "".join(capsys.readouterr())

    run, file, images = runs / "fedmap", tmp_path / "colours.safetensors", pictures / "test/blue"
    assert command("export", run, "--out", file)[0] == 0
    assert command("predict", file, images) == (0, command("predict", run, images)[1])
    model = ModelFile.read(file)
    replace(model, prompts={"other": model.prompts["visual"]}).write(tmp_path / "unfit")
    for arguments, message in (
        (("export", run, "--out", file), "already exists"),
        (("export", run, "--out", tmp_path / "new", "--site", "site-9"), "no site 'site-9'"),
        (("predict", file, images, "--site", "site-1"), "one model only"),
        (("predict", run / "checkpoint.safetensors", images), "is not a model"),
        (("predict", run / "run.json", images), "Cannot read"),
        (("predict", tmp_path / "unfit", images), "do not fit"),
    ):
        code, output = command(*arguments)
        assert (code, message in output) == (2, True), output
