"""Decodes an image file, of whichever kind."""

import warnings
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.TiffImagePlugin import PHOTOMETRIC_INTERPRETATION, TiffImageFile

from fedprompt.client.data.dataset import UnreadableImageError
from fedprompt.client.data.images.files import KINDS, kind_of
from fedprompt.client.data.images.pixels import MOST_PIXELS, TOO_LARGE, to_rgb
from fedprompt.common.errors import first_line
from fedprompt.common.settings.data import Window

_MOST_BYTES = 2**30

# Our own limit is lower, and says so.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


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
    except MemoryError:
        raise
    except UnidentifiedImageError as error:
        raise UnreadableImageError(path, "its header is damaged") from error
    except Image.DecompressionBombError as error:
        raise UnreadableImageError(path, TOO_LARGE) from error
    except Exception as error:  # Decoders raise all kinds of errors on a damaged file.
        raise UnreadableImageError(path, first_line(error).rstrip(":")) from error


def _decoded(path: Path, window: Window | None) -> Image.Image:
    size, kind = path.stat().st_size, kind_of(path)
    if kind is None:
        raise ValueError(f"it is not a {KINDS} image" if size else "it is empty")
    if size > _MOST_BYTES:
        raise ValueError(f"it is over {_MOST_BYTES >> 30} GB")
    if kind == "DICOM":
        from fedprompt.client.data.images.dicom import read_dicom

        return read_dicom(path, window)
    # Given a path, Pillow maps a plain TIFF into memory, and scrambles one that lies on its side.
    with path.open("rb") as file, Image.open(file, formats=[kind]) as image:
        if image.width * image.height > MOST_PIXELS:
            raise ValueError(TOO_LARGE)
        # Pillow heeds a TIFF's "white is zero" only up to 8 bits.
        is_negative = (
            isinstance(image, TiffImageFile)
            and image.mode.startswith(("I", "F"))
            and image.tag_v2.get(PHOTOMETRIC_INTERPRETATION) == 0
        )
        picture = to_rgb(ImageOps.exif_transpose(image))
    return ImageOps.invert(picture) if is_negative else picture
