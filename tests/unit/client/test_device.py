"""Cards and drivers are mocks here. `test_cuda.py` needs a real one."""

import os
import subprocess
import sys
from functools import partial
from unittest.mock import Mock

import pytest
import torch

from fedprompt import api
from fedprompt.client.deployment import resources
from fedprompt.client.model import device
from fedprompt.client.model.device import Device
from fedprompt.common.errors import InputError
from fedprompt.common.settings.data import DataSettings
from fedprompt.common.settings.study import ComputeSettings
from fedprompt.simulation.runtime import engine

CUDA_13 = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"]
NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def cuda(monkeypatch):
    def answer(**answers):
        for name, value in answers.items():
            monkeypatch.setattr(torch.cuda, name, Mock(return_value=value))

    return answer


@pytest.mark.parametrize("mixed", [False, True])
def test_the_step_has_an_outer_product_and_draws_no_random_number(monkeypatch, mixed):
    monkeypatch.setattr(torch, "bmm", bmm := Mock(wraps=torch.bmm))
    before = torch.get_rng_state()
    with torch.inference_mode():
        Device("cpu", mixed).test()
    column, row = bmm.call_args.args
    assert column.shape[2] == row.shape[1] == 1 and column.requires_grad
    assert column.dtype == (torch.bfloat16 if mixed else torch.float32)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(
    ("capability", "built", "error", "words"),
    [
        ((7, 0), CUDA_13, NO_KERNEL, r"no kernel image.*Card \(compute capability 7.0\).*/cu126"),
        ((12, 0), ["sm_50", "sm_90a"], NO_KERNEL, "/cu130"),
        ((3, 7), CUDA_13, NO_KERNEL, "nor has any other build"),
        ((8, 9), CUDA_13, "Failed to find C compiler.", "TORCH_DISABLE_NATIVE_JIT=1"),
        ((8, 9), CUDA_13, "CUDA error: out of memory", "another program"),
        ((8, 9), CUDA_13, "ECC error", r"ECC error\. To use"),
    ],
)
def test_a_failing_card_is_explained(monkeypatch, cuda, capability, built, error, words):
    cuda(is_initialized=True, get_device_name="Card")
    cuda(get_device_capability=capability, get_arch_list=built)
    monkeypatch.setattr(Device, "_step", Mock(side_effect=RuntimeError(error)))
    with pytest.raises(InputError, match=f"{words}.*compute.device=cpu"):
        Device("cuda", True).test()


@pytest.mark.parametrize(
    ("count", "build", "files", "words"),
    [
        (1, "13.0", 1, "old driver"),
        (0, None, 1, "without CUDA"),
        (0, "13.0", 1, ""),
        (0, None, 0, ""),
    ],
)
def test_a_card_that_is_passed_over_is_named(
    monkeypatch, tmp_path, cuda, count, build, files, words
):
    cuda(is_available=False, device_count=count)
    monkeypatch.setattr(torch.version, "cuda", build)
    monkeypatch.setattr(device, "_DEVICE_FILES", tmp_path)
    (tmp_path / ("nvidia0" if files else "null")).touch()
    observer = Mock()
    Device.choose_and_test(ComputeSettings(device="cpu"), observer)
    observer.note.assert_not_called()
    assert Device.choose_and_test(ComputeSettings(), observer).kind == "cpu"
    assert words in observer.note.call_args.args[0] if words else not observer.note.called
    with pytest.raises(InputError, match=words or "finds no CUDA device"):
        Device.choose(ComputeSettings(device="cuda"))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_fp32_has_no_tf32(request, cuda, precision):
    cuda(is_available=True)
    switches = (torch.backends.cudnn, torch.backends.cuda.matmul)
    for switch in switches:
        request.addfinalizer(partial(setattr, switch, "allow_tf32", switch.allow_tf32))
        switch.allow_tf32 = True
    Device.choose(ComputeSettings(precision=precision))
    assert [switch.allow_tf32 for switch in switches] == [precision == "bf16"] * 2


def test_a_card_that_cannot_be_opened_is_explained(monkeypatch, cuda):
    cuda(is_available=True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", Mock(side_effect=RuntimeError("busy")))
    with pytest.raises(InputError, match=r"busy.*compute\.device=cpu"):
        Device.choose(ComputeSettings())


def test_pytorch_compiles_nothing_here_or_in_a_worker():
    name = "TORCH_DISABLE_NATIVE_JIT"
    assert engine._worker_environment()[name] == "1"
    code = "import fedprompt.client.model.device, torch._native.common_utils as native\n"
    code += "assert native.check_native_jit_disabled()"
    pytest.importorskip("torch._native")
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | {name: "0"})


def test_a_failing_device_stops_a_site_and_a_simulation_first(monkeypatch, tmp_path):
    monkeypatch.setattr(Device, "_step", Mock(side_effect=RuntimeError("broken")))
    with pytest.raises(InputError, match="broken"):
        resources.SiteResources(DataSettings(), tmp_path, [], ComputeSettings(), api.Observer())
    with pytest.raises(InputError, match="broken"):
        api.simulate(out=tmp_path / "run", settings={"data.path": tmp_path / "data"})
    assert not (tmp_path / "run").exists()


def test_a_site_decodes_nothing_before_its_backbones_are_there(monkeypatch, pictures, tmp_path):
    monkeypatch.setattr(resources, "pull", Mock(side_effect=InputError("offline")))
    monkeypatch.setattr(resources.SiteData, "start", lambda *_: pytest.fail("decoded"))
    data = DataSettings(path=str(pictures))
    with pytest.raises(InputError, match="offline"):
        resources.SiteResources(data, tmp_path, ["tiny"], ComputeSettings(), api.Observer())
