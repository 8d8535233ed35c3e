import pytest
import torch
from torch.nn.functional import cross_entropy, normalize

from fedprompt.client.learners.fedmap import effective_rank, misalignment
from learning import batch_of, first_round, losses_of, make_learner, samples_of, trained
from studies import study


def test_tsa_lowers_misalignment(tiny, pictures):
    def after_training(weight):
        settings = {"fedmap.tsa_weight": weight, "fedmap.visual_tokens": 4, "training.epochs": 8}
        learner = make_learner(tiny, study("fedmap", settings))
        return learner.finish(*trained(learner, samples_of(pictures)))[1].scores["misalignment"]

    assert after_training(10) < 0.9 * after_training(0)


def test_the_loss_and_the_prototypes_follow_the_definition(tiny, pictures):
    learner = make_learner(tiny, study("fedmap", {"training.prior_weight": 0}))
    amber, blue = (samples_of(pictures, [name]) for name in ("amber", "blue"))
    received = first_round(learner, amber + blue)
    state, anchors = learner.begin(None, received), learner.anchors

    def features(samples):
        return learner.image_features(samples, state.prompts["visual"])[0]

    losses_of(learner, state, batch_of(learner, amber[:2] + blue[:1]), received)
    batch = batch_of(learner, amber[2:5])
    losses = losses_of(learner, state, batch, received)

    first, second = (normalize(features(part).mean(0), dim=0) for part in (amber[:2], amber[2:5]))
    seen = torch.stack([normalize(0.9 * first + 0.1 * second, dim=0), features(blue[:1])[0]])
    torch.testing.assert_close(state.memory["prototypes"][:2], seen)
    assert not state.memory["prototypes"][2:].any()
    image = features(batch.samples)
    msa = cross_entropy(tiny.logit_scale * image @ anchors.T, batch.labels, reduction="none")
    tsa = (image @ seen.T - anchors[0] @ anchors[:2].T).square().mean(1)
    torch.testing.assert_close(losses, msa + 10 * tsa)


def test_an_anchor_is_the_normalised_mean_of_its_descriptions(tiny):
    learner = make_learner(tiny, study("fedmap"))
    texts = tiny.text.tokenizer(list(learner.codebook.descriptions["blue"]))
    expected = normalize(tiny.model.encode_text(texts, normalize=True).mean(0), dim=0)
    torch.testing.assert_close(learner.anchors[1], expected)


def test_the_diagnostics_on_known_geometry():
    cross = torch.cat([torch.eye(5)[:3], -torch.eye(5)[:3]])
    assert effective_rank(cross + 7) == pytest.approx(3, abs=1e-3)
    assert effective_rank(torch.ones(4, 5)) == 0
    assert misalignment(torch.eye(2), torch.eye(2).flip(0)) == 0
    assert misalignment(torch.eye(2)[[0, 0]], torch.eye(2)) == pytest.approx(0.5**0.5)
