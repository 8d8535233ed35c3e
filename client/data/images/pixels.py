"""Brings pixels of any depth and mode to 8-bit RGB."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

MOST_PIXELS = 80_000_000
TOO_LARGE = f"it has over {MOST_PIXELS // 10**6} million pixels"
# A backbone scales the short side up, and the long one with it.
_MOST_ELONGATION = 200


def size_problem(width: int, height: int) -> str | None:
    if width * height > MOST_PIXELS:
        return TOO_LARGE
    if max(width, height) > _MOST_ELONGATION * min(width, height):
        return f"it is over {_MOST_ELONGATION} times as long as it is wide"
    return None


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        # Pillow would clip deep greys at 255 and leave a white picture.
        values = np.asarray(image, dtype=np.float32)
        image = to_8_bit(normalize(values, None if image.mode == "F" else full_scale(values)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image if image.mode == "RGB" else image.convert("RGB")


def full_scale(values: NDArray[Any]) -> int | None:
    """For formats that do not say how many of their bits are used."""
    return next((top for top in (255, 4095, 65535) if values.max() <= top), None)


def normalize(
    values: NDArray[Any], top: int | None, counted: NDArray[np.bool_] | None = None
) -> NDArray[Any]:
    """From 0 to 1. Greys that use a fair part of the scale up to `top` keep their place on it.

    Others are stretched from the lowest to the highest of those `counted`.
    """
    shown = values[np.isfinite(values) if counted is None else counted & np.isfinite(values)]
    low, high = (float(shown.min()), float(shown.max())) if shown.size else (0.0, 0.0)
    if top and low >= 0 and high <= top and (high == low or high - low >= top / 4):
        return np.asarray(values / top)
    return np.asarray((values - low) / (high - low or 1))


def to_8_bit(values: NDArray[Any]) -> Image.Image:
    return Image.fromarray((np.nan_to_num(values).clip(0, 1) * 255).round().astype(np.uint8))


def apply_window(values: NDArray[Any], centre: float, width: float, function: str) -> NDArray[Any]:
    """From 0 to 1 inside the window. pydicom's own gives a range that depends on the file."""
    if function == "SIGMOID":
        return np.asarray((1 + np.tanh(2 * (values - centre) / width)) / 2)
    if function == "LINEAR" and width > 1:
        centre, width = centre - 0.5, width - 1
    return np.asarray((values - centre) / width + 0.5)
