"""A backbone's preprocessing, found by trying it, since libraries describe it differently."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fedprompt.client.model.backbone import Backbone
from fedprompt.common.errors import InputError
from fedprompt.common.seeding import generator

_RESAMPLINGS = ("bicubic", "bilinear", "lanczos", "nearest")
_FITS: dict[str, Callable[..., Image.Image]] = {
    "crop": ImageOps.fit,
    "stretch": Image.Image.resize,
    "pad": ImageOps.pad,
}


@dataclass(frozen=True)
class Preprocessing:
    """A square image of `side` is not resized: it is cropped to `size`, and its values mapped."""

    side: int
    size: int
    start: int
    # Which of red, green and blue each of the backbone's channels takes.
    channels: list[int]
    gain: Tensor  # (3, 1, 1)
    offset: Tensor

    def __call__(self, pixels: Tensor) -> Tensor:
        """(images, 3, side, side) from 0 to 1, to what the backbone takes."""
        if self.side > self.size:
            pixels = pixels.narrow(2, self.start, self.size).narrow(3, self.start, self.size)
        if self.channels != [0, 1, 2]:
            pixels = pixels[:, self.channels]
        return pixels * self.gain + self.offset


def find_preprocessing(backbone: Backbone) -> Preprocessing:
    """Raises `InputError` if the backbone does more than resize, crop and normalise."""
    size, preprocess = backbone.image_size, backbone.preprocess
    colours = ("black", "red", "lime", "blue")
    flat = [preprocess(Image.new("RGB", (size, size), colour)) for colour in colours]
    black, *primaries = (each[:, size // 2, size // 2, None, None].clone() for each in flat)
    gain, channels = (torch.stack(primaries) - black).max(0)
    for side in range(size, 2 * size + 1):
        image = _noise(side, side)
        theirs, pixels = preprocess(image), as_pixels(image)
        # The libraries round an odd margin either way.
        for start in ((side - size) // 2, (side - size + 1) // 2):
            preprocessing = Preprocessing(
                side, size, start, channels.flatten().tolist(), gain, black
            )
            if ((preprocessing(pixels)[0] - theirs).abs() < gain / 1000).all():
                return preprocessing
    raise InputError(
        f"The backbone {backbone.name!r} cannot be exported to ONNX: it does more to an image "
        "than resize, crop and normalise it."
    )


def find_resizing(backbone: Backbone, preprocessing: Preprocessing) -> tuple[str, str]:
    """The fit and the filter that bring any other image to `side` most like the backbone's own."""
    square, image = (
        (preprocessing.side,) * 2,
        _noise(preprocessing.side * 4, preprocessing.side * 2),
    )
    theirs = backbone.preprocess(image)

    def error(choice: tuple[str, str]) -> float:
        fit, resampling = choice
        ours = _FITS[fit](image, square, Image.Resampling[resampling.upper()])
        return float((preprocessing(as_pixels(ours))[0] - theirs).abs().mean())

    return min(product(_FITS, _RESAMPLINGS), key=error)


def as_pixels(*images: Image.Image) -> Tensor:
    """(images, 3, height, width) from 0 to 1."""
    values = np.stack([np.asarray(image) for image in images])
    return torch.tensor(values).permute(0, 3, 1, 2).contiguous() / 255


def _noise(width: int, height: int) -> Image.Image:
    return Image.fromarray(generator(0, "framing").integers(0, 256, (height, width, 3), np.uint8))
