"""The site's counts in the logits, and centred gradients."""

from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy, one_hot

from fedprompt.client.learners.base import Received
from fedprompt.common.errors import InputError
from fedprompt.common.settings.loading import amend
from learning import batch_of, first_round, losses_of, make_learner, samples_of, trained
from studies import METHODS, study


@pytest.fixture(scope="module")
def skewed(pictures):
    return samples_of(pictures, ["amber"]) + samples_of(pictures, ["blue", "green"], every=15)


@pytest.mark.parametrize("weight", [0, 0.5, 1])
@pytest.mark.parametrize("method", ["promptfl", "vpt", "fedmap", "fedmgp"])
def test_the_log_counts_are_added_to_the_logits(tiny, skewed, method, weight):
    alone = {"fedmap.tsa_weight": 0, "fedmgp.groups": 1, "fedmgp.shared_groups": 1}
    learner = make_learner(tiny, study(method, alone | {"training.prior_weight": weight}))
    received = replace(first_round(learner, skewed), label_counts=[30, 2, 2, 1])
    state, batch = learner.begin(None, received), batch_of(learner, skewed[-6:])
    logits = learner.classifier(state.prompts, learner.study.classes)(batch.samples)
    logits = logits + weight * torch.tensor([30.0, 2, 2, 1]).log()
    expected = cross_entropy(logits, batch.labels, reduction="none")
    torch.testing.assert_close(
        losses_of(learner, state, batch, received), expected, atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("method", METHODS)
def test_it_is_on_by_default_changes_every_method_and_sends_nothing_more(tiny, skewed, method):
    def sent(settings):
        learner = make_learner(tiny, study(method, settings))
        return learner.finish(*trained(learner, skewed))

    (usual, report), (plain, plain_report) = sent({}), sent({"training.prior_weight": 0})
    assert {k: v.shape for k, v in usual.items()} == {k: v.shape for k, v in plain.items()}
    assert not any(usual[name].equal(plain[name]) for name in usual)
    assert report.scores.keys() == plain_report.scores.keys()
    assert report.vectors.keys() == plain_report.vectors.keys()


def test_centring_takes_its_share_of_each_groups_mean_gradient(tiny, skewed):
    learner = make_learner(tiny, study("vpt", {"training.prior_weight": 0}))
    learner.study = amend(learner.study, {"training.centring": 0.75})
    logits = torch.randn(2, 5, 4, generator=torch.Generator().manual_seed(0), requires_grad=True)
    labels = torch.tensor([0, 0, 0, 1, 3])
    errors = learner.loss(logits, labels, first_round(learner, skewed))
    torch.testing.assert_close(errors[1], cross_entropy(logits[1], labels, reduction="none"))
    errors.sum().backward()
    plain = logits.softmax(-1) - one_hot(labels, 4)
    torch.testing.assert_close(logits.grad, plain - 0.75 * plain.mean(1, keepdim=True))


@pytest.mark.parametrize("key", ["training.prior_weight", "training.centring"])
def test_privacy_has_neither(tiny, skewed, key):
    with pytest.raises(InputError, match=f"{key} .*privacy.epsilon"):
        study("vpt", {"privacy.epsilon": 8, key: 0.5})

    def gradient(used):
        learner = make_learner(tiny, private)
        learner.study = used
        logits = torch.zeros(2, 4, requires_grad=True)
        received = replace(first_round(learner, skewed), label_counts=())
        learner.loss(logits, torch.tensor([0, 1]), received).sum().backward()
        return logits.grad

    # A coordinator that does not check its study gains nothing by it.
    private = study("vpt", {"privacy.epsilon": 8})
    with pytest.raises(InputError, match=f"{key} .*privacy.epsilon"):
        make_learner(tiny, amend(private, {key: 0.5}))
    torch.testing.assert_close(gradient(amend(private, {key: 0.5})), gradient(private))


@pytest.mark.parametrize(
    ("settings", "images", "size"),
    [
        ({}, 100, 32),
        ({}, 600, 50),
        ({}, 9000, 128),
        ({"training.batch_size": 20}, 600, 20),
        ({"training.batch_size": 20, "training.max_batches": 10}, 600, 60),
        ({"privacy.epsilon": 4}, 600, 32),
    ],
)
def test_a_large_sites_batches_grow_unless_their_size_was_chosen(settings, images, size):
    training = study("fedmap", {"backbone.model": "ViT-B-32:openai"} | settings).training
    assert training.batch_size_for(images) == size


def test_centring_fades_with_the_rate(tiny):
    def gradient(centring, number):
        learner = make_learner(tiny, study("vpt", {"rounds": 10, "training.centring": centring}))
        logits = torch.eye(4).requires_grad_()
        received = Received({}, [1] * 4, number)
        learner.loss(logits, torch.tensor([0, 0, 0, 1]), received).sum().backward()
        return logits.grad.mean(0)

    torch.testing.assert_close(gradient(0.9, 1), 0.1 * gradient(0, 1))
    torch.testing.assert_close(gradient(0.9, 6), 0.2 * gradient(0, 6))
    torch.testing.assert_close(gradient(0.9, 10), gradient(0, 10))
