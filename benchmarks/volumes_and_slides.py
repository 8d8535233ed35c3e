"""Times slices and tiles on their way to the backbone, and measures the memory of large scans.

Run it from the repository's root. It writes its files into a temporary folder.
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from pathlib import Path

import imagecodecs
import numpy as np
import psutil
import tifffile
import torch

from fedprompt.client import inference
from fedprompt.client.learners.base import new_learner
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.model.pull import pull
from fedprompt.common.settings.loading import resolve

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from scans import read_cases
from volumes import slide_pixels, write_nifti, write_series


def write_large_slide(path, side):
    """All of it is tissue, in JPEG tiles as a scanner writes them."""

    tile = imagecodecs.jpeg8_encode(slide_pixels(side=1024)[:512, :512], subsampling="420")
    path.parent.mkdir(parents=True, exist_ok=True)
    usual = {"dtype": np.uint8, "tile": (512, 512), "compression": "jpeg", "metadata": None}
    usual |= {"photometric": "ycbcr", "subsampling": (2, 2), "resolutionunit": 3}
    with tifffile.TiffWriter(path, bigtiff=True) as file:
        for scale in (1, 4, 16):
            tiles = (tile for _ in range((-(-side // scale // 512)) ** 2))
            shape, resolution = (side // scale, side // scale, 3), (2e4 / scale,) * 2
            file.write(
                tiles, shape=shape, resolution=resolution, subfiletype=int(scale > 1), **usual
            )


def ct(slices, seed=0):
    planes = np.random.default_rng(seed).integers(-1000, 1000, (8, 512, 512), dtype=np.int16)
    return np.resize(planes, (slices, 512, 512))


def learner_for(name):
    study = resolve({"method": "oneshot", "backbone.model": name, "classes": ("a", "b")})
    return new_learner(study, ImageEncoder(Backbone.from_folder(pull(name), study.backbone)), None)


@torch.no_grad()
def classify(learner, cases):
    classifier = learner.classifier(learner.first_prompts(), learner.study.classes)
    inference.decisions(learner, [classifier], cases)


@torch.no_grad()
def bare_seconds(learner, images):
    """The same passes, on pixels that are ready."""
    encoder, side = learner.encoder, learner.backbone.image_size
    pixels, start = torch.randn(encoder.pass_size, 3, side, side), time.perf_counter()
    for _ in range(images // encoder.pass_size):
        learner.backbone.extractor.pool_layers(pixels, learner.need.depth)
    return time.perf_counter() - start


def measure_rate(learner, kind, folder):
    cases = list(read_cases(folder)[1].values())
    images = sum(len(case.images) for case in cases)
    before, start = bare_seconds(learner, images // 2), time.perf_counter()
    classify(learner, cases)
    seconds = time.perf_counter() - start
    bare = before + bare_seconds(learner, images // 2)
    print(
        f"{kind}: {images / seconds:.1f} a second, bare {images / bare:.1f}, {bare / seconds:.0%}"
    )


def measure_memory(name, kind, folder):
    learner = learner_for(name)
    idle, start = psutil.Process().memory_info().rss, time.perf_counter()
    Path("/proc/self/clear_refs").write_text("5")  # The peak so far is that of loading.
    classify(learner, list(read_cases(folder)[1].values()))
    status = Path("/proc/self/status").read_text()
    peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
    seconds = time.perf_counter() - start
    print(f"{kind}: {(peak - idle) / 1e6:.0f} MB above the idle process, {seconds:.0f} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbone", default="hf:facebook/dinov2-small")
    name = parser.parse_args().backbone
    with tempfile.TemporaryDirectory() as scratch:
        root, learner = Path(scratch), learner_for(name)
        for number in range(4):
            write_series(root / f"slices/a/s{number}", ct(64, number), (2, 0.7, 0.7))
            write_large_slide(root / f"tiles/a/{number}.tif", 8192 + 512 * number)
        bare_seconds(learner, 8)
        for kind in ("slices", "tiles"):
            measure_rate(learner, kind, root / kind)
        write_large_slide(root / "a slide of 50,000 px/a/s.tif", 50_000)
        write_series(root / "a series of 1,000 slices/a/s", ct(1000), (1, 0.7, 0.7))
        write_nifti(root / "the same as NIfTI/a/v.nii", ct(1000), (1, 0.7, 0.7))
        for kind in ("a slide of 50,000 px", "a series of 1,000 slices", "the same as NIfTI"):
            arguments = (name, kind, root / kind)
            child = multiprocessing.get_context("spawn").Process(
                target=measure_memory, args=arguments
            )
            child.start()
            child.join()


if __name__ == "__main__":
    main()
