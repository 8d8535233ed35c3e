"""Our training step against the plain one of `plain.py`, on ViT-B/16 shapes at 224 px.

    python benchmarks/step.py [--json] [--repeats 3] [--profile] [--processor-time] [CASE ...]

Both run in this process, in turns, on one seeded model in the same precision. A time is the median
of the repeats. Memory is the whole process's peak during the first, or on a GPU the card's.
Every repeat has new images, since the encoder keeps its latest batch in memory.
"""

import argparse
import ctypes
import gc
import json
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np
import open_clip
import plain
import psutil
import safetensors.torch
import torch
from PIL import Image

from fedprompt.client.data.dataset import Sample
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.learners.base import Batch, Received, new_learner
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.device import Device
from fedprompt.client.model.frozen_cache import FrozenCache
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.training import train
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.settings.loading import amend
from fedprompt.common.settings.study import BackboneSettings, ComputeSettings, Study

MODEL = "ViT-B-16-quickgelu"


@dataclass(frozen=True)
class Case:
    method: str
    batch: int
    classes: int
    mode: str
    cached: bool


CASES = {
    "fedmgp-full": Case("fedmgp", 8, 10, "full", False),
    "fedmgp-full-50": Case("fedmgp", 8, 50, "full", False),
    "fedmgp-read-only": Case("fedmgp", 8, 10, "read-only", False),
    "fedmgp-cached": Case("fedmgp", 8, 10, "read-only", True),
    "fedmap-pooled": Case("fedmap", 32, 10, "pooled", True),
    "fedmap-cached": Case("fedmap", 32, 10, "read-only", True),
    "promptfl-cached": Case("promptfl", 32, 100, "read-only", True),
}


def seeded_backbone(device):
    """Like OpenAI's, its weights have only the bits of fp16."""
    torch.manual_seed(0)
    model = open_clip.create_model(MODEL).eval().requires_grad_(False).half().float()
    with tempfile.TemporaryDirectory() as scratch:
        folder, config = Path(scratch), {"model_cfg": open_clip.get_model_config(MODEL)}
        (folder / "open_clip_config.json").write_text(json.dumps(config))
        safetensors.torch.save_file(model.state_dict(), folder / "open_clip_model.safetensors")
        return Backbone.from_folder(folder, BackboneSettings(model=MODEL), device)


def class_names(case):
    return list(dict.fromkeys(open_clip.IMAGENET_CLASSNAMES))[::9][: case.classes]


def new_images(case, folder, seed, count):
    random, classes = np.random.default_rng(seed), class_names(case)
    source, samples = Files(folder), []
    for number in range(count):
        pixels = random.integers(0, 256, (224, 224, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / (name := f"{seed}-{number}.jpg"))
        samples.append(Sample(source, name, classes[number % len(classes)]))
    return samples


def steps(case, backbone, folder, epochs=1):
    """The plain step and ours, each from a batch of images to updated prompts."""
    classes = class_names(case)
    settings = {"training.epochs": epochs, "training.batch_size": case.batch, "classes": classes}
    # The schema's own values are the papers'.
    study = amend(Study(), settings | {"method": case.method, "backbone.prompt_mode": case.mode})
    encoder = ImageEncoder(backbone, FrozenCache(folder / "cache", 10**9) if case.cached else None)
    learner = new_learner(study, encoder, Codebook.from_templates(classes))
    received = Received(learner.first_prompts(), [3] * len(classes), 1)

    def baseline(samples):
        labels = backbone.device.put(torch.tensor([classes.index(s.label) for s in samples]))
        state = learner.begin(None, received)
        state.prompts = {k: v.clone().requires_grad_() for k, v in state.prompts.items()}
        optimizer = torch.optim.SGD(state.prompts.values(), 0.001, 0.9)
        loss = plain.losses(learner, state, Batch(samples, labels), received).mean()
        loss.backward()
        optimizer.step()
        return loss.item()

    def ours(samples):
        return train(learner, learner.begin(None, received), received, samples, "a")

    return baseline, ours


def measure(step, on_gpu, is_first, clock):
    """Seconds and peak bytes."""
    gc.collect()
    if is_first:  # What the other side has freed must not count. Getting it back costs time.
        with suppress(OSError):
            ctypes.CDLL("libc.so.6").malloc_trim(0)
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    process, done, sizes = psutil.Process(), threading.Event(), []

    def watch():
        while not done.wait(0.02):
            sizes.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    start = clock()
    step()  # It returns the loss, and so waits for a GPU.
    seconds = clock() - start
    done.set()
    watcher.join()
    sizes.append(process.memory_info().rss)
    return seconds, torch.cuda.max_memory_allocated() if on_gpu else max(sizes)


def profile(step):
    with torch.profiler.profile() as profiler:
        step()
    events = sorted(profiler.key_averages(), key=lambda event: -event.self_cpu_time_total)
    total = sum(event.self_cpu_time_total for event in events)
    shares = (f"{event.key} {event.self_cpu_time_total / total:.0%}" for event in events[:7])
    return f"{total / 1e6:.2f} s: {', '.join(shares)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--json", action="store_true", help="print {case: speed-up}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--profile", action="store_true", help="show where our step's time goes")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16"])
    parser.add_argument("--processor-time", action="store_true", help="for a busy machine")
    options = parser.parse_args()
    clock = time.process_time if options.processor_time else time.perf_counter
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no such case: {', '.join(sorted(unknown))}")
    compute = ComputeSettings(device=options.device, precision=options.precision)
    backbone = seeded_backbone(Device.choose(compute))
    on_gpu, table = backbone.device.kind == "cuda", sys.stderr if options.json else sys.stdout
    print(f"{MODEL}, {backbone.device}, {torch.get_num_threads()} threads", file=table)
    speed_ups = {}
    for name in options.cases or CASES:
        with tempfile.TemporaryDirectory() as scratch:
            case, folder = CASES[name], Path(scratch)
            baseline, ours = steps(case, backbone, folder)
            batches = [new_images(case, folder, n, case.batch) for n in range(options.repeats)]
            for batch in batches if case.cached else ():
                ours(batch)
            if on_gpu or case.cached:  # It loads kernels, and takes the latest batch's place.
                other = new_images(case, folder, options.repeats, case.batch if on_gpu else 4)
                ours(other), on_gpu and baseline(other)
            if options.profile:
                print(f"{name:18}{profile(partial(ours, batches[0]))}", file=table, flush=True)
                continue
            turns = [
                [
                    measure(partial(side, batch), on_gpu, turn == 0, clock)
                    for side in (baseline, ours)
                ]
                for turn, batch in enumerate(batches)
            ]
        (slow, large), (fast, small) = (
            (median(seconds for seconds, _ in side), side[0][1] / 1e9)
            for side in zip(*turns, strict=True)
        )
        speed_ups[name] = round(slow / fast, 2)
        print(
            f"{name:18}{slow:7.3f} s to {fast:7.3f} s  {slow / fast:6.2f}x   "
            f"{large:5.2f} GB to {small:5.2f} GB  {small / large:.0%}",
            file=table,
            flush=True,
        )
    if options.json:
        print(json.dumps(speed_ups))


if __name__ == "__main__":
    main()
