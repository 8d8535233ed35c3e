"""Copies a data folder, with seeded Gaussian noise added to every image. Other files are kept."""

import argparse
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from fedprompt.common.seeding import generator

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("--deviation", type=float, default=0.1, help="as a share of the range")
    given = parser.parse_args()
    shutil.copytree(given.source, given.target)
    for path in given.target.rglob("*"):
        if path.suffix.lower() in (".jpg", ".jpeg", ".png"):
            pixels = np.array(Image.open(path).convert("RGB"))
            noise = generator(0, "noise", path.name).normal(0, 255 * given.deviation, pixels.shape)
            noisy = Image.fromarray((pixels + noise).round().clip(0, 255).astype(np.uint8))
            noisy.save(path, quality=100, subsampling=0)
