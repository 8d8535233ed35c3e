"""`oneshot`, and measured anchors."""

import tracemalloc

import numpy as np
import pytest
from flwr.app import Message
from safetensors.numpy import load_file

from families import EXTRACTORS, VITS
from fedprompt import api
from fedprompt.client.app import client_app
from fedprompt.client.inference import zero_shot_classifier
from fedprompt.client.learners.linear import OneShotLearner
from fedprompt.client.model import image_tower
from fedprompt.common.queries.sums import SumReply
from fedprompt.common.wire.messages import holds, pack, unpack
from fedprompt.server.phases import oneshot
from fedprompt.server.phases.oneshot import choose as choice
from fedprompt.simulation.runtime.grid import SimulationGrid
from fedprompt.simulation.sites import SimulatedSites
from fedprompt.strategies.roster import Roster
from learning import make_learner, samples_of
from pictures import CLASSES, write_class_folders
from sites import seed_the_noise
from studies import METHODS, Federation, assert_same_prompts, study

MEASURED = {"anchors": "measured", "partition.scheme": "iid", "rounds": 2}


@pytest.fixture(scope="module")
def alike(tmp_path_factory):
    """Classes that overlap, so that probabilities are not all 0 and 1."""
    root = tmp_path_factory.mktemp("alike")
    colours = {name: (120 + 3 * i, 120, 120 - 2 * i * i) for i, name in enumerate(CLASSES)}
    for seed, (part, count) in enumerate({"train": 30, "val": 10, "test": 10}.items()):
        write_class_folders(root / part, count, seed, colours)
    return root


def probabilities(federation, images):
    rows = api.load_run(federation.folder.path).predict(images)
    return np.array([list(row.probabilities.values()) for row in rows])


@pytest.mark.parametrize("shrinkage", ["auto", 1e-3])
def test_however_the_images_are_dealt_out_the_model_is_the_same(alike, tmp_path, shrinkage):
    found = []
    for clients, scheme in ((1, "iid"), (7, "dirichlet")):
        settings = {"partition.clients": clients, "partition.scheme": scheme}
        settings["oneshot.shrinkage"] = shrinkage
        run = Federation(tmp_path / scheme, alike, "oneshot", settings).run()
        (record,) = run.folder.rounds()
        assert (record["accepted"], record["method"]["chosen"]) == (clients, True)
        found.append(probabilities(run, alike / "test"))
    assert np.abs(found[0] - found[1]).max() < 1e-4
    assert ((found[0] > 0.1) & (found[0] < 0.9)).mean() > 0.1


@pytest.mark.parametrize("kind", ["dinov2", "siglip", "resnet"])
def test_it_learns_on_any_backbone(pictures, tmp_path, kind):
    folder = (VITS | EXTRACTORS)[kind](tmp_path / "model")
    settings = {"backbone.model": f"local-dir:{folder}", "oneshot.views": 2}
    summary = Federation(tmp_path / "run", pictures, "oneshot", settings).run().folder.summary()
    assert (summary["rounds_completed"], summary["warnings"]) == (1, [])
    assert summary["balanced_accuracy"] > 0.9


def test_each_image_has_one_pass_which_stops_at_the_last_layer_used(
    pictures, tmp_path, monkeypatch
):
    monkeypatch.setenv("FEDPROMPT_HOME", str(tmp_path / "home"))
    settings = {"backbone.model": f"local-dir:{VITS['dinov2'](tmp_path / 'model')}"}
    settings |= {"oneshot.layers": [2], "partition.clients": 1, "data.validation_share": 0.2}
    federation, blocks = Federation(tmp_path / "run", pictures, "oneshot", settings), []
    run_block = image_tower.run_block

    def counted(block, stream, *rest, **named):
        blocks.append(len(stream))
        return run_block(block, stream, *rest, **named)

    monkeypatch.setattr(image_tower, "run_block", counted)
    federation.run()
    # Loading runs a single image, and the last pass over each part is filled up to four.
    assert 160 <= sum(size for size in blocks if size > 1) / 2 <= 160 + 3 * 3


@pytest.mark.parametrize(("far", "expected"), [(0.48, (0, 1)), (0.4, (1, 0))])
def test_a_shrinkage_far_from_the_usual_must_be_clearly_better(far, expected):
    assert choice(np.array([[0.6, 0.5], [far, 0.7]]), (1, 0.03)) == expected


def test_a_layer_that_the_backbone_lacks_is_refused(pictures, tmp_path):
    with pytest.raises(api.InputError, match=r"oneshot.layers has 9, but"):
        Federation(tmp_path / "run", pictures, "oneshot", {"oneshot.layers": [1, 9]})


def test_the_coordinator_s_memory_does_not_grow_with_the_sites(pictures, tmp_path):
    """A site's sums take 3 MB here, and a few may wait to be collected as garbage."""
    arguments = {"embed_dim": 192, "depth": 4, "num_heads": 2, "img_size": 32, "patch_size": 16}
    model = VITS["timm-vit"].func("vit_tiny_patch16_224", arguments, tmp_path / "model")
    peaks = []
    for clients in (4, 16):
        settings = {"backbone.model": f"local-dir:{model}", "partition.clients": clients}
        made = Federation(tmp_path / str(clients), pictures, "oneshot", settings)
        made.grid = SimulationGrid(client_app(SimulatedSites.of(made.folder, 1)), clients)
        tracemalloc.start()
        made.run()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert made.folder.summary()["upload_values"] * 8 > 3e6
    assert peaks[1] < peaks[0] + 12 * 3e6 / 2


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda sums: sums | {"gram": sums["gram"][1:]}, "wrong-shape"),
        (lambda sums: {k: v.astype("f") for k, v in sums.items()}, "malformed"),
        (lambda sums: sums | {"counts": np.full(4, 2**63 - 1)}, "not-finite"),
    ],
)
@pytest.mark.parametrize("culprit", [0, 3])
def test_spoilt_sums_are_left_out(pictures, tmp_path, spoil, reason, culprit):
    def tamper(site, request, reply):
        if site != culprit or not holds(reply.content, SumReply):
            return reply
        body, sums = unpack(reply.content, SumReply)
        return Message(pack(body, spoil(sums)), reply_to=request) if "gram" in sums else reply

    federation = Federation(tmp_path / "run", pictures, "oneshot")
    federation.grid.tamper = tamper
    (record,) = federation.run().folder.rounds()
    assert (record["refused"], record["accepted"]) == ({f"site-{culprit + 1}": reason}, 3)
    assert federation.folder.summary()["balanced_accuracy"] > 0.9


@pytest.mark.parametrize(("method", "settings"), [("oneshot", {}), ("vpt", MEASURED)])
def test_a_private_study_learns_within_its_budget(
    pictures, tmp_path, monkeypatch, method, settings
):
    seed_the_noise(monkeypatch)
    settings = settings | {"privacy.epsilon": 30, "partition.clients": 2}
    summary = Federation(tmp_path / "run", pictures, method, settings).run().folder.summary()
    assert 29 < summary["epsilon"] <= 30
    assert summary["balanced_accuracy"] > 0.7


def test_the_private_centre_is_the_mean_of_a_changed_roster(pictures, tmp_path, monkeypatch):
    seed_the_noise(monkeypatch)
    monkeypatch.setattr(Roster, "images", lambda _: 10_000)  # A large site has left.
    settings = {"privacy.epsilon": 30, "secure_aggregation": True, "partition.scheme": "iid"}
    made = Federation(tmp_path / "run", pictures, "oneshot", settings | {"partition.clients": 3})
    earlier = {"earlier_rosters": (("large", "site-1", "site-2"),)}
    made.folder.write_info(made.folder.info().model_copy(update=earlier))
    centre = load_file(made.run().folder.path / "mean.safetensors")["centre"]
    assert 0.5 < np.linalg.norm(centre) < 1.2  # Features have unit length.


@pytest.mark.parametrize("method", METHODS)
def test_measured_anchors_classify_from_the_start_and_travel_with_the_model(
    pictures, tmp_path, method
):
    federation = Federation(tmp_path / "run", pictures, method, MEASURED).run()
    run = api.load_run(federation.folder.path)
    assert run.summary["balanced_accuracy"] > 0.9 > run.summary["zero_shot"]["balanced_accuracy"]
    exported = api.load_model(run.model().export(tmp_path / "model.safetensors"))
    rows = list(exported.predict(pictures / "test"))
    assert np.mean([f"/{row.label}/" in row.path for row in rows]) == run.summary["accuracy"]
    assert "the sum of their features" in run.report().read_text()


@pytest.mark.parametrize("method", ["fedmap", "vpt", "hybrid"])
def test_they_need_no_text_tower(pictures, tmp_path, method):
    settings = MEASURED | {"backbone.model": f"local-dir:{VITS['dinov2'](tmp_path / 'model')}"}
    summary = Federation(tmp_path / "run", pictures, method, settings).run().folder.summary()
    assert summary["balanced_accuracy"] > 0.9


def test_a_resumed_study_keeps_its_anchors(pictures, tmp_path):
    class Interruption(api.Observer):
        def round_finished(self, record):
            raise InterruptedError

    whole = Federation(tmp_path / "whole", pictures, "fedmap", MEASURED).run()
    pieced = Federation(tmp_path / "pieced", pictures, "fedmap", MEASURED)
    with pytest.raises(InterruptedError):
        pieced.run(Interruption())
    pieced.reconnect(1)
    assert_same_prompts(pieced.run().prompts, whole.prompts)
    assert not any(holds(reply.content, SumReply) for _, _, reply in pieced.grid.traffic)


@pytest.mark.parametrize("settings", [{"method": "oneshot"}, {"anchors": "measured"}])
def test_sums_cannot_serve_novel_classes(settings):
    with pytest.raises(api.InputError, match="novel_classes"):
        study("fedmap", settings | {"partition.novel_classes": "half"})


@pytest.fixture(scope="module")
def known(alike, tiny, tmp_path_factory):
    """The weights of a model of all images, which stand in for a useful text."""
    model = Federation(tmp_path_factory.mktemp("known") / "all", alike, "oneshot").run().prompts
    # A text has no bias. The images' mean feature can carry one, since all images are near it.
    mean = make_learner(tiny, study("oneshot")).summed_features(samples_of(alike)).mean(0).numpy()
    return model["weights"] + np.outer(model["bias"], mean / (mean @ mean))


def test_a_useful_zero_shot_classifier_is_added_and_a_misleading_one_is_not(
    alike, known, tmp_path, monkeypatch
):
    few, found = {"partition.clients": 1, "partition.shots": 2}, {}
    for name, text in {"none": 0 * known, "useful": known, "misleading": -known}.items():
        monkeypatch.setattr(oneshot, "fetch_first_prompts", lambda _, w=text: {"weights": w})
        run = Federation(tmp_path / name, alike, "oneshot", few).run()
        found[name] = run.folder.rounds()[0]["method"]["zero_shot_weight"], run.prompts
    assert (found["none"][0], found["misleading"][0]) == (0, 0)
    assert_same_prompts(found["none"][1], found["misleading"][1])
    assert found["useful"][0] > 0


def test_a_site_alone_gets_the_zero_shot_classifier_too(alike, known, tmp_path, monkeypatch):
    few = {"partition.clients": 2, "partition.scheme": "iid", "partition.shots": 2}
    alone = []
    for text in (0 * known, known):
        first = {"weights": text.astype("f"), "bias": 0 * text[:, 0].astype("f")}
        monkeypatch.setattr(OneShotLearner, "first_prompts", lambda self, m=first: self.tensors(m))
        run = Federation(tmp_path / str(len(alone)), alike, "oneshot", few).run()
        alone.append(sum(s["alone"]["accuracy"] for s in run.folder.summary()["sites"].values()))
    assert run.folder.rounds()[0]["method"]["zero_shot_weight"] > 0
    assert alone[1] > alone[0]


def test_the_first_model_of_oneshot_is_the_zero_shot_classifier(tiny, pictures):
    learner, samples = make_learner(tiny, study("oneshot")), samples_of(pictures, every=30)
    first = learner.classifier(learner.first_prompts(), CLASSES)(samples)
    np.testing.assert_allclose(first, zero_shot_classifier(learner, CLASSES)(samples), atol=0.02)


def test_the_usual_shrinkage_wins_a_tie():
    losses = np.ones((len(oneshot.SHRINKAGES), 1))
    chosen = [oneshot.SHRINKAGES[choice(losses, oneshot.SHRINKAGES, u)[0]] for u in (1, 12)]
    assert chosen == [1, 10]
