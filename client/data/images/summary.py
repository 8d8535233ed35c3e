"""What the data check keeps of each image: its digests, its patient and its contrast."""

import hashlib
from functools import lru_cache
from typing import Literal, NamedTuple

import numpy as np
from PIL import Image

from fedprompt.client.data.dataset import (
    NoImageError,
    Sample,
    Skipped,
    Source,
    UnreadableImageError,
)
from fedprompt.common.language.names import normalize_label

# Of 256 levels. 12-bit values that are taken for 16-bit ones span just as many.
_NARROW = 16
_OUTLIER_SHARE = 0.002
_MASK_COLOURS = 8

Tone = Literal["blank", "faint", "plain"]


class ImageSummary(NamedTuple):
    digest: bytes  # of the decoded pixels
    content: bytes  # the same, but for a DICOM file of its values before any window
    patient: str
    why_no_scan: str
    tone: Tone
    is_flat: bool  # It has as few colours as a mask.
    is_dicom: bool


def summarize_image(sample: Sample) -> ImageSummary | Skipped:
    try:
        image = sample.decode()
    except UnreadableImageError as error:
        return Skipped(sample.name, error.reason, is_fault=not isinstance(error, NoImageError))
    digest = _digest(image)
    colours = image.getcolors(_MASK_COLOURS)
    tone: Tone = "blank" if len(colours or ()) == 1 else "faint" if _is_faint(image) else "plain"
    patient, aside = (str(image.info.get(key, "")) for key in ("patient", "why_no_scan"))
    is_flat, is_dicom = colours is not None and tone != "blank", "why_no_scan" in image.info
    content = image.info["stored_digest"] if is_dicom else digest
    return ImageSummary(digest, content, normalize_label(patient), aside, tone, is_flat, is_dicom)


def content_digest(sample: Sample) -> bytes:
    """What identifies an image whatever its name, its kind of file and the study's window."""
    return sample.content or _unchecked_content(sample.source, sample.name)


@lru_cache(maxsize=2**17)
def _unchecked_content(source: Source, name: str) -> bytes:
    image = source.open(name)
    return image.info.get("stored_digest") or _digest(image)


def _digest(image: Image.Image) -> bytes:
    digest = hashlib.sha256(str(image.size).encode())
    digest.update(image.tobytes())
    return digest.digest()[:16]


def _is_faint(image: Image.Image) -> bool:
    """Whether every channel lies in a narrow band, or at black and white alone."""
    below = np.reshape(image.histogram(), (3, 256)).cumsum(1) / (image.width * image.height)
    band = (below[:, _NARROW:] - below[:, :-_NARROW]).max(1).clip(below[:, _NARROW - 1])
    ends = 1 - (below[:, -_NARROW - 1] - below[:, _NARROW - 1])
    return bool((np.maximum(band, ends) >= 1 - _OUTLIER_SHARE).all())
