"""What the data check keeps of each image: its digests, its patient and its contrast."""

import hashlib
import os
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from PIL import Image

from fedprompt.client.data.dataset import (
    NoImageError,
    Sample,
    ScanKind,
    Skipped,
    Source,
    UnreadableImageError,
)
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.images.dicom import Header, Plane
from fedprompt.client.data.images.files import TIFF_SUFFIXES, suffix
from fedprompt.client.data.npz import Npz
from fedprompt.common import migrations
from fedprompt.common.errors import InputError
from fedprompt.common.files import storage
from fedprompt.common.queries.survey import BRIGHTNESS_BINS
from fedprompt.common.settings.data import DataSettings

# Of 256 levels. 12-bit values that are taken for 16-bit ones span just as many.
_NARROW = 16
_OUTLIER_SHARE = 0.002
_MASK_COLOURS = 8
_DECODERS = ("fedprompt", "pillow", "pydicom", "imagecodecs", "nibabel", "openslide-bin")

Tone = Literal["blank", "faint", "plain"]


class ImageSummary(NamedTuple):
    digest: bytes  # of the decoded pixels
    content: bytes  # the same, but for a DICOM file of its values before any window
    patient: str
    why_no_scan: str
    tone: Tone
    is_flat: bool  # It has as few colours as a mask.
    is_dicom: bool
    has_more_frames: bool  # than the one page or frame that is used
    has_burned_in_text: bool
    scan: ScanKind | None  # if the file is a whole volume or slide
    size: int  # its slices, or its tiles of tissue
    header: Header | None
    side: int  # the shorter one, in pixels
    is_grey: bool
    brightness: tuple[int, ...]  # thousandths of its pixels in each of some equal bins


def summarize_image(
    sample: Sample, keep: Callable[[Sample, Image.Image], None] | None = None
) -> ImageSummary | Skipped:
    """`keep` is handed the image, unless it is a slide, a volume or one of its slices."""
    try:
        image = sample.decode()
    except UnreadableImageError as error:
        return Skipped(sample.name, error.reason, is_fault=not isinstance(error, NoImageError))
    header = image.info.get("header")
    if keep and "scan" not in image.info and not (header and header.plane):
        keep(sample, image)
    digest = _digest(image)
    colours = image.getcolors(_MASK_COLOURS)
    shares = np.reshape(image.histogram(), (3, 256)) / (image.width * image.height)
    tone: Tone = "blank" if len(colours or ()) == 1 else "faint" if _is_faint(shares) else "plain"
    brightness = shares.mean(0).reshape(BRIGHTNESS_BINS, -1).sum(1)
    patient, aside = (str(image.info.get(key, "")) for key in ("patient", "why_no_scan"))
    is_flat, is_dicom = colours is not None and tone != "blank", "why_no_scan" in image.info
    info, content = image.info, image.info.get("stored_digest", digest)
    return ImageSummary(
        digest=content if "scan" in info else digest,
        content=content,
        patient=patient,
        why_no_scan=aside,
        tone=tone,
        is_flat=info.get("is_flat", is_flat),
        is_dicom=is_dicom,
        has_more_frames=bool(info.get("has_more_frames")),
        has_burned_in_text=bool(info.get("has_burned_in_text")),
        scan=info.get("scan"),
        size=info.get("size", 1),
        header=header,
        side=min(image.size),
        is_grey=bool((shares == shares[0]).all()),
        brightness=tuple((1000 * brightness).round().astype(int).tolist()),
    )


def file_stamp(sample: Sample) -> str | None:
    """Changes whenever the image's file does. `None` if it is gone, or the image has no file."""
    source = sample.source
    if not isinstance(source, Files | Npz):
        return None
    try:
        found = os.stat(source.path if isinstance(source, Npz) else f"{source.root}/{sample.name}")  # noqa: PTH116
    except OSError:
        return None
    # A copy can be given the old file's time of modification, but not its time of change.
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns}"


class SummaryCache:
    """Spares decoding a file again while its stamp is the same. A site keeps it in its state."""

    def __init__(self, folder: Path | None) -> None:
        self._path = folder / "checked-images.json" if folder else None
        self._decoders = [d.version for n in _DECODERS for d in metadata.distributions(name=n)]
        # By name, and for a file that a study's settings change, by those and its name.
        self._entries: dict[str, tuple[str, ImageSummary]] = {}
        self._prefix, self._is_saved = "", True
        if self._path and self._path.exists():
            with suppress(InputError, AttributeError, KeyError, TypeError, ValueError):
                stored = storage.read_json(self._path, migrations.IMAGE_SUMMARIES)
                if stored["decoders"] == self._decoders:
                    self._entries = {
                        key: (stamp, _from_json(*row))
                        for key, (stamp, *row) in stored["images"].items()
                    }

    def summarize(self, sample: Sample) -> ImageSummary | Skipped:
        """As `summarize_image`. A file that could not be read is tried again."""
        stamp, source = file_stamp(sample), sample.source
        prefix = _key_prefix(source.settings) if isinstance(source, Files) else ""
        self._prefix = prefix or self._prefix
        for key in (prefix + sample.name, sample.name):
            known_stamp, known = self._entries.get(key, (None, None))
            if (
                known
                and known_stamp == stamp
                and (key.startswith(prefix) or _is_fixed(sample, known))
            ):
                return known
        found = summarize_image(sample)
        if stamp and isinstance(found, ImageSummary):
            key = sample.name if _is_fixed(sample, found) else prefix + sample.name
            self._entries[key], self._is_saved = (stamp, found), False
        return found

    def clear(self) -> None:
        self._entries, self._is_saved = {}, False

    def save(self) -> None:
        """Of the studies' settings, only the latest are kept."""
        if self._path is None or self._is_saved:
            return
        self._entries = {
            key: entry
            for key, entry in self._entries.items()
            if "\0" not in key or key.startswith(self._prefix)
        }
        images = {
            key: (stamp, found.digest.hex(), found.content.hex(), *found[2:])
            for key, (stamp, found) in self._entries.items()
        }
        content = {"decoders": self._decoders, "images": images}
        with suppress(OSError):  # It only saves time.
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            storage.write_json(self._path, content, migrations.IMAGE_SUMMARIES)
            self._is_saved = True


def _key_prefix(settings: DataSettings) -> str:
    """Of the settings that can change a summary. It is empty for the usual ones."""
    usual, keys = DataSettings(case="auto"), ("window", "tile_microns", "pixel_microns")
    own, others = ([not s.case, *(getattr(s, key) for key in keys)] for s in (settings, usual))
    return "" if own == others else f"{own}\0"


def _is_fixed(sample: Sample, summary: ImageSummary) -> bool:
    """Whether no setting can change it. A TIFF file may be read as a slide."""
    return not (summary.is_dicom or summary.scan or suffix(sample.name) in TIFF_SUFFIXES)


def _from_json(digest: str, content: str, *rest: Any) -> ImageSummary:
    summary = ImageSummary(bytes.fromhex(digest), bytes.fromhex(content), *rest)
    if summary.header is None:
        return summary
    header = Header(*summary.header)
    plane = header.plane and Plane._make([*map(tuple, header.plane[:-1]), header.plane[-1]])
    return summary._replace(header=header._replace(plane=plane))


def content_digest(sample: Sample) -> bytes:
    """What identifies an image whatever its name, its kind of file and the study's window."""
    return sample.content or _unchecked_content(sample.source, sample.name)


@lru_cache(maxsize=2**17)
def _unchecked_content(source: Source, name: str) -> bytes:
    return content_of(source.open(name))


def content_of(image: Image.Image) -> bytes:
    return image.info.get("stored_digest") or _digest(image)


def _digest(image: Image.Image) -> bytes:
    digest = hashlib.sha256(str(image.size).encode())
    digest.update(image.tobytes())
    return digest.digest()[:16]


def _is_faint(shares: np.ndarray) -> bool:
    """Whether every channel lies in a narrow band, or at black and white alone."""
    below = shares.cumsum(1)
    band = (below[:, _NARROW:] - below[:, :-_NARROW]).max(1).clip(below[:, _NARROW - 1])
    ends = 1 - (below[:, -_NARROW - 1] - below[:, _NARROW - 1])
    return bool((np.maximum(band, ends) >= 1 - _OUTLIER_SHARE).all())
