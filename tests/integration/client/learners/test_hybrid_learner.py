import pytest
import torch

from fedprompt.client.learners.base import Received
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.training import backward
from fedprompt.common.queries.greeting import Hello
from fedprompt.common.wire.messages import holds, unpack
from learning import batch_of, first_round, losses_of, make_learner, samples_of, trained
from pictures import CLASSES
from studies import Federation, study

PLAIN = {"hybrid.visual_tokens": 0}


def test_training_equals_that_on_centred_features(tiny, pictures):
    """With one batch an epoch, the centre is the features' mean throughout."""
    settings = PLAIN | {"training": {"batch_size": 200, "epochs": 4}}
    learner, samples = make_learner(tiny, study("hybrid", settings)), samples_of(pictures, every=7)
    state, received = trained(learner, samples)
    prompts, _ = learner.finish(state, received)

    features, labels = learner.image_features(samples, None)[0], batch_of(learner, samples).labels
    offsets, bias = (torch.zeros_like(prompts[k], requires_grad=True) for k in ("offsets", "bias"))
    rate = learner.study.training.learning_rate * learner.learning_rate_factor("offsets")
    optimizer = torch.optim.Adam([offsets, bias], rate)

    def logits():
        centred = features - features.mean(0)
        return tiny.logit_scale * (centred @ (learner.anchors + offsets).T + bias)

    for _ in range(4):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits() + labels.bincount().log(), labels).backward()
        optimizer.step()
    ours = learner.classifier(prompts, CLASSES)(samples)
    torch.testing.assert_close(ours, logits().detach(), atol=0.02, rtol=0)


@pytest.mark.parametrize("method", ["hybrid", "local"])
def test_a_round_inherits_no_centre_from_the_one_before(tiny, pictures, method):
    used, fresh = (make_learner(tiny, study(method, PLAIN)) for _ in range(2))
    samples = samples_of(pictures, every=7)
    trained(used, samples_of(pictures, CLASSES[:1]))
    first, second = (trained(learner, samples)[0].prompts for learner in (used, fresh))
    torch.testing.assert_close(first, second, atol=0, rtol=0)


def test_the_loss_allows_for_the_sites_own_mix_of_classes(tiny, pictures):
    samples = samples_of(pictures, ["amber"], 10) + samples_of(pictures, ["blue"], 30)
    learner = make_learner(tiny, study("hybrid", PLAIN | {"hybrid.anchor_weight": 0}))
    received = first_round(learner, samples)
    losses = losses_of(learner, learner.begin(None, received), batch_of(learner, samples), received)
    torch.testing.assert_close(losses, -torch.tensor([0.75, 0.75, 0.75, 0.25]).log())


def test_under_privacy_a_findings_prior_is_its_noised_odds(tiny):
    settings = PLAIN | {"task": "multi-label", "classes": ("a", "b", "c")}
    learner = make_learner(tiny, study("hybrid", settings))
    privacy = study("hybrid", {"privacy.epsilon": 8}).privacy
    learner.study = learner.study.model_copy(update={"privacy": privacy})
    # The noise has hidden the first finding, and taken the last beyond the number of images.
    received = Received({}, (), 1, {"counts": [0.0, 10.0, 25.0]}, train_images=20)
    odds = torch.tensor([1.5 / 21.5, 1, 26.5 / 1.5])
    torch.testing.assert_close(learner.log_prior(received), odds.log())


@pytest.mark.parametrize("mode", ["pooled", "read-only", "full"])
def test_patch_means_are_the_same_on_every_path(tiny, pictures, mode):
    encoder, samples = ImageEncoder(tiny), samples_of(pictures, every=40)
    plain = encoder.with_patch_means(samples, None, mode, 1)
    prompted = encoder.with_patch_means(samples, torch.ones(1, 2, 1, 64), mode, 1)
    assert torch.equal(plain[0, :, :32], encoder.features(samples))
    assert torch.equal(plain[..., 32:], prompted[..., 32:])
    assert not torch.equal(plain[..., :32], prompted[..., :32])
    pixels = torch.stack([tiny.preprocess(sample.open()) for sample in samples])
    values = tiny.image.frozen_pass(pixels, torch.float).context[:, 1, 1].mean(2).flatten(1)
    expected = torch.nn.functional.normalize(values)
    torch.testing.assert_close(plain[0, :, 32:], expected, atol=1e-3, rtol=0)


def test_a_batch_in_pieces_has_the_same_gradient(tiny, pictures, monkeypatch):
    gradients, samples = [], samples_of(pictures, every=20)
    for size in (6, 2):
        settings = {"backbone.prompt_mode": "full", "hybrid.visual_tokens": 2}
        learner = make_learner(tiny, study("hybrid", settings))
        pieces = lambda s, _, n=size: [slice(at, at + n) for at in range(0, len(s), n)]  # noqa: E731
        monkeypatch.setattr(learner, "micro_batches", pieces)
        received = first_round(learner, samples)
        state = learner.begin(None, received)
        state.prompts = {name: value.requires_grad_() for name, value in state.prompts.items()}
        backward(learner, state, batch_of(learner, samples), received)
        gradients.append({name: value.grad for name, value in state.prompts.items()})
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_site_can_withhold_its_label_counts(tmp_path, pictures):
    rules = ["min_train_images", "min_summed_class", "min_summed_images", "min_count"]
    lines = ["label_counts = false", 'feature_sums = "clear"', *(f"{rule} = 1" for rule in rules)]
    (tmp_path / "policy.toml").write_text("\n".join(lines))
    settings = {"partition.policy": tmp_path / "policy.toml"}
    silent = Federation(tmp_path / "a", pictures, "hybrid", settings).run()
    hellos = [r.content for _, _, r in silent.grid.traffic if holds(r.content, Hello)]
    assert {unpack(content, Hello)[0].label_counts for content in hellos} == {None}
    usual = Federation(tmp_path / "b", pictures, "hybrid").run()
    assert (silent.prompts["offsets"] == usual.prompts["offsets"]).all()
