"""The first pass's decoding with the backbone left out, beside a plain PyTorch `DataLoader`.

    python benchmarks/decoding.py [--images 64] [--repeats 3]

Both have as many workers and the same preprocessing, and run in turns on synthetic files. Ours also
hashes each image for the cache, and stores an entry. Figures are medians, in milliseconds an image.
"""

import argparse
import os
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path
from statistics import median
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

import numpy as np
import pydicom
import torch
from PIL import Image
from pydicom.pixels import apply_modality_lut, apply_voi_lut
from torchvision import transforms

from fedprompt.client.data.dataset import Sample
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.inference import BATCH_SIZE, cut_into_batches
from fedprompt.client.model import prefetch
from fedprompt.client.model.frozen_cache import FrozenCache
from fedprompt.client.model.image_encoder import ImageEncoder
from scans import write_dicom

PREPROCESS = transforms.Compose(
    [
        transforms.Resize(224, transforms.InterpolationMode.BICUBIC),
        transforms.CenterCrop(224),
        transforms.ToTensor(),
        transforms.Normalize(0.5, 0.25),
    ]
)
# It takes a batch of pixels, and computes nothing.
NO_BACKBONE = SimpleNamespace(
    preprocess=PREPROCESS,
    feature_id="none",
    device=SimpleNamespace(kind="cuda", put=lambda x: x, autocast=nullcontext),
    extractor=SimpleNamespace(features=lambda pixels: pixels[:, 0, 0]),
)


def texture(height, width, channels):
    """From 0 to 1: smooth, with some grain."""
    random = np.random.default_rng(0)
    coarse = Image.fromarray(random.integers(20, 235, (24, 32, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.Resampling.BICUBIC))[..., :channels]
    return ((smooth + 3 * random.standard_normal(smooth.shape, "f")) / 255).clip(0, 1).squeeze()


def write_jpegs(folder, count):
    pixels = (255 * texture(2000, 3000, 3)).astype(np.uint8)
    for number in range(count):
        Image.fromarray(np.roll(pixels, 40 * number, 0)).save(folder / f"{number}.jpg", quality=90)


def write_radiographs(folder, count):
    pixels = (4095 * texture(2500, 2048, 1)).astype(np.uint16)
    for number in range(count):
        tags = {"Modality": "DX", "WindowCenter": 2048, "WindowWidth": 4096}
        write_dicom(folder / f"{number}.dcm", np.roll(pixels, 40 * number, 0), bits=12, **tags)


class PlainImages(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        if (path := self.paths[index]).suffix == ".jpg":
            return PREPROCESS(Image.open(path).convert("RGB"))
        file = pydicom.dcmread(path)
        values = apply_voi_lut(apply_modality_lut(file.pixel_array, file), file)
        values = (values - values.min()) * (255 / np.ptp(values))
        return PREPROCESS(Image.fromarray(values.astype(np.uint8)).convert("RGB"))


def plain(paths):
    # Each worker makes whole batches, so smaller ones keep all of them busy on few files.
    size = min(BATCH_SIZE, len(paths) // prefetch._THREADS)
    loader = torch.utils.data.DataLoader(PlainImages(paths), size, num_workers=prefetch._THREADS)
    assert sum(map(len, loader)) == len(paths)


def ours(paths):
    source = Files(paths[0].parent)  # A new one, so that nothing is remembered of the last turn.
    batches = cut_into_batches([Sample(source, path.name) for path in paths])
    with tempfile.TemporaryDirectory() as cache:
        encoder = ImageEncoder(NO_BACKBONE, FrozenCache(Path(cache), 10**9))
        found = [encoder.features(batch) for batch in encoder.prefetch(batches, None)]
    assert sum(map(len, found)) == len(paths)


def milliseconds(work, paths):
    """On the clock, and of the processors, workers included."""
    start = np.array([time.perf_counter(), sum(os.times()[:4])])
    work(paths)
    return 1000 * ([time.perf_counter(), sum(os.times()[:4])] - start) / len(paths)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    kinds = {"JPEG, 3000 x 2000": write_jpegs, "DICOM, 2048 x 2500": write_radiographs}
    for kind, write in kinds.items():
        with tempfile.TemporaryDirectory() as folder:
            write(Path(folder), given.images)
            paths = sorted(Path(folder).iterdir())
            turns = [[milliseconds(w, paths) for w in (plain, ours)] for _ in range(given.repeats)]
        for name, own in zip(("DataLoader", "ours"), zip(*turns, strict=True), strict=True):
            clock, processor = map(median, zip(*own, strict=True))
            print(f"{kind:20}{name:11}{clock:6.1f} ms on the clock, {processor:6.1f} of processors")


if __name__ == "__main__":
    main()
