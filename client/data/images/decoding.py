"""Decodes an image file, of whichever kind."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION, TiffImageFile
from pydicom.misc import is_dicom

from fedprompt.client.data.dataset import NoImageError, UnreadableImageError
from fedprompt.client.data.images import pixels
from fedprompt.client.data.images.dicom import read_dicom
from fedprompt.client.data.images.files import (
    FORMATS,
    KINDS,
    SUFFIXES,
    is_bare_dicom,
    only_looks_like_tiff,
    stem,
    unsupported_format,
)
from fedprompt.common.errors import first_line
from fedprompt.common.settings.data import Window

_MOST_BYTES = 2**30
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


# Compared by identity, so that data opened anew is never served from the cache.
@dataclass(frozen=True, eq=False)
class Files:
    root: Path
    window: Window | None = None

    def open(self, name: str) -> Image.Image:
        return read_image(self.root / name, self.window)


def read_image(path: Path, window: Window | None = None) -> Image.Image:
    """In RGB, as a viewer shows it. `window` replaces that of a grey DICOM file."""
    try:
        return _decoded(path, window)
    except (MemoryError, UnreadableImageError):
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(path, pixels.TOO_LARGE) from error
    except Exception as error:  # Decoders raise all kinds of errors on a damaged file.
        raise UnreadableImageError(path, first_line(error).rstrip(":")) from error


def _decoded(path: Path, window: Window | None) -> Image.Image:
    if only_looks_like_tiff(path.name):
        raise _format_error(path)
    size = path.stat().st_size
    if not size or not path.is_file():
        raise ValueError("it is empty")
    if size > _MOST_BYTES:
        too_large = ValueError(f"it is over {_MOST_BYTES >> 30} GB")
        raise _format_error(path) if unsupported_format(path.name) else too_large
    if not is_dicom(path):  # It comes first, since its preamble may hold a TIFF header.
        try:
            # Given a path, Pillow maps a plain TIFF into memory, and scrambles one on its side.
            with path.open("rb") as file:
                return _picture(file)
        except UnidentifiedImageError as error:
            if not is_bare_dicom(path):
                raise _format_error(path) from error
    return read_dicom(path, window)


def _format_error(path: Path) -> UnreadableImageError:
    """A file that has been converted, and lies beside its copy, is no loss."""
    if not (kind := unsupported_format(path.name)):
        return UnreadableImageError(path, f"it is not a {KINDS} image, or its header is damaged")
    for end in (*SUFFIXES, *map(str.upper, SUFFIXES)):
        if (copy := path.with_name(stem(path.name) + end)).is_file():
            return NoImageError(path, f"it is {kind}, and {copy.name} is read in its place")
    return UnreadableImageError(path, f"it is {kind}, a format that is not read")


def _picture(file: BinaryIO) -> Image.Image:
    with Image.open(file, formats=FORMATS) as image:
        if problem := pixels.size_problem(*image.size):
            raise ValueError(problem)
        # Pillow heeds a TIFF's "white is zero" only up to 8 bits.
        is_negative = (
            isinstance(image, TiffImageFile)
            and image.mode.startswith(("I", "F"))
            and image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == 0
        )
        is_deep = _raw_mode(image).startswith(("RGB;16", "RGBA;16", "RGBX;16"))
        # A camera's JPEG may carry a preview, which Pillow counts as a frame.
        has_more_frames = image.format != "MPO" and getattr(image, "is_animated", False)
        picture = ImageOps.exif_transpose(image)
    picture = pixels.to_rgb(_with_low_bytes(picture, file) if is_deep else picture)
    picture = ImageOps.invert(picture) if is_negative else picture
    picture.info["has_more_frames"] = has_more_frames
    return picture


def _raw_mode(image: ImageFile.ImageFile) -> str:
    if image.format not in ("PNG", "TIFF") or not image.tile:
        return ""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _with_low_bytes(high: Image.Image, file: BinaryIO) -> Image.Image:
    """Of 16-bit colour Pillow keeps the high bytes, and told the other byte order, the low ones."""
    with Image.open(file, formats=FORMATS) as image:
        mode = _raw_mode(image)[:-1] + _OTHER_ORDER[_raw_mode(image)[-1]]
        image.tile = [
            tile._replace(args=(mode, *tile.args[1:]) if isinstance(tile.args, tuple) else mode)
            for tile in image.tile
        ]
        low = ImageOps.exif_transpose(image)
    values = np.asarray(high, np.float32) * 256 + np.asarray(low)
    colours = values[..., :3]
    picture = pixels.to_8_bit(pixels.normalize(colours, pixels.full_scale(colours)))
    if high.mode == "RGBA":
        alpha = values[..., 3]
        picture.putalpha(pixels.to_8_bit(alpha / (pixels.full_scale(alpha) or 1)))
    return picture
