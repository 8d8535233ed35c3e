"""Decodes an image file, of whichever kind."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION, TiffImageFile
from pydicom import Dataset
from pydicom.misc import is_dicom

from fedprompt.client.data.dataset import NoImageError, UnreadableImageError
from fedprompt.client.data.images import dicom, nifti, pixels, series, slides
from fedprompt.client.data.images.files import (
    FORMATS,
    KINDS,
    SUFFIXES,
    TIFF_SUFFIXES,
    is_bare_dicom,
    only_looks_like_tiff,
    stem,
    suffix,
    unsupported_format,
)
from fedprompt.common.errors import first_line
from fedprompt.common.settings.data import DataSettings, Window

# Of a file that is read whole.
_MOST_BYTES = 2**30
_TOO_LARGE = f"it is over {_MOST_BYTES >> 30} GB"
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


# Compared by identity, so that data opened anew is never served from the cache.
@dataclass(frozen=True, eq=False)
class Files:
    root: Path
    settings: DataSettings = field(default_factory=DataSettings)

    @property
    def window(self) -> Window | None:
        return self.settings.window

    def open(self, name: str) -> Image.Image:
        """In RGB, as a viewer shows it. Of a volume or slide, one image and its size in `info`."""
        with decoding(path := self.root / name):
            return self._decoded(name, path)

    def slide(self, name: str) -> slides.Slide:
        microns = self.settings.tile_microns, self.settings.pixel_microns
        return slides.open_slide(self, self.root / name, *microns)

    def _decoded(self, name: str, path: Path) -> Image.Image:
        size, end = path.stat().st_size, suffix(path.name)
        if not size or not path.is_file():
            raise ValueError("it is empty")
        if end in nifti.SUFFIXES:
            self._require_cases(path, "a NIfTI volume")
            return nifti.open_nifti(path).preview(self.window)
        if only_looks_like_tiff(path.name):
            raise _format_error(path)
        if not is_dicom(path):  # It comes first, since its preamble may hold a TIFF header.
            is_tiff = end in TIFF_SUFFIXES and self.settings.case is not None
            if end in slides.SUFFIXES or (is_tiff and slides.is_pyramid(path)):
                self._require_cases(path, "a whole-slide image")
                return self.slide(name).preview()
            if size > _MOST_BYTES:
                too_large = ValueError(_TOO_LARGE)
                raise _format_error(path) if unsupported_format(path.name) else too_large
            try:
                # Given a path, Pillow maps a plain TIFF into memory, and scrambles one on its side.
                with path.open("rb") as file:
                    return _picture(file)
            except UnidentifiedImageError as error:
                if not is_bare_dicom(path):
                    raise _format_error(path) from error
        header = dicom.open_dicom(path)
        image = self._dicom(name, header)
        image.info.update(dicom.describe(header).items())
        return image

    def _dicom(self, name: str, file: Dataset) -> Image.Image:
        if dicom.is_slide(file):
            self._require_cases(self.root / name, "a DICOM whole-slide image")
            slide = self.slide(name)
            if slide.file.dimensions[0] != file.get("TotalPixelMatrixColumns"):
                raise NoImageError(self.root / name, "it is a smaller level of a slide")
            return slide.preview()
        if self.settings.case and int(file.get("NumberOfFrames") or 1) > 1:
            return series.open_frames(file).preview(self.window)
        if (self.root / name).stat().st_size > _MOST_BYTES:
            raise ValueError(_TOO_LARGE)
        return dicom.show_frame(file, self.window)

    def _require_cases(self, path: Path, kind: str) -> None:
        if self.settings.case is None:
            why = "and this model takes each file for one image. --set data.case=auto reads it"
            raise _unread_error(path, kind, why)


@contextmanager
def decoding(path: Path) -> Iterator[None]:
    """Turns whatever a decoder raises into `UnreadableImageError`."""
    try:
        yield
    except (MemoryError, UnreadableImageError):
        raise
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(path, pixels.TOO_LARGE) from error
    except Exception as error:
        raise UnreadableImageError(path, first_line(error).rstrip(":")) from error


def _format_error(path: Path) -> UnreadableImageError:
    if not (kind := unsupported_format(path.name)):
        return UnreadableImageError(path, f"it is not a {KINDS} image, or its header is damaged")
    return _unread_error(path, kind, "a format that is not read")


def _unread_error(path: Path, kind: str, why: str) -> UnreadableImageError:
    """A file that has been converted, and lies beside its copy, is no loss."""
    for end in (*SUFFIXES, *map(str.upper, SUFFIXES)):
        if (copy := path.with_name(stem(path.name) + end)).is_file() and copy != path:
            return NoImageError(path, f"it is {kind}, and {copy.name} is read in its place")
    return UnreadableImageError(path, f"it is {kind}, {why}")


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
        # A copy of a large photograph takes a tenth as long as decoding it.
        if image.format == "JPEG":
            ImageOps.exif_transpose(image, in_place=True)
        picture = image if image.format == "JPEG" else ImageOps.exif_transpose(image)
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
