import numpy as np
import pytest
import torch

from fedprompt import api
from fedprompt.client.task import TorchSingleLabel
from fedprompt.common.errors import InputError
from fedprompt.common.queries.training import TrainReply
from fedprompt.common.settings.loading import resolve
from fedprompt.common.wire.messages import holds
from fedprompt.simulation import probe
from pictures import write_class_folders
from studies import Federation, assert_same_prompts, study


def accuracy(run, paths, site=None):
    return np.mean([p.label == p.path.split("/")[-2] for p in run.predict(paths, site=site)])


@pytest.mark.parametrize("method", ["zeroshot", "local", "probe"])
def test_predict_gives_a_references_own_figures(tmp_path, pictures, method):
    federation = Federation(tmp_path / "run", pictures, method).run()
    run = api.load_run(tmp_path / "run")
    assert accuracy(run, pictures / "test") == run.summary["accuracy"]
    paths = [pictures / sample.name for sample in federation.plan.sites["site-2"]["test"]]
    assert accuracy(run, paths, "site-2") == run.summary["sites"]["site-2"]["personal"]["accuracy"]
    assert run.summary["upload_values"] == 0
    assert "not federated learning" in run.report().read_text()


def test_zeroshot_is_the_untrained_model(tmp_path, pictures):
    federation = Federation(tmp_path / "run", pictures, "zeroshot").run()
    summary = federation.folder.summary()
    assert summary["rounds_completed"] == 1
    assert summary["confusion"] == summary["zero_shot"]["confusion"]
    replies = [r.content for _, _, r in federation.grid.traffic if holds(r.content, TrainReply)]
    assert [len(content["arrays"]) for content in replies] == [0] * 4


def test_a_site_alone_learns_the_same_whoever_else_is_there(tmp_path, pictures):
    settings = {"partition.clients": 3}
    together = Federation(tmp_path / "a", pictures, "local", settings).run()
    sizes = {site: len(parts["train"]) for site, parts in together.plan.sites.items()}
    largest = sorted(sizes).index(max(sizes, key=sizes.get))
    alone = Federation(tmp_path / "b", pictures, "local", settings)
    alone.grid.offline = {0, 1, 2} - {largest}
    assert_same_prompts(together.prompts, alone.run().prompts)


@pytest.mark.parametrize("patch_layers", [0, 2])
def test_the_probe_pools_and_is_chosen_on_validation_images(tmp_path, pictures, patch_layers):
    settings = {"partition.scheme": "disjoint", "probe.patch_layers": patch_layers}
    federation = Federation(tmp_path / "a", pictures, "probe", settings).run()
    assert federation.folder.summary()["accuracy"] > 0.9  # No site has more than one class.
    penalty = federation.folder.rounds()[0]["method"]["penalty"]
    given = Federation(tmp_path / "b", pictures, "probe", settings | {"probe.penalty": penalty})
    assert_same_prompts(given.run().prompts, federation.prompts)


def test_the_probe_never_sees_a_test_image(tmp_path):
    models = []
    for seed in (1, 2):
        write_class_folders(tmp_path / f"{seed}/train", 12)
        write_class_folders(tmp_path / f"{seed}/test", 4, seed)
        models.append(
            Federation(tmp_path / f"run-{seed}", tmp_path / str(seed), "probe").run().prompts
        )
    assert_same_prompts(*models)


def test_the_probe_weighs_a_rare_class_like_a_common_one():
    features, labels = torch.tensor([[-1.0]] * 50 + [[1.0]]), torch.tensor([0] * 50 + [1])
    weights, bias = probe._logistic(features, labels, TorchSingleLabel("ab"), penalty=1)
    assert float(bias[0] - bias[1]) == pytest.approx(0, abs=1e-3)
    assert weights[1] > 0 > weights[0]


@pytest.mark.parametrize("method", ["zeroshot", "probe"])
def test_no_privacy_is_claimed_for_what_does_not_train(method):
    with pytest.raises(InputError, match="no training that"):
        study(method, {"privacy.epsilon": 8})


@pytest.mark.parametrize("method", ["zeroshot", "local", "probe"])
def test_a_reference_cannot_be_deployed(tmp_path, method):
    api.provision(tmp_path / "kits", hosts=["localhost"], port=9000, sites=["a"])
    (tmp_path / "study.toml").write_text(f'name = "s"\nmethod = "{method}"\nclasses = ["a", "b"]')
    with pytest.raises(InputError, match="cannot be deployed"):
        api.submit(tmp_path / "study.toml", kit=tmp_path / "kits/server")


def test_a_site_can_train_alone_under_privacy(tmp_path, pictures):
    federation = Federation(tmp_path / "run", pictures, "local", {"privacy.epsilon": 8}).run()
    assert 7 < federation.folder.summary()["epsilon"] <= 8


def test_a_new_study_is_refused_what_its_method_cannot_use_and_a_stored_one_passes_over_it(
    tmp_path, pictures
):
    settings = {"method": "oneshot", "rounds": 3, "training.epochs": 2}
    with pytest.raises(InputError, match="oneshot cannot use rounds = 3"):
        api.simulate(out=tmp_path / "run", settings=settings | {"data.path": pictures})
    api.provision(tmp_path / "kits", hosts=["localhost"], port=9000, sites=["a"])
    with pytest.raises(InputError, match="oneshot cannot use rounds = 3"):
        api.submit(kit=tmp_path / "kits/server", settings=settings)
    Federation(tmp_path / "run", pictures, "oneshot").run()
    run = api.simulate(out=tmp_path / "run", settings=settings, resume=True)
    assert (run.study.rounds, run.study.training.epochs) == (1, 1)


def test_a_private_run_cannot_be_resumed_into_a_calibrated_one(tmp_path, pictures):
    Federation(tmp_path / "run", pictures, "vpt", {"privacy.epsilon": 8})
    with pytest.raises(InputError, match="does not cover"):
        api.simulate(out=tmp_path / "run", settings={"evidence.calibrate": True}, resume=True)


@pytest.mark.parametrize("method", ["fedmap", "oneshot", "local"])
def test_the_demo_gives_a_method_only_what_it_can_use(tmp_path, monkeypatch, method):
    monkeypatch.setattr("fedprompt.api.studies._simulate", lambda values, *_: resolve(values))
    settings = {"method": method, "backbone.model": "vit-minilm"}
    chosen = api.demo(out=tmp_path, settings=settings)
    assert chosen.rounds == (1 if method == "oneshot" else 20)
    assert chosen.partition.clients == 6


@pytest.mark.parametrize("is_offline", [False, True])
def test_the_demo_falls_back_on_vit_minilm_only_if_clip_cannot_be_had(monkeypatch, is_offline):
    def pull(name):
        assert name == "ViT-B-32:openai"
        if is_offline:
            raise InputError("The hub does not answer.")

    observer, notes = api.Observer(), []
    monkeypatch.setattr(observer, "note", notes.append)
    monkeypatch.setattr("fedprompt.client.model.pull.pull", pull)
    monkeypatch.setattr("fedprompt.api.studies._simulate", lambda values, *_: resolve(values))
    chosen = api.demo(out="unused", observer=observer)
    found = chosen.backbone.model, chosen.backbone.image_size, chosen.fedmap.tsa_weight
    assert found == (("vit-minilm", 96, 1) if is_offline else ("ViT-B-32:openai", None, 10))
    assert ["does not answer" in note and "vit-minilm" in note for note in notes] == [
        True
    ] * is_offline
    own = api.demo(out="unused", settings={"method": "oneshot", "backbone.image_size": 128})
    assert (own.backbone.model, own.backbone.image_size) == (chosen.backbone.model, 128)
