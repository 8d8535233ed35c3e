"""Decodes and preprocesses images in other threads, ahead of the step that needs them."""

import hashlib
import math
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from numpy.random import Generator
from PIL import Image, ImageOps
from torch import Tensor

from fedprompt.client.data.dataset import Sample, Source
from fedprompt.common.seeding import generator

_THREADS = 4
# About 890 images of 224 px.
_KEPT_BYTES = 512 * 2**20
_LEAST_CROP_AREA = 0.6
_PAPERS_LEAST_AREA, _PAPERS_WIDEST = 0.08, 4 / 3
# An augmentation with 7 views. With the image itself, the first 1, 3 or 7 of them form a group.
DIHEDRAL = "turn"
DIHEDRAL_VIEWS = tuple(
    Image.Transpose[name]
    for name in (
        *("ROTATE_180", "FLIP_LEFT_RIGHT", "FLIP_TOP_BOTTOM"),
        *("ROTATE_90", "ROTATE_270", "TRANSPOSE", "TRANSVERSE"),
    )
)


class Prefetcher:
    """Called with a sample, it gives the preprocessed pixels, (3, side, side)."""

    def __init__(self, preprocess: Callable[[Image.Image], Tensor]) -> None:
        self._preprocess = preprocess
        self._pool = ThreadPoolExecutor(_THREADS, "decoding")
        self._coming: dict[Sample, Future[Tensor]] = {}
        self._kept: dict[tuple[Source, str, int], Tensor] = {}
        self._room = _KEPT_BYTES

    def keep(self, views: Iterable[Sample], image: Image.Image) -> None:
        """Spares decoding an image again for these views of it, until `_KEPT_BYTES` are held."""
        for view in views:
            if self._room > 0:
                self._kept[view.source, view.name, view.view] = pixels = self._view(image, view)
                self._room -= pixels.nbytes

    def expect(self, samples: Iterable[Sample]) -> None:
        """Holds the pixels of these images ready, and lets go of all others."""
        self._coming = {
            sample: self._coming.get(sample) or self._pool.submit(self._pixels, sample)
            for sample in samples
        }

    def __call__(self, sample: Sample) -> Tensor:
        coming = self._coming.get(sample)
        return coming.result() if coming else self._pixels(sample)

    def _pixels(self, sample: Sample) -> Tensor:
        kept = self._kept.get((sample.source, sample.name, sample.view))
        return self._view(sample.open(), sample) if kept is None else kept

    def _view(self, image: Image.Image, sample: Sample) -> Tensor:
        return self._preprocess(_augment(image, sample) if sample.view else image)


def _augment(image: Image.Image, sample: Sample) -> Image.Image:
    """A sample's augmented view. It is seeded by the pixels, so that it can be cached."""
    if sample.augmentation == DIHEDRAL:
        return image.transpose(DIHEDRAL_VIEWS[sample.view - 1])
    random = generator(sample.view, "view", hashlib.sha256(image.tobytes()).hexdigest())
    if sample.augmentation == "crop":
        side = math.sqrt(random.uniform(_LEAST_CROP_AREA, 1))
        return _random_crop(image, image.width * side, image.height * side, random)
    # The papers' random resized crop: a box of any shape, stretched to a square.
    area = random.uniform(_PAPERS_LEAST_AREA, 1) * image.width * image.height
    shape = _PAPERS_WIDEST ** random.uniform(-1, 1)
    box = _random_crop(image, math.sqrt(area * shape), math.sqrt(area / shape), random)
    square = box.resize((max(box.size),) * 2, Image.Resampling.BICUBIC)
    return ImageOps.mirror(square) if random.random() < 0.5 else square


def _random_crop(image: Image.Image, width: float, height: float, random: Generator) -> Image.Image:
    width, height = max(1, min(int(width), image.width)), max(1, min(int(height), image.height))
    left = int(random.integers(image.width - width + 1))
    top = int(random.integers(image.height - height + 1))
    return image.crop((left, top, left + width, top + height))
