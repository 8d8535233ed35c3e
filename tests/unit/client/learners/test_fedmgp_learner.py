import numpy as np
import open_clip
import pytest
import torch

from fedprompt.client.data.dataset import Sample
from fedprompt.client.learners.base import Batch, LocalState, Received
from fedprompt.client.learners.fedmgp import group_count, group_distance
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.device import Device
from fedprompt.client.model.libraries.from_open_clip import OpenClipNetwork
from fedprompt.common.methods.fedmgp import FedMGPSettings
from fedprompt.common.settings.loading import given_values, resolve
from learning import first_round, losses_of, make_learner, samples_of, trained
from models import load
from studies import EXAMPLES, study


def the_papers(settings):
    values = given_values(EXAMPLES / "fedmgp-dirichlet.toml", {})
    return resolve(values | {"training.views": 1} | settings)


def test_matches_the_authors_implementation(real_data, monkeypatch):
    folder = real_data("fedmgp-reference")
    stored = dict(np.load(folder / "vectors.npz"))
    classes = stored.pop("class_names").tolist()
    given = {name: torch.tensor(value) for name, value in stored.items()}
    backbone = load(folder / "model")
    prompts = {
        name: given[f"{name}_prompts"][:, None].requires_grad_() for name in ("text", "visual")
    }
    batch = Batch([Sample(None, str(n)) for n in range(6)], given["labels"])

    def learner_with(**settings):
        chosen = {f"fedmgp.{key}": value for key, value in settings.items()}
        learner = make_learner(backbone, the_papers({"classes": classes} | chosen))
        monkeypatch.setattr(
            learner.encoder, "_prefetcher", lambda sample: given["images"][int(sample.name)]
        )
        return learner

    def loss(**settings):
        received = Received(prompts, [3, 1, 1, 1], 1)
        return losses_of(learner_with(**settings), LocalState(prompts), batch, received).mean()

    learner, cross_entropy = learner_with(), loss(diversity="none")
    gradients = torch.autograd.grad(cross_entropy, list(prompts.values()))
    ours = {
        "text_features": backbone.text_features(learner.sentences, prompts["text"][:, None]),
        "image_features": learner.image_features(batch.samples, prompts["visual"]),
        "mean_logits": learner.classifier(prompts, classes)(batch.samples),
        "cross_entropy": cross_entropy,
        "grad_text_prompts": gradients[0][:, 0],
        "grad_visual_prompts": gradients[1][:, 0],
        "l1_distance": cross_entropy - loss(),
    }
    for name, value in ours.items():
        torch.testing.assert_close(value, given[name].float(), atol=1e-4, rtol=0, msg=name)
    assert (loss(diversity_sign="together") - cross_entropy).item() == pytest.approx(
        given["l1_distance"].item(), abs=1e-4
    )


def test_uploads_5120_numbers_on_vit_b_16():
    chosen, name = the_papers({"classes": ["a", "b"]}), "ViT-B-16-quickgelu"
    model = open_clip.create_model(name).requires_grad_(False)
    config = open_clip.get_model_config(name)
    network = OpenClipNetwork(model, open_clip.get_tokenizer(name), config)
    backbone = Backbone(network, chosen.backbone, Device())
    learner = make_learner(backbone, chosen)
    received = first_round(learner, [])
    upload, _ = learner.finish(learner.begin(None, received), received)
    assert sum(value.numel() for value in upload.values()) == 5120


@pytest.mark.parametrize(("form", "expected"), [(None, 2**0.5), ("mean-square", 2 / 32)])
def test_l2_is_the_euclidean_distance_unless_a_study_has_the_first_form(tiny, form, expected):
    settings = {"fedmgp.diversity": "l2"} | ({"fedmgp.l2_form": form} if form else {})
    apart, labels = torch.eye(32)[:2, None], torch.tensor([0])

    def loss(weight):
        learner = make_learner(
            tiny, study("fedmgp", settings | {"fedmgp.diversity_weight": weight})
        )
        encoded, received = {"text": apart.expand(-1, 4, -1)}, first_round(learner, [])
        return learner.image_losses(encoded, apart, labels, None, received).item()

    assert loss(0) - loss(1) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["l1", "l2", "cosine"])
def test_the_diversity_term_moves_groups_apart(tiny, pictures, kind):
    samples = samples_of(pictures, every=5)

    def spread(**settings):
        values = {"training.epochs": 8, "fedmgp.diversity": kind, "fedmgp.diversity_weight": 100}
        learner = make_learner(
            tiny, study("fedmgp", values | {f"fedmgp.{k}": v for k, v in settings.items()})
        )
        prompts = trained(learner, samples)[0].prompts
        text = tiny.text_features(learner.sentences, prompts["text"][:, None])
        image = learner.image_features(samples, prompts["visual"])
        return torch.stack([group_distance(part, kind).mean() for part in (text, image)])

    apart, without = spread(), spread(diversity="none")
    assert (apart > without).all()
    assert (spread(diversity_sign="together") < without).all()


def test_global_slots_overwrite_the_groups_that_were_sent(tiny):
    learner = make_learner(tiny, study("fedmgp"))
    first = first_round(learner, [], text=[0, 0, 0, 9, 5], visual=[5, 0, 9, 0, 0])
    state = learner.begin(None, first)
    upload, _ = learner.finish(state, first)
    assert torch.equal(upload["text"], state.prompts["text"][[3, 4]])
    assert torch.equal(upload["visual"], state.prompts["visual"][[2, 0]])

    averaged = {name: value + 1 for name, value in upload.items()}
    after = learner.begin(state, Received(averaged, first.label_counts, 2)).prompts
    assert torch.equal(after["visual"][[2, 0]], averaged["visual"])
    assert torch.equal(after["visual"][[1, 3, 4]], state.prompts["visual"][[1, 3, 4]])

    latecomer = learner.begin(None, Received(averaged, first.label_counts, 7)).prompts
    assert torch.equal(latecomer["text"][:2], averaged["text"])


def test_a_score_is_the_highest_cosine_with_a_global_group(tiny):
    learner = make_learner(tiny, study("fedmgp"))
    received = first_round(learner, [], number=2)
    state = learner.begin(None, received)
    state.prompts["visual"][4] = 3 * received.prompts["visual"][1]
    scores = learner.finish(state, received)[1].vectors["visual_scores"]
    assert [score > 0.999 for score in scores] == [True, True, False, False, True]


@pytest.mark.parametrize(("counts", "groups"), [([1, 0, 1], 2), ([2, 2], 3), ([16, 0], 5)])
def test_auto_gives_few_shot_sites_fewer_groups(counts, groups):
    assert group_count(FedMGPSettings(groups="auto"), counts) == groups
    assert group_count(FedMGPSettings(), counts) == 5


def test_visual_prompts_can_have_a_rate_of_their_own(tiny, pictures):
    learner = make_learner(tiny, study("fedmgp", {"training.visual_rate_factor": 0.1}))
    state, received = trained(learner, samples_of(pictures, every=10))
    steps = [(state.prompts[k][:2] - v).abs().max().item() for k, v in received.prompts.items()]
    assert steps == pytest.approx([0.01, 0.001], rel=1e-3)  # Adam's first step is its rate.
