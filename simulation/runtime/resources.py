"""How many workers a simulation gets, by the cores, the memory and the GPUs of its machines."""

import math
import os
import re
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch
from safetensors import SafetensorError, safe_open

from fedprompt.client import inference
from fedprompt.client.data.public import catalogue, medmnist
from fedprompt.client.model import store
from fedprompt.client.model.device import Device
from fedprompt.client.model.image_tower import KEPT_WIDTHS
from fedprompt.common.settings.data import PUBLIC
from fedprompt.common.settings.study import ComputeSettings, Study

# Python with its libraries, or CUDA's context, and a step of ViT-B/16 without `full` prompts.
_WORKER_BYTES = 1.2e9
_LARGEST_USUAL_STEP_GB = 4
_USABLE_SHARE = 0.9
# A larger batch size means all of a site's images, whose number is not known here.
_LARGEST_BATCH = 512
# Their pixels, which are held twice while they load, or for ImageNet the list of its files.
_PUBLIC_BYTES = {"cifar10": 4e8, "cifar100": 4e8, "fashion-mnist": 1e8, "imagenet": 5e8}
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


@dataclass(frozen=True)
class Machine:
    cores: int
    memory: int
    gpus: int = 0
    gpu_memory: int = 0  # of the smallest

    @classmethod
    def here(cls, compute: ComputeSettings) -> "Machine":
        gpus = torch.cuda.device_count() if Device.choose(compute).kind == "cuda" else 0
        sizes = (torch.cuda.get_device_properties(n).total_memory for n in range(gpus))
        return cls(_cores(), _memory(), gpus, min(sizes, default=0))

    def max_workers(self, worker_bytes: float) -> int:
        """How many workers fit into its cores, memory and GPUs."""
        most = min(self.cores, max(1, int(_USABLE_SHARE * self.memory / worker_bytes)))
        on_gpus = self.gpus * max(1, int(_USABLE_SHARE * self.gpu_memory / worker_bytes))
        return min(most, on_gpus or most)


@dataclass(frozen=True)
class Resources:
    workers: int
    threads: int
    gpus: int = 0

    @property
    def gpu_share(self) -> float:
        """Each worker's fraction of a GPU."""
        return math.floor(1000 / math.ceil(self.workers / self.gpus)) / 1000 if self.gpus else 0

    def limited_to(self, free: Sequence[Machine]) -> "Resources | None":
        """With as many of the workers as Ray can place on these cores and GPUs, if any."""
        for workers in range(self.workers, 0, -1):
            on_a_gpu = math.ceil(workers / self.gpus) if self.gpus else 0
            places = (min(m.cores // self.threads, m.gpus * on_a_gpu or workers) for m in free)
            if sum(places) >= workers:
                return replace(self, workers=workers)
        return None


@dataclass(frozen=True)
class _Tower:
    """The size of an image model. The defaults are ViT-B/16's at 224 pixels."""

    patches: int = 196
    width: int = 768
    layers: int = 12

    @classmethod
    def read(cls, folder: Path | None, side: int) -> "_Tower":
        """An estimate from the weights' names and shapes, since loading them takes seconds."""
        shapes: dict[str, list[int]] = {}
        for path in folder.glob("*.safetensors") if folder else ():
            with suppress(OSError, SafetensorError), safe_open(path, framework="np") as file:
                shapes |= {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
        layers = {int(found[1]) for name in shapes if (found := re.search(r"\.(\d+)\.", name))}
        for name, shape in shapes.items():
            is_first = len(shape) == 4 and shape[1] == 3
            if is_first or name.endswith("patch_embedding.weight"):
                return cls(3 * side**2 // math.prod(shape[1:]), shape[0], len(layers))
        return cls((side // 16) ** 2)

    def layer_bytes(self) -> int:
        """What one image takes in one layer."""
        return self.patches * self.width * KEPT_WIDTHS * 4

    def frozen_bytes(self, study: Study) -> int:
        """What a batch takes in a frozen pass, with the keys and values that prompts read."""
        scoring = inference.BATCH_SIZE * self.layer_bytes()
        if not study.spec.trains or study.backbone.prompt_mode != "read-only":
            return scoring
        batch = min(study.training.batch_size_for(10**9), _LARGEST_BATCH)
        return (
            scoring + max(batch, inference.BATCH_SIZE) * self.layers * self.patches * self.width * 4
        )


def resources_for(study: Study, sites: int, machines: Sequence[Machine]) -> Resources:
    """The threads do not depend on `compute.workers`, and so neither do the results.

    Where some machines have GPUs, only those are used.
    """
    compute, need = study.compute, worker_bytes(study)
    machines = [machine for machine in machines if machine.gpus] or machines
    most = min(study.sites_per_round(sites), sum(machine.max_workers(need) for machine in machines))
    # Ray places workers by cores alone, so each must claim enough of them to fit the memory.
    threads = max(m.cores // min(most, m.max_workers(need)) for m in machines)
    gpus = sum(machine.gpus for machine in machines)
    return Resources(min(compute.workers or most, sites), compute.threads or threads, gpus)


def worker_bytes(study: Study) -> float:
    folder = store.find(study.backbone.model)
    weights = store.weight_bytes(folder) if folder else 0
    is_full = study.backbone.prompt_mode == "full"
    step = (study.compute.step_gb or _LARGEST_USUAL_STEP_GB) * 1e9 if is_full else 0
    tower = _Tower.read(folder, study.backbone.image_size or 224)
    if is_full:  # A step holds at least one image.
        step = max(step, tower.layers * tower.layer_bytes())
    step += max(0, tower.frozen_bytes(study) - _Tower().frozen_bytes(study))
    # While they load, the weights are held twice.
    return _WORKER_BYTES + 2 * weights + step + _held_data_bytes(study.data.path or "")


def _held_data_bytes(data: str) -> float:
    """Image files are read as needed, but each worker holds a set of arrays whole."""
    path = Path(data)
    if data.startswith(PUBLIC):
        typed, _, folder = data.removeprefix(PUBLIC).partition(":")
        if (name := catalogue.known_name(typed) or "") not in medmnist.CLASSES:
            return _PUBLIC_BYTES.get(name, 0)
        path = Path(folder or store.home() / "data", f"{name}.npz")
    if path.suffix.lower() != ".npz" or not path.is_file():
        return 0
    with zipfile.ZipFile(path) as archive:
        return sum(entry.file_size for entry in archive.infolist())


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [*_limits("cpu.max"), *_limits("cpu.cfs_quota_us", "cpu.cfs_period_us")]
    return max(1, min([cores or 1, *(quota // period for quota, period in quotas)]))


def _memory() -> int:
    limits = [*_limits("memory.max"), *_limits("memory.limit_in_bytes")]
    return min([int(psutil.virtual_memory().total), *(limit for (limit,) in limits)])


def _limits(*files: str) -> Iterator[list[int]]:
    """The numbers in these files, for each cgroup that sets them. "max" and -1 set nothing."""
    for group in _cgroups():
        with suppress(OSError, ValueError):
            numbers = [int(word) for name in files for word in (group / name).read_text().split()]
            if min(numbers) > 0:
                yield numbers


def _cgroups() -> Iterator[Path]:
    """This process's own and all above them, in v1 and v2. Ray reads only the topmost."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        own = Path(path.lstrip("/"))
        yield from (_CGROUPS / controllers / group for group in (own, *own.parents))
