"""Where the backbone runs, and in which precision. Prompts are float32 everywhere."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor

from fedprompt.common.errors import InputError, first_line
from fedprompt.common.observer import Observer
from fedprompt.common.settings.study import ComputeSettings

# Below this, as for `tiny`, a processor spends more on converting than bf16 saves.
_FEWEST_WEIGHTS_FOR_BF16 = 10**7
_DEVICE_FILES = Path("/dev")
_OR_THE_CPU = "To use the processor, set compute.device=cpu."


@dataclass(frozen=True)
class Device:
    kind: str = "cpu"
    mixed_precision: bool = False
    # Memory for one step's activations, where the user has set it.
    step_gb: float | None = None
    is_auto_precision: bool = False

    def __post_init__(self) -> None:
        if self.kind == "cuda" and not self.mixed_precision:  # TF32 would keep only 10 bits.
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    @classmethod
    def choose(cls, settings: ComputeSettings) -> "Device":
        """The device and the precision that the settings ask for, with `auto` resolved."""
        has_cuda = torch.cuda.is_available()
        if settings.device == "cuda" and not has_cuda:
            cause = _unusable_card() or "PyTorch finds no CUDA device."
            raise InputError(f"compute.device is 'cuda', but {cause} {_OR_THE_CPU}")
        kind = "cuda" if has_cuda and settings.device != "cpu" else "cpu"
        is_auto = settings.precision == "auto"
        mixed = _has_bf16(kind) if is_auto else settings.precision == "bf16"
        return cls(kind, mixed, settings.step_gb, is_auto)

    @classmethod
    def choose_and_test(cls, settings: ComputeSettings, observer: Observer) -> "Device":
        """The chosen device, once it has taken a step. A card that is passed over gets a note."""
        device = cls.choose(settings)
        if settings.device == "auto" and device.kind == "cpu" and (cause := _unusable_card()):
            observer.note(f"Running on the processor, since {cause}")
        device.test()
        return device

    def test(self) -> None:
        """Takes one small step, forward and back, with the kinds of kernel that training needs."""
        try:
            self._step()
        except Exception as error:  # Triton's and the compiler's errors have no common type.
            remedy = f" {_remedy(error)}{_OR_THE_CPU}" if self.kind == "cuda" else ""
            raise InputError(
                f"A trial step failed on {self}: {first_line(error)}.{remedy}"
            ) from error

    def _step(self) -> None:
        with torch.inference_mode(False), torch.enable_grad():
            weights = torch.ones(8, 3, 4, 4, device=self.kind, requires_grad=True)
            with self.autocast():
                patches = torch.conv2d(self.put(torch.ones(2, 3, 8, 8)), weights, stride=4)
                features = patches.flatten(1)
                outer = torch.bmm(features[:, :, None], features[:, None, :])
                loss = (outer @ outer).float().mean()
            if not torch.autograd.grad(loss, weights)[0].isfinite().all():
                raise ArithmeticError("its gradient is not finite")

    def suited_to(self, weights: int) -> "Device":
        """The same, but in fp32 if bf16 would slow down an image tower of so many weights."""
        if self.is_auto_precision and self.kind == "cpu" and weights < _FEWEST_WEIGHTS_FOR_BF16:
            return replace(self, mixed_precision=False)
        return self

    def put(self, tensor: Tensor) -> Tensor:
        """Moves a tensor here without waiting for the work that a GPU has queued."""
        return tensor if self.kind == "cpu" else tensor.pin_memory().cuda(non_blocking=True)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.kind, torch.bfloat16, enabled=self.mixed_precision)

    def __str__(self) -> str:
        return f"{self.kind} {'bf16' if self.mixed_precision else 'fp32'}"


def _unusable_card() -> str | None:
    """Where CUDA is not available: why not, if the machine has a card."""
    if torch.cuda.device_count():  # It asks the driver's own library, which works at any version.
        return (
            f"PyTorch {torch.__version__} cannot use this machine's NVIDIA card, most likely for "
            "an old driver. CUDA 13 needs driver 580 or later. Update the driver, or for one "
            f"from 525 on {_install('cu126')}."
        )
    if not torch.version.cuda and any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        return (
            f"PyTorch {torch.__version__} is built without CUDA, and cannot use this machine's "
            f"NVIDIA card. For that, {_install('cu130')}."
        )
    return None


def _remedy(error: Exception) -> str:
    if "compiler" in str(error):
        return "Set TORCH_DISABLE_NATIVE_JIT=1 before PyTorch is imported. "
    if "out of memory" in str(error) or not torch.cuda.is_initialized():
        return "See with nvidia-smi whether another program holds the card. "
    major, minor = torch.cuda.get_device_capability()
    built = [int(a[3:].rstrip("af")) for a in torch.cuda.get_arch_list() if a.startswith("sm_")]
    if not built or any(code // 10 == major and code % 10 <= minor for code in built):
        return ""
    lack = (
        f"PyTorch {torch.__version__} has no code for the {torch.cuda.get_device_name()} "
        f"(compute capability {major}.{minor})"
    )
    if major < 5:
        return f"{lack}, nor has any other build. "
    return f"{lack}: {_install('cu126' if (major, minor) < (7, 5) else 'cu130')}. "


def _install(build: str) -> str:
    version = torch.__version__.partition("+")[0]
    return (
        f"install the {build} build: `pip install --force-reinstall torch=={version} torchvision "
        f"--index-url https://download.pytorch.org/whl/{build}`"
    )


def _has_bf16(kind: str) -> bool:
    """Older cards stay in fp32: fp16 needs a loss scaler, which skips steps of a short round."""
    if kind == "cpu":
        return bool(torch.cpu._is_avx512_bf16_supported())
    try:
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    except RuntimeError as error:
        raise InputError(f"Cannot open the GPU: {first_line(error)}. {_OR_THE_CPU}") from error
