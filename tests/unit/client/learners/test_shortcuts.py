"""Whatever saves time or memory must leave the loss and the gradients as they are."""

import threading
from dataclasses import replace

import plain
import pytest
import torch
from PIL import Image

from fedprompt.client.model.device import Device
from fedprompt.client.model.frozen_cache import FrozenCache
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.model.prefetch import _augment
from fedprompt.client.training import backward
from fedprompt.common.settings.study import ComputeSettings
from learning import batch_of, first_round, make_learner, samples_of, trained
from models import load, write_biomedclip, write_clip
from studies import PAPERS, study

# Of several lengths, and with a first word in common.
CLASSES = ("large amber cell", "large blue", "large, much too long a name for a cell", "large x")
DEEP = {"promptfl.text_depth": 2, "fedmgp.text_depth": "all", "fedmgp.visual_depth": 2}
DEEP |= {"capt.visual_depth": "all", "fedmap.visual_depth": 2}


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_clip(tmp_path_factory.mktemp("clip"))


@pytest.fixture(scope="module")
def samples(pictures):
    found = samples_of(pictures, every=17)
    return [replace(s, label=CLASSES[n % 3]) for n, s in enumerate(found)]


def outcome(learner, samples, step):
    received = first_round(learner, samples, prior=[0.1, 0.2, 0.3, 0.4])
    state, random = learner.begin(None, received), torch.Generator().manual_seed(0)
    state.prompts = {
        name: (value + 0.1 * torch.randn(value.shape, generator=random)).requires_grad_()
        for name, value in state.prompts.items()
    }
    losses = step(learner, state, batch_of(learner, samples), received)
    return {"losses": losses} | {k: v.grad for k, v in state.prompts.items()} | state.memory


def plain_step(*arguments):
    losses = plain.losses(*arguments)
    losses.mean().backward()
    return losses.detach()


@pytest.mark.parametrize("step_gb", [None, 0.0003], ids=["whole", "in pieces"])
@pytest.mark.parametrize(
    "depths", [{}, DEEP, {"training.centring": 0.9}], ids=["the paper's depth", "deep", "centred"]
)
@pytest.mark.parametrize("method", PAPERS)
def test_full_prompts_give_the_plain_loss_and_gradients(
    clip, samples, monkeypatch, method, depths, step_gb
):
    chosen = study(method, {"classes": CLASSES, "backbone.prompt_mode": "full"} | depths)
    learner = make_learner(load(clip, Device(step_gb=step_gb)), chosen)
    expected = outcome(learner, samples, plain_step)
    tower, sizes = learner.backbone.image, []
    full = tower.full
    monkeypatch.setattr(tower, "full", lambda x, p: sizes.append(len(x)) or full(x, p))
    if method == "promptfl":  # Its frozen features are fp16's.
        torch.testing.assert_close(outcome(learner, samples, backward), expected, atol=2e-2, rtol=0)
        pixels = torch.stack([learner.backbone.preprocess(s.open()) for s in samples])
        exact = torch.nn.functional.normalize(tower.frozen_pass(pixels).features)
        monkeypatch.setattr(learner.encoder, "features", lambda _: exact)
    torch.testing.assert_close(outcome(learner, samples, backward), expected, atol=1e-4, rtol=1e-4)
    assert method == "promptfl" or (max(sizes) < len(samples)) == bool(step_gb)


@pytest.mark.parametrize("mode", ["full", "read-only"])
@pytest.mark.parametrize("depth", [1, 3])
def test_each_image_can_have_prompts_of_its_own(clip, samples, mode, depth):
    encoder = ImageEncoder(load(clip))
    random = torch.Generator().manual_seed(0)
    prompts = torch.randn(len(samples), 2, depth, 2, 48, generator=random)
    singly = [encoder.prompted([s], own, mode) for s, own in zip(samples, prompts, strict=True)]
    torch.testing.assert_close(encoder.prompted(samples, prompts, mode), torch.cat(singly, dim=1))


def test_cached_equals_uncached_to_the_precision_of_fp16(clip, samples, tmp_path):
    backbone = load(clip)
    prompts = torch.randn(2, 3, 2, 48, generator=torch.Generator().manual_seed(0))
    pixels = torch.stack([backbone.preprocess(sample.open()) for sample in samples])
    exact = backbone.image.read_only(
        backbone.image.frozen_pass(pixels, torch.float).context, prompts
    )
    for _ in ("miss", "hit"):
        encoder = ImageEncoder(backbone, FrozenCache(tmp_path, 10**8))
        features = encoder.prompted(samples, prompts, "read-only")
        torch.testing.assert_close(
            features, exact / exact.norm(dim=-1, keepdim=True), atol=1e-3, rtol=0
        )


@pytest.mark.parametrize("write", [write_clip, write_biomedclip])
@pytest.mark.parametrize("mode", ["full", "read-only"])
def test_bf16_on_a_processor_stays_near_fp32(tmp_path, samples, write, mode):
    folder = write(tmp_path / "model")
    chosen = study("fedmgp", {"classes": CLASSES, "backbone.prompt_mode": mode} | DEEP)
    wide, narrow = (load(folder, Device("cpu", mixed)) for mixed in (False, True))
    narrow.verify()
    assert narrow.fingerprint == wide.fingerprint
    expected, found = (outcome(make_learner(b, chosen), samples, backward) for b in (wide, narrow))
    for name, value in expected.items():
        assert found[name].dtype == torch.float32
        assert 0 < (found[name] - value).norm() < 0.1 * value.norm()


@pytest.mark.parametrize("has_bf16", [False, True])
def test_auto_takes_bf16_where_the_processor_has_it_and_it_pays(monkeypatch, has_bf16):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: has_bf16)
    auto = Device.choose(ComputeSettings(device="cpu"))
    assert auto.suited_to(86 * 10**6).mixed_precision == has_bf16
    assert not auto.suited_to(10**5).mixed_precision
    assert (
        Device.choose(ComputeSettings(device="cpu", precision="bf16")).suited_to(1).mixed_precision
    )


@pytest.mark.parametrize(("augmentation", "mirrors"), [("crop", False), ("crop-and-flip", True)])
def test_only_the_papers_augmentation_mirrors(samples, augmentation, mirrors):
    ramp = Image.linear_gradient("L").rotate(90).convert("RGB")
    views = [
        _augment(ramp, replace(samples[0], view=n, augmentation=augmentation)) for n in range(20)
    ]
    falling = {view.getpixel((0, 0)) > view.getpixel((view.width - 1, 0)) for view in views}
    assert falling == {False, mirrors}


@pytest.mark.parametrize("augmentation", ["crop", "crop-and-flip"])
def test_views_differ_and_each_is_cached_once(tiny, pictures, tmp_path, augmentation):
    samples = samples_of(pictures, every=30)
    settings = {"training.views": 3, "training.epochs": 30, "training.augmentation": augmentation}
    chosen = study("promptfl", settings)
    learner = make_learner(tiny, chosen)
    learner.encoder.cache = FrozenCache(tmp_path, 10**8)
    first = trained(learner, samples)[0].prompts["text"]
    assert len(list(tmp_path.iterdir())) == 3 * len(samples)
    assert torch.equal(trained(make_learner(tiny, chosen), samples)[0].prompts["text"], first)


def test_training_images_are_decoded_in_other_threads(tiny, pictures, monkeypatch):
    threads, preprocess = [], tiny.preprocess
    monkeypatch.setattr(
        tiny, "preprocess", lambda x: threads.append(threading.current_thread()) or preprocess(x)
    )
    samples = samples_of(pictures, every=3)
    trained(make_learner(tiny, study("fedmap", {"backbone.prompt_mode": "full"})), samples)
    assert len(threads) == len(samples)
    assert threading.current_thread() not in threads
