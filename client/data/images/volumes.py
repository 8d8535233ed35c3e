"""Cuts a volume into slices that do not depend on how it was stored.

Directions are DICOM's: x runs to the patient's left, y to the back and z to the head.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from fedprompt.client.data.images.pixels import apply_window, size_problem, to_8_bit
from fedprompt.common.settings.data import Window

_X, _Y, _Z = range(3)
# For the slices across each direction: the direction down the picture, and the one across it.
_DOWN_AND_ACROSS = {_X: (_Z, _Y), _Y: (_Z, _X), _Z: (_Y, _X)}
# Slices are thick if they lie this much further apart than their pixels.
_THICK = 1.25
# A volume is a slab if one side is this much shorter than the others.
_SLAB = 4
_PERCENTILES = (0.5, 99.5)
_MOST_COUNTED = 128
# No backbone takes more, and a stated spacing must not be able to ask for any size.
_LARGEST_SIDE = 1024
_MASK_VALUES = 8


@dataclass(frozen=True)
class Volume:
    """A stack of planes, as a DICOM series, a multi-frame file or a NIfTI file stores them."""

    shape: tuple[int, int, int]
    # (3, 3): for each axis, the step in millimetres from one voxel to the next.
    steps: NDArray[np.float64]
    # Yields the planes of some ascending numbers: values such as Hounsfield units, or RGB pictures.
    read: Callable[[Sequence[int]], Iterator[NDArray[Any]]]
    is_negative: bool = False
    is_colour: bool = False

    @property
    def size(self) -> int:
        """How many slices it has."""
        return self.shape[self._layout[0][0]]

    def slices(self, chosen: Sequence[int], window: Window | None) -> list[Image.Image]:
        """Square pictures, all on one scale of greys: the `window`, or else from dark to bright.

        It holds one stored plane at a time, besides the chosen slices.
        """
        planes = self._cut(chosen)
        if self.is_colour:
            return [self._square(to_8_bit(plane)) for plane in planes]
        centre, width = window or _range_of(planes)
        shown = (apply_window(p, centre, width, "LINEAR" if window else "") for p in planes)
        return [self._square(to_8_bit(1 - each if self.is_negative else each)) for each in shown]

    def preview(self, window: Window | None) -> Image.Image:
        """The middle stored plane. It reads all of them, for the digest in its `info`."""
        if problem := size_problem(*self.shape[1:]):
            raise ValueError(problem)
        digest, values = hashlib.sha256(), set[float]()
        for number, plane in enumerate(self.read(range(self.shape[0]))):
            digest.update(np.ascontiguousarray(plane, np.float32).data)
            if len(values) <= _MASK_VALUES:
                values.update(np.unique(plane)[: _MASK_VALUES + 1].tolist())
            if number == self.shape[0] // 2:
                middle = plane
        if not self.is_colour:
            middle = apply_window(middle, *(window or _range_of([middle])), "")
        image = to_8_bit(1 - middle if self.is_negative else middle).convert("RGB")
        image.info |= {"stored_digest": digest.digest()[:16], "scan": "volume", "size": self.size}
        image.info["is_flat"] = 1 < len(values) <= _MASK_VALUES
        return image

    @cached_property
    def _spacing(self) -> NDArray[np.float64]:
        return np.asarray(np.linalg.norm(self.steps, axis=1))

    @cached_property
    def _layout(self) -> tuple[list[int], list[bool]]:
        """The stored axes that run through, down and across the slices, and which are reversed.

        Thick slices stay in the plane that they were taken in. All other volumes are cut axially.
        """
        from nibabel.orientations import io_orientation  # It is slow to import.

        if not (np.isfinite(self.steps).all() and np.linalg.det(self.steps)):
            raise ValueError("its orientation or spacing is not valid")
        affine = np.eye(4)
        affine[:3, :3] = self.steps.T
        directions, signs = io_orientation(affine).astype(int).T.tolist()
        spacing, extent = self._spacing, self._spacing * self.shape
        if self.is_colour:
            axis = 0
        elif 1 in self.shape:
            axis = self.shape.index(1)
        elif spacing.max() > _THICK * np.median(spacing):
            axis = int(spacing.argmax())
        elif _SLAB * extent.min() < np.median(extent):
            axis = int(extent.argmin())
        else:
            axis = directions.index(_Z)
        through = directions[axis]
        axes = [directions.index(each) for each in (through, *_DOWN_AND_ACROSS[through])]
        wanted = (1, 1 if through == _Z else -1, 1)  # The head is at the top.
        return axes, [signs[each] != sign for each, sign in zip(axes, wanted, strict=True)]

    def _cut(self, chosen: Sequence[int]) -> list[NDArray[Any]]:
        (through, down, across), is_reversed = self._layout
        wanted = [self.size - 1 - each if is_reversed[0] else each for each in chosen]
        if through == 0:
            found = dict(zip(sorted(wanted), self.read(sorted(wanted)), strict=True))
            planes = [found[each] for each in wanted]
        else:
            lines = [p.take(wanted, through - 1) for p in self.read(range(self.shape[0]))]
            planes = list(np.moveaxis(np.stack(lines), through, 0))
        flipped = [axis for axis in (0, 1) if is_reversed[1 + axis]]
        return [np.flip(p.swapaxes(0, 1) if down > across else p, tuple(flipped)) for p in planes]

    def _square(self, picture: Image.Image) -> Image.Image:
        """With square pixels, and padded, since a backbone would cut the long side."""
        spacing = self._spacing[self._layout[0][:0:-1]]
        size = spacing / spacing.min() * picture.size
        size *= min(1, _LARGEST_SIDE / size.max())
        # A NIfTI file has the spacing in single precision, which must not tip the rounding.
        width, height = np.maximum(size.round(2).round(), 1).astype(int).tolist()
        picture = picture.resize((width, height), Image.Resampling.BICUBIC)
        return ImageOps.pad(picture, (max(width, height),) * 2).convert("RGB")


def _range_of(planes: Sequence[NDArray[Any]]) -> tuple[float, float]:
    """The centre and width of the values, but for the few most extreme ones."""
    step = max(1, min(planes[0].shape) // _MOST_COUNTED)
    values = np.concatenate([plane[::step, ::step].ravel() for plane in planes])
    if not (values := values[np.isfinite(values)]).size:
        return 0.5, 1
    low, high = np.percentile(values, _PERCENTILES).tolist()
    if low == high:
        low, high = float(values.min()), float(values.max())
    return (low + high + (low == high)) / 2, high - low or 1
