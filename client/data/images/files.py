"""Finds image files, by their suffix or else by their content."""

import io
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from PIL import Image
from pydicom import dcmread, misc

from fedprompt.client.data.images import nifti, slides
from fedprompt.common.errors import InputError, first_line

TIFF_SUFFIXES = (".tif", ".tiff")
SUFFIXES = (
    *(".png", ".jpg", ".jpeg", *TIFF_SUFFIXES, ".bmp", ".webp", ".dcm", ".dicom"),
    *nifti.SUFFIXES,
    *slides.SUFFIXES,
)
KINDS = "PNG, JPEG, TIFF, BMP, WebP, DICOM, NIfTI or SVS"
# A folder of previews has this file, and is never taken for data.
PREVIEW_MARK = ".fedprompt-preview"

_IGNORED = ("__macosx", "thumbs.db", "desktop.ini", "dicomdir", "@eadir", "$recycle.bin")
_MOST_DEPTH = 100
FORMATS = ("PNG", "JPEG", "TIFF", "BMP", "WEBP")
_HEADER_BYTES = 2048

# Image formats that we cannot read. Their files are listed as images, so that they are counted.
_UNSUPPORTED_SUFFIXES = {
    "a volume": ".hdr .img .nrrd .nhdr .mha .mhd .mnc .mgh .mgz .e2e",
    "a whole-slide image": ".qptiff .vsi .mrxs .vms .vmu .isyntax .kfb",
    "a microscope's image": ".czi .nd2 .lif .lsm .oib .oir .ims",
    "a camera's raw image": ".dng .cr2 .cr3 .nef .arw .orf .raf .rw2",
    "a picture": ".gif .pbm .pgm .ppm .pnm .pam .heic .heif .avif .jp2 .j2k .jpx .jxl .jls .ljpeg "
    ".jxr .psd .tga .pcx .exr .fits",
    "a video": ".mp4 .avi .mov .mkv .mpg .mpeg .wmv .webm",
}
_UNSUPPORTED = {end: kind for kind, ends in _UNSUPPORTED_SUFFIXES.items() for end in ends.split()}
# These are TIFF files inside, whose first page is a thumbnail or a whole slide.
_TIFF_BASED = ("a whole-slide image", "a camera's raw image")
# The first bytes of GIF, Netpbm, JPEG 2000, JPEG XL, HEIF, NRRD and NIfTI.
_UNSUPPORTED_START = re.compile(
    rb"GIF8[79]a|P[4-6]\s+[#\d]|\0\0\0\x0c(jP  |JXL )|\xff\x4f\xff\x51"
    rb"|.{4}ftyp(hei[cx]|avif|mif1)|NRRD000|.{344}n\+1\0",
    re.DOTALL,
)

# Real archives break the standard in many harmless ways, and the warnings quote patients' data.
warnings.filterwarnings("ignore", module=r"(py|high)dicom\b")
# Our own limit is lower, and says so.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def is_image(path: Path) -> bool:
    """True also for what may have been one, or cannot be opened: decoding will say why."""
    if has_image_suffix(path.name):
        return True
    try:
        if path.exists() and not path.is_file():  # Opening a pipe would wait for ever.
            return False
        if _has_image_content(path):
            return True
        # Archives name their files IM0001, or by a UID, and a failed copy leaves them empty.
        return stem(path.name) == path.name and not path.stat().st_size
    except OSError:
        return True


def has_image_suffix(name: str) -> bool:
    """Whether the name is that of an image file, in a format that we can read or in another."""
    return suffix(name) in SUFFIXES or suffix(name) in _UNSUPPORTED


def unsupported_format(name: str) -> str | None:
    """What a file is by its suffix, such as "a volume (.nrrd)", if we cannot read that."""
    kind = _UNSUPPORTED.get(suffix(name))
    return kind and f"{kind} ({suffix(name)})"


def only_looks_like_tiff(name: str) -> bool:
    return _UNSUPPORTED.get(suffix(name)) in _TIFF_BASED


def suffix(name: str) -> str:
    """What `stem` takes away, in lower case."""
    return name.removeprefix(stem(name)).lower()


def stem(name: str) -> str:
    """A file's name without its suffix. The last number of a DICOM UID is no suffix."""
    base, _, end = name[: -3 if name.lower().endswith(".nii.gz") else None].rpartition(".")
    return base if base and end.isalnum() and not end.isdigit() else name


def natural_key(name: str) -> list[tuple[str, int, str]]:
    """Sorts `slice_2` before `slice_10`."""
    runs = re.findall(r"(\D*)0*(\d*)", name)
    return [(text, len(number), number) for text, number in runs]


def is_hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name.lower() in _IGNORED


def visible_files(folder: Path) -> Iterator[str]:
    """Relative names at any depth, in a fixed order. Links are followed, but not in circles."""
    visited = set()
    for parent, folders, files in os.walk(folder, onerror=_refuse, followlinks=True):
        here = Path(parent)
        steps = here.relative_to(folder).parts
        if len(steps) > _MOST_DEPTH:
            raise InputError(f"{folder / steps[0]} has folders over {_MOST_DEPTH} deep.")
        visited.add(here.resolve())
        folders[:] = sorted(
            name
            for name in folders
            if not is_hidden(name) and (here / name).resolve() not in visited
        )
        prefix = "".join(f"{name}/" for name in steps)
        if not (prefix and PREVIEW_MARK in files):
            yield from (prefix + name for name in sorted(files) if not is_hidden(name))


def _refuse(error: OSError) -> None:
    raise InputError(f"Cannot read the folder {error.filename}: {first_line(error)}.") from error


def _has_image_content(path: Path) -> bool:
    with path.open("rb") as file:
        if _UNSUPPORTED_START.match(file.read(_HEADER_BYTES)):
            return True
        try:
            Image.open(file, formats=FORMATS)
        except Image.DecompressionBombError:
            pass
        except Exception:  # A table that begins with "BMI" fails as a damaged bitmap does.
            return misc.is_dicom(path) or is_bare_dicom(path)
    return True


def is_bare_dicom(path: Path) -> bool:
    """Old archives have no preamble."""
    with path.open("rb") as file:
        start = io.BytesIO(file.read(_HEADER_BYTES))
    try:
        header = dcmread(start, force=True)
    except Exception:  # Forced to read other files, pydicom raises all kinds of errors.
        return False
    return any(name in header for name in ("SOPClassUID", "SOPInstanceUID", "Modality", "Rows"))
