"""Cuts a whole-slide image into tiles of tissue, reading only a little of it at a time."""

import hashlib
import math
import threading
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from cachetools import LRUCache, cached
from numpy.typing import NDArray
from PIL import Image

from fedprompt.client.data.images.pixels import MOST_PIXELS, to_rgb

SUFFIXES = (".svs", ".ndpi", ".scn", ".bif")
# A tile is read from the smallest level that gives it this many pixels a side.
_FEWEST_PIXELS = 224
# Tissue is looked for in a thumbnail with so many pixels for a tile's side.
_CELL = 4
_BLOCK = 2048
_MOST_CELLS = 4_000_000
# Stain is coloured, or else darker than glass. Black is what the scanner left out.
_LEAST_SATURATION, _DARKEST_GLASS, _BLACK = 18, 190, 30
# The share of a tile that is tissue. The second serves where no tile has the first.
_TISSUE_SHARES = (0.5, 0.1)
# Outside of this, a TIFF's resolution is one for printing, such as 72 dots an inch.
_PIXEL_MICRONS = (0.05, 20)


def is_pyramid(path: Path) -> bool:
    """Whether a TIFF file is a slide: it is tiled, and has smaller levels or is huge."""
    try:
        with tifffile.TiffFile(path) as file:
            first, *later = (page.aspage() for page in file.pages[:3])
            has_levels = any(p.is_tiled and p.imagewidth < first.imagewidth for p in later)
            is_huge = first.imagewidth * first.imagelength > MOST_PIXELS
            return first.is_tiled and bool(has_levels or first.subifds or first.is_svs or is_huge)
    except Exception:  # Decoding it as a picture will say what is wrong.
        return False


class Slide:
    """Only the levels of its pyramid are read, and never its label or overview."""

    def __init__(self, path: Path, tile_microns: float, pixel_microns: float | None) -> None:
        try:
            import openslide
        except ImportError as error:
            raise ValueError(
                "it is a slide, and slides need the extra `slides`: pip install '.[slides]'"
            ) from error
        try:
            self.file: Any = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            raise ValueError(f"it is a slide that is damaged or cut short ({error})") from error
        stated = float(self.file.properties.get(openslide.PROPERTY_NAME_MPP_X, 0))
        microns = stated if _PIXEL_MICRONS[0] <= stated <= _PIXEL_MICRONS[1] else pixel_microns
        if not microns:
            raise ValueError(
                "it is a slide that does not state the size of its pixels. Give that with --set "
                "data.pixel_microns=0.5, or whatever the scanner has"
            )
        # A tile's side, in pixels of the largest level.
        self.side = max(1, round(tile_microns / microns))
        # One that is smaller than a tile is filled up with white, which keeps its scale.
        self.columns, self.rows = (max(1, length // self.side) for length in self.file.dimensions)
        if self.columns * self.rows > _MOST_CELLS:
            raise ValueError(
                f"it is a slide of over {_MOST_CELLS:,} tiles. Raise data.tile_microns"
            )

    @cached_property
    def places(self) -> NDArray[np.intp]:
        """(tiles, 2): the row and the column of each tile of tissue, in reading order."""
        if self.rows == self.columns == 1:
            return np.zeros((1, 2), np.intp)
        _, saturation, value = np.moveaxis(np.asarray(self.overview(_CELL).convert("HSV")), 2, 0)
        is_tissue = ((saturation >= _LEAST_SATURATION) | (value < _DARKEST_GLASS)) & (
            value > _BLACK
        )
        shares = is_tissue.reshape(self.rows, _CELL, self.columns, _CELL).mean((1, 3), np.float32)
        for least in _TISSUE_SHARES:
            if (shares >= least).any():
                return np.argwhere(shares >= least)
        raise ValueError("it is a slide on which no tissue was found")

    def tile(self, index: int) -> Image.Image:
        row, column = self.places[index].tolist()
        return self._region(column, row, 1, 1, self._level(_FEWEST_PIXELS))

    def overview(self, pixels: int) -> Image.Image:
        """All tiles, each with so many `pixels` a side."""
        level, whole = (
            self._level(pixels),
            Image.new("RGB", (self.columns * pixels, self.rows * pixels)),
        )
        step = max(1, int(_BLOCK * self.file.level_downsamples[level] / self.side))
        for row in range(0, self.rows, step):
            for column in range(0, self.columns, step):
                across, down = min(step, self.columns - column), min(step, self.rows - row)
                block = self._region(column, row, across, down, level)
                block = block.resize((across * pixels, down * pixels), Image.Resampling.BOX)
                whole.paste(block, (column * pixels, row * pixels))
        return whole

    def preview(self) -> Image.Image:
        """Its middle tile, with a digest in `info`. A file that was cut short lacks its end."""
        width, height = self.file.dimensions
        self.file.read_region((width - 1, height - 1), 0, (1, 1))
        image = self.tile(len(self.places) // 2)
        # These do not depend on the size of the tiles.
        last = self.file.level_count - 1
        corners = [(width * n // 8, height * n // 8) for n in range(8)]
        seen = [
            self.file.read_region(at, level, (256, 256)) for at in corners for level in (0, last)
        ]
        digest = hashlib.sha256(b"".join(each.tobytes() for each in seen)).digest()[:16]
        image.info |= {"stored_digest": digest, "scan": "slide", "size": len(self.places)}
        return image

    def _level(self, pixels: int) -> int:
        # Scanners state a level's scale and their resolution a little off the round number.
        return int(self.file.get_best_level_for_downsample(1.05 * self.side / pixels))

    def _region(self, column: int, row: int, across: int, down: int, level: int) -> Image.Image:
        side = self.side / self.file.level_downsamples[level]
        size = (math.ceil(across * side), math.ceil(down * side))
        return to_rgb(self.file.read_region((column * self.side, row * self.side), level, size))


# Each holds up to 32 MB of decoded tiles. `owner` keeps data that was opened anew apart.
@cached(LRUCache(4), condition=threading.Condition())
def open_slide(
    owner: object, path: Path, tile_microns: float, pixel_microns: float | None
) -> Slide:
    slide = Slide(path, tile_microns, pixel_microns)
    _ = slide.places
    return slide
