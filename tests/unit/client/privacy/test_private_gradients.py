from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedprompt.client import training
from fedprompt.client.privacy import gradients, randomness
from fedprompt.client.privacy.accounting import Charge
from learning import batch_of, first_round, make_learner, samples_of
from pictures import CLASSES
from sites import seed_the_noise
from studies import METHODS, study

BOUND = 0.01


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    seed_the_noise(monkeypatch)


@pytest.fixture
def begin(tiny, pictures):
    def begin(method, settings=None, classes=None):
        private = {"privacy.epsilon": 8, "privacy.clip_norm": BOUND}
        learner = make_learner(tiny, study(method, private | (settings or {})))
        samples = samples_of(pictures, classes, every=15)
        received = replace(first_round(learner, samples), label_counts=())
        state = learner.begin(None, received)
        state.prompts = {k: v.clone().requires_grad_() for k, v in state.prompts.items()}
        return learner, state, samples, received

    return begin


def flat(tensors):
    return torch.cat([tensor.flatten() for tensor in tensors.values()])


def alone(learner, state, sample, received):
    """By ordinary autograd, with the prompts shared as in training without privacy."""
    batch, encoded = batch_of(learner, [sample]), learner.encode_prompts(state.prompts)
    features = learner.image_features([sample], encoded.get("visual"))
    loss = learner.image_losses(encoded, features, batch.labels, state, received).sum()
    found = torch.autograd.grad(loss, list(state.prompts.values()))
    result = dict(zip(state.prompts, found, strict=True))
    if "class_tokens" in result:
        result["class_tokens"][[name != sample.label for name in CLASSES]] = 0
    return result


@pytest.mark.parametrize("mode", ["pooled", "read-only", "full"])
@pytest.mark.parametrize("method", METHODS)
def test_per_image_gradients_equal_a_loop_over_single_images(begin, monkeypatch, method, mode):
    monkeypatch.setattr(gradients, "_IMAGES_AT_ONCE", 5)
    learner, state, samples, received = begin(method, {"backbone.prompt_mode": mode})
    parts = list(gradients.per_image(learner, state, batch_of(learner, samples), received))
    looped = [alone(learner, state, sample, received) for sample in samples]
    for name in state.prompts:
        expected = torch.stack([each[name] for each in looped])
        assert expected.flatten(1).any(1).all()
        ours = torch.cat([part[name] for part in parts])
        torch.testing.assert_close(ours, expected, rtol=0, atol=1e-4 * float(expected.abs().max()))


@pytest.mark.parametrize("method", METHODS)
def test_removing_one_image_moves_the_clipped_sum_by_its_own_clipped_gradient(begin, method):
    learner, state, samples, received = begin(method)
    samples = samples[1:]  # The first class now has one image, and is absent without it.

    def total(some):
        return flat(gradients.clipped_sum(learner, state, batch_of(learner, some), received))

    whole = total(samples)
    for sample in samples:
        moved = whole - total([other for other in samples if other != sample])
        own = flat(alone(learner, state, sample, received))
        assert moved.norm() <= BOUND * 1.0001 < own.norm()
        assert (moved - own * BOUND / own.norm()).norm() < BOUND * 1e-3


@pytest.mark.parametrize(
    ("method", "task"),
    [("capt", "single-label"), ("hybrid", "single-label"), ("vpt", "multi-label")],
)
@settings(max_examples=8, deadline=None, suppress_health_check=list(HealthCheck))
@given(patients=st.lists(st.sampled_from("abc"), min_size=8, max_size=8))
def test_removing_a_patient_moves_the_clipped_sum_by_their_clipped_mean_gradient(
    begin, monkeypatch, method, task, patients
):
    monkeypatch.setattr(gradients, "_IMAGES_AT_ONCE", 3)
    learner, state, samples, received = begin(method, {"task": task})
    samples = [
        replace(sample, group=patient, findings=(sample.label, "blue"))
        for sample, patient in zip(samples, patients, strict=True)
    ]

    def total(some):
        return flat(gradients.clipped_sum(learner, state, batch_of(learner, some), received))

    moved = total(samples) - total([s for s in samples if s.group != patients[0]])
    own = sum(flat(alone(learner, state, s, received)) for s in samples if s.group == patients[0])
    assert moved.norm() <= BOUND * 1.0001
    assert (moved - own * BOUND / own.norm()).norm() < BOUND * 1e-3


@pytest.mark.parametrize("method", METHODS)
def test_an_image_that_gives_nan_spoils_no_other(begin, monkeypatch, method):
    learner, state, samples, received = begin(method)
    expected = gradients.clipped_sum(learner, state, batch_of(learner, samples[1:]), received)
    features = learner.image_features
    poison = torch.tensor([torch.nan] + [1.0] * (len(samples) - 1))[:, None]
    monkeypatch.setattr(learner, "image_features", lambda *given: features(*given) * poison)
    found = gradients.clipped_sum(learner, state, batch_of(learner, samples), received)
    assert (flat(found) - flat(expected)).norm() < BOUND * 1e-3


@pytest.mark.parametrize("images", [0, 3])
def test_the_noise_has_the_stated_deviation_whatever_the_size_of_the_batch(begin, images):
    learner, state, samples, received = begin("capt")
    batch = batch_of(learner, samples[:images])
    exact, draws = flat(gradients.clipped_sum(learner, state, batch, received)), []
    for _ in range(10):
        gradients.noised_backward(learner, state, batch, received, 1.5, expected_patients=20)
        draws.append(20 * flat({name: value.grad for name, value in state.prompts.items()}) - exact)
    noise = torch.stack(draws) / (1.5 * BOUND)
    assert (noise != 0).all()
    assert float(noise.std(0).square().mean().sqrt()) == pytest.approx(1, abs=0.02)
    assert float(noise.mean()) == pytest.approx(0, abs=0.03)
    assert float((noise.abs() > 1.96).float().mean()) == pytest.approx(0.05, abs=0.008)


def test_a_round_takes_the_charged_steps_on_poisson_samples(begin, monkeypatch):
    learner, state, samples, received = begin("promptfl", {"training.views": 3})
    steps = []
    monkeypatch.setattr(training, "noised_backward", lambda *given: steps.append(given))
    assert training.train(learner, state, received, samples, "a", Charge(1.5, 0.25, 600)) is None
    assert [step[4:] for step in steps] == [(1.5, 0.25 * 8)] * 600
    sizes = [len(step[2].samples) for step in steps]
    assert (np.mean(sizes), np.var(sizes)) == pytest.approx((2, 8 * 0.25 * 0.75), rel=0.12)
    assert {sample.view for step in steps for sample in step[2].samples} == {0, 1, 2}


def test_a_step_takes_whole_patients_and_divides_by_the_noised_size(begin, monkeypatch):
    learner, state, samples, received = begin("promptfl")
    samples = [replace(s, group=patient) for s, patient in zip(samples, "abaacaba", strict=True)]
    steps = []
    monkeypatch.setattr(training, "noised_backward", lambda *given: steps.append(given))
    received = replace(received, train_images=6)
    training.train(learner, state, received, samples, "a", Charge(1, 0.25, 600))
    assert {step[5] for step in steps} == {0.25 * 6}
    for patient, images in (("a", 5), ("b", 2), ("c", 1)):
        taken = [sum(s.group == patient for s in step[2].samples) for step in steps]
        assert {*taken} == {0, images}
        assert np.mean(taken) / images == pytest.approx(0.25, abs=0.05)


def test_capt_moves_the_tokens_of_absent_classes_too(begin):
    learner, state, samples, received = begin("capt", classes=CLASSES[:1])
    training.train(learner, state, received, samples, "a", Charge(1, 1, 1))
    assert (state.prompts["class_tokens"] != received.prompts["class_tokens"]).all()


def test_fedmap_keeps_nothing_of_its_images(begin):
    learner, state, samples, received = begin("fedmap")
    training.train(learner, state, received, samples, "a", Charge(1, 1, 2))
    assert torch.equal(state.memory["prototypes"], learner.anchors)
    assert learner.finish(state, received)[1].scores == {}


@pytest.mark.parametrize("byte", [b"\0", b"\xff"])
def test_the_most_extreme_random_bits_give_finite_noise(monkeypatch, byte):
    monkeypatch.setattr(randomness, "urandom", lambda count: byte * count)
    assert 8 < abs(randomness.gaussian(1, 1)[0]) < 9
