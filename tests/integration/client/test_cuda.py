import warnings

import pytest
import torch

from fedprompt.client.learners.base import to_arrays
from fedprompt.client.model.device import Device
from fedprompt.client.model.frozen_cache import FrozenCache
from fedprompt.common.settings.study import ComputeSettings
from learning import batch_of, first_round, losses_of, make_learner, samples_of, trained
from models import load, write_biomedclip, write_clip
from studies import METHODS, Federation, assert_same_prompts, study

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module", params=[write_clip, write_biomedclip], ids=["clip", "biomedclip"])
def folder(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("model") / "model")


def test_auto_picks_cuda():
    assert Device.choose(ComputeSettings()).kind == "cuda"


@pytest.mark.parametrize("mode", ["full", "read-only", "pooled"])
@pytest.mark.parametrize("method", METHODS)
def test_cuda_agrees_with_the_cpu(folder, pictures, method, mode):
    samples, chosen = samples_of(pictures, every=10), study(method, {"backbone.prompt_mode": mode})

    def losses(device):
        learner = make_learner(load(folder, device), chosen)
        learner.backbone.verify()
        received = first_round(learner, samples)
        values = losses_of(
            learner, learner.begin(None, received), batch_of(learner, samples), received
        )
        prompts = trained(learner, samples)[0].prompts
        assert {(v.dtype, v.device.type) for v in prompts.values()} == {
            (torch.float32, device.kind)
        }
        assert_same_prompts(to_arrays(prompts), to_arrays(trained(learner, samples)[0].prompts))
        return values.cpu()

    expected = losses(Device())
    torch.testing.assert_close(losses(Device("cuda")), expected, atol=5e-3, rtol=5e-3)
    torch.testing.assert_close(losses(Device("cuda", True)), expected, atol=0.1, rtol=0.05)


@pytest.mark.parametrize("method", METHODS)
def test_a_study_learns_on_cuda(tmp_path, pictures, method):
    settings = {"rounds": 8, "partition.scheme": "iid", "training.epochs": 3}
    summary = Federation(tmp_path / "run", pictures, method, settings).run().folder.summary()
    assert summary["accuracy"] > max(0.45, summary["zero_shot_accuracy"])


@pytest.mark.parametrize("mode", ["full", "read-only", "pooled"])
@pytest.mark.parametrize("method", METHODS)
def test_steps_do_not_wait_for_the_gpu(folder, pictures, tmp_path, method, mode):
    samples, backbone = samples_of(pictures, every=10), load(folder, Device("cuda", True))

    def waits(epochs):
        settings = {"backbone.prompt_mode": mode, "training.epochs": epochs}
        learner = make_learner(backbone, study(method, settings))
        learner.encoder.cache = FrozenCache(tmp_path, 10**8)
        with warnings.catch_warnings(record=True, action="always") as caught:
            torch.cuda.set_sync_debug_mode("warn")
            try:
                trained(learner, samples)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("synchroniz" in str(warning.message) for warning in caught)

    waits(1)  # This fills the cache.
    assert waits(4) == waits(1) > 0
