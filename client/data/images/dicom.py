"""Shows a DICOM file as a viewer does (PS3.3, C.11).

It also recognises files that are not scans: reports, segmentations, localizers, dose screens,
raw detector images, and the photographs of a slide.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pydicom
from numpy.typing import NDArray
from PIL import Image
from pydicom import Dataset, uid
from pydicom.multival import MultiValue
from pydicom.pixels.processing import apply_color_lut, apply_modality_lut
from pydicom.pixels.utils import iter_pixels, pixel_array

from fedprompt.client.data.dataset import NoImageError
from fedprompt.client.data.images import jpeg
from fedprompt.client.data.images.pixels import (
    apply_window,
    full_scale,
    normalize,
    size_problem,
    to_8_bit,
)
from fedprompt.common.errors import first_line
from fedprompt.common.settings.data import Window

_PIXEL_DATA = ("PixelData", "FloatPixelData", "DoubleFloatPixelData")
_OTHER_MODALITIES = ("SEG", "RTDOSE", "SR", "KO", "PR", "DOC")
# The description of each series that `predict` writes begins so. Such a series is never input.
RESULT_MARK = "RESEARCH ONLY fedprompt"
_OTHER_CLASSES = (uid.SegmentationStorage, uid.RTDoseStorage)
# Their modality LUT leads back to the beam's intensity, and is not for display.
# The last is the retired class of biplane angiograms.
_SHOWN_AS_STORED = (
    uid.XRayAngiographicImageStorage,
    uid.XRayRadiofluoroscopicImageStorage,
    "1.2.840.10008.5.1.4.1.1.12.3",
)
_SLIDE_PHOTOGRAPHS = {"LABEL", "OVERVIEW", "THUMBNAIL", "LOCALIZER"}
_TYPES = re.compile(r"LOCALI[SZ]ER|SCOUT|SCREEN ?(SAVE|SHOT)|DOSE|\bPROT(OCOL)?\b")
_SERIES = re.compile(
    r"\b(locali[sz]er|scout|topogram|scanogram|surview|dose (report|record|info|summary)"
    r"|patient protocol|screen ?save)\b"
)


class Plane(NamedTuple):
    """Where a slice lies in the patient, in millimetres."""

    position: tuple[float, ...]
    directions: tuple[float, ...]  # along a row, and then down a column
    spacing: tuple[float, ...]  # between rows, and between columns
    shape: tuple[int, ...]
    number: int


class Header(NamedTuple):
    """What says which volume a file belongs to."""

    series: str
    study: str
    modality: str
    description: str
    plane: Plane | None


def read_header(path: Path) -> Dataset:
    """The pixels are read when they are first needed."""
    return pydicom.dcmread(path, defer_size="64 KB", force=True)


def open_dicom(path: Path) -> Dataset:
    """Raises `NoImageError` for a document, and for the photographs of a slide."""
    file = read_header(path)
    if not any(name in file for name in _PIXEL_DATA):
        if kind := _document_kind(file):
            raise NoImageError(path, f"it is a DICOM report or other document ({kind})")
        raise ValueError("it is a DICOM file with no image, or one that was cut short")
    # A slide's label and overview can show the patient's name.
    if _is_microscopy(file) and (
        kinds := _SLIDE_PHOTOGRAPHS & {*map(str.upper, _image_type(file))}
    ):
        raise NoImageError(path, f"it is the {min(kinds)} image of a slide")
    if problem := size_problem(file.Columns, file.Rows):
        raise ValueError(problem)
    return file


def show_frame(file: Dataset, window: Window | None) -> Image.Image:
    """Its only frame, or the middle one."""
    frames = int(file.get("NumberOfFrames") or 1)
    frame = frames // 2
    stored = pixel_array(file, index=frame, decoding_plugin=_plugin(file))
    if is_colour(file):
        shown = _colours(file, stored)
    else:
        shown = _grey_levels(file, frame, stored, window)
        shown = 1 - shown if is_negative(file) else shown
    image = to_8_bit(shown).convert("RGB")
    image.info["stored_digest"] = hashlib.sha256(stored.tobytes()).digest()[:16]
    image.info["has_more_frames"] = frames > 1
    return image


def describe(file: Dataset) -> dict[str, Any]:
    """For a picture's `info`: the patient and series, and why the file is no scan, if so."""
    texts = ("SeriesInstanceUID", "StudyInstanceUID", "Modality", "SeriesDescription")
    series, study, modality, description = (str(file.get(name) or "").strip() for name in texts)
    return {
        "patient": str(file.get("PatientID") or "").strip(),
        "why_no_scan": _why_no_scan(file),
        "has_burned_in_text": _code(file, "BurnedInAnnotation") == "YES",
        "header": Header(series, study, modality, description, plane_of(file, 0)),
    }


def read_frames(file: Dataset, frames: Sequence[int]) -> Iterator[NDArray[Any]]:
    """Values such as Hounsfield units, before any window, or else colours from 0 to 1."""
    # From its path pydicom reads one frame at a time, and from a dataset all at once.
    is_usual = file.preamble and "TransferSyntaxUID" in file.file_meta
    plugin = _plugin(file)
    is_streamed = (
        is_usual and "NumberOfFrames" in file and not file.file_meta.TransferSyntaxUID.is_deflated
    )
    source: Any = file.filename if is_streamed else file
    found = iter_pixels(source, indices=frames, decoding_plugin=plugin)
    for frame in frames:
        try:
            stored = next(found)
        except (StopIteration, ValueError) as error:
            raise ValueError(f"it was cut short or is damaged ({first_line(error)})") from error
        yield _colours(file, stored) if is_colour(file) else _modality_values(file, frame, stored)


def plane_of(file: Dataset, frame: int) -> Plane | None:
    """`None` unless the file says where the frame lies."""
    measures = _for_frame(file, frame, "PixelMeasuresSequence")
    placed = _for_frame(file, frame, "PlanePositionSequence")
    try:
        directions = _for_frame(file, frame, "PlaneOrientationSequence").ImageOrientationPatient
        across, down = np.array(directions, float).reshape(2, 3)
        position = np.array(placed.ImagePositionPatient, float).reshape(3)
        spacing = np.array(measures.get("PixelSpacing") or (1, 1), float).reshape(2)
        if placed is file and frame:  # It has one position for all frames.
            step = measures.get("SpacingBetweenSlices") or measures.get("SliceThickness") or 0
            position += frame * float(step) * np.cross(across, down)
        number = frame + int(file.get("InstanceNumber") or 0)
    except (AttributeError, TypeError, ValueError):
        return None
    if not np.isfinite([*position, *across, *down, *spacing]).all() or spacing.min() <= 0:
        return None
    at, directions, spaced = (
        tuple(v.tolist()) for v in (position, np.append(across, down), spacing)
    )
    return Plane(at, directions, spaced, (file.Rows, file.Columns), number)


def is_colour(file: Dataset) -> bool:
    return (
        _code(file, "PhotometricInterpretation") == "PALETTE COLOR"
        or int(file.get("SamplesPerPixel") or 1) == 3
    )


def is_negative(file: Dataset) -> bool:
    is_inverse = file.get("PresentationLUTShape") == "INVERSE"
    return not is_colour(file) and (file.PhotometricInterpretation == "MONOCHROME1" or is_inverse)


def is_slide(file: Dataset) -> bool:
    """Whether its frames are the tiles of one picture."""
    is_whole_slide = _sop_class(file) == uid.VLWholeSlideMicroscopyImageStorage
    return is_whole_slide or (_is_microscopy(file) and "TotalPixelMatrixColumns" in file)


def _is_microscopy(file: Dataset) -> bool:
    is_whole_slide = _sop_class(file) == uid.VLWholeSlideMicroscopyImageStorage
    return is_whole_slide or _code(file, "Modality") in ("SM", "GM")


def _plugin(file: Dataset) -> str:
    """The decoder for pydicom to use. It also fills in a transfer syntax that the file lacks."""
    if "TransferSyntaxUID" not in file.file_meta:
        is_implicit = file.original_encoding[0]
        file.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        )
    syntax = file.file_meta.TransferSyntaxUID
    # Lossy decoders round differently, and a picture should not depend on what else is installed.
    # 12-bit JPEG is left to pydicom's choice: stored runs began with pylibjpeg-libjpeg's pixels.
    is_plain_jpeg = syntax in (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit) and file.BitsStored == 8
    return "pillow" if is_plain_jpeg else jpeg.PLUGIN if syntax in jpeg.LOSSLESS else ""


def _colours(file: Dataset, stored: NDArray[Any]) -> NDArray[Any]:
    if file.PhotometricInterpretation == "PALETTE COLOR":
        colours = apply_color_lut(stored, file)[..., :3]
        # Some files put 8-bit entries into a table that they declare as 16-bit.
        return np.asarray(colours / (65535 if colours.max() > 255 else 255))
    top = 2**file.BitsStored - 1  # pydicom has turned YBR into RGB.
    return normalize(stored, min(top, full_scale(stored) or top)) if top > 255 else stored / top


def _modality_values(file: Dataset, frame: int, stored: NDArray[Any]) -> NDArray[Any]:
    rescale = _for_frame(file, frame, "PixelValueTransformationSequence")
    if _sop_class(file) in _SHOWN_AS_STORED:
        return stored.astype(np.float32)
    if rescale.get("ModalityLUTSequence"):
        return apply_modality_lut(stored, rescale).astype(np.float32)
    # Files lack either number, or have it blank or zero.
    slope, intercept = (_first_number(rescale.get(k)) for k in ("RescaleSlope", "RescaleIntercept"))
    return np.asarray(stored * (slope or 1.0) + (intercept or 0.0), np.float32)


def _grey_levels(
    file: Dataset, frame: int, stored: NDArray[Any], window: Window | None
) -> NDArray[Any]:
    values = _modality_values(file, frame, stored)
    if window:
        return apply_window(values, *window, "LINEAR")
    view = _for_frame(file, frame, "FrameVOILUTSequence")
    centre, width = _first_number(view.get("WindowCenter")), _first_number(view.get("WindowWidth"))
    if centre is not None and width is not None and width > 0:
        return apply_window(values, centre, width, view.get("VOILUTFunction") or "LINEAR")
    if view.get("VOILUTSequence"):
        return _apply_voi_lut(values, view.VOILUTSequence[0], file.file_meta.TransferSyntaxUID)
    is_plain = stored.dtype.kind == "u" and np.array_equal(values, stored)
    if is_plain and file.BitsStored == 8:
        return np.asarray(values / 255)
    counted = _unpadded_pixels(file, stored)
    return normalize(values, 2**file.BitsStored - 1 if is_plain else None, counted)


def _unpadded_pixels(file: Dataset, stored: NDArray[Any]) -> NDArray[np.bool_] | None:
    padding, limit = file.get("PixelPaddingValue"), file.get("PixelPaddingRangeLimit")
    if not isinstance(padding, int):
        return None
    ends = np.array([padding, limit if isinstance(limit, int) else padding])
    if stored.itemsize == 2:  # Some makers write them with the wrong sign.
        ends = ends.astype(stored.dtype)
    return np.asarray((stored < ends.min()) | (stored > ends.max()))


def _apply_voi_lut(values: NDArray[Any], lookup: Dataset, syntax: uid.UID) -> NDArray[Any]:
    """From 0 to 1. pydicom's own lets an index wrap around, in a long table or past its end."""
    entries, first, _ = lookup.LUTDescriptor
    # Implicit VR does not say whether the first input is signed (C.11.2.1.1). The two
    # readings lie 65,536 apart, and the table is for the one that is nearer to the values.
    entries, middle = entries % 2**16, (values.min() + values.max()) / 2
    readings = (first % 2**16, first % 2**16 - 2**16) if first % 2**16 >= 2**15 else (first,)
    first = min(readings, key=lambda start: abs(start + (entries or 2**16) / 2 - middle))
    entries, table = entries or 2**16, lookup.LUTData
    if isinstance(table, bytes):
        words = "<u2" if syntax.is_little_endian else ">u2"
        table = np.frombuffer(table, words if len(table) >= 2 * entries else "u1")
    table = np.asarray(table)[:entries]
    # Some makers declare more bits than their entries have.
    top = 2 ** max(8, int(table.max()).bit_length()) - 1
    return np.asarray(table[(values.round() - first).clip(0, entries - 1).astype(np.intp)] / top)


def _for_frame(file: Dataset, frame: int, name: str) -> Dataset:
    """An enhanced file keeps geometry, rescale and window in groups, for each frame or for all."""
    own = file.get("PerFrameFunctionalGroupsSequence") or []
    shared = file.get("SharedFunctionalGroupsSequence") or []
    for group in (*own[frame : frame + 1], *shared):
        if group.get(name):
            found: Dataset = group.get(name)[0]
            found.file_meta = file.file_meta
            return found
    return file


def _first_number(value: Any) -> float | None:
    value = value[0] if isinstance(value, MultiValue) and value else value
    return None if value in (None, "") else float(value)


def _code(file: Dataset, name: str) -> str:
    return str(file.get(name) or "").strip().upper()


def _sop_class(file: Dataset) -> uid.UID:
    return uid.UID(str(file.get("SOPClassUID") or file.file_meta.get("MediaStorageSOPClassUID")))


def _image_type(file: Dataset) -> list[str]:
    types = file.get("ImageType") or []
    return [types] if isinstance(types, str) else [str(each).strip() for each in types]


def _document_kind(file: Dataset) -> str | None:
    """What a file without pixels is, unless it should have had some."""
    kind = _sop_class(file)
    if "Rows" in file or "Image" in kind.name:
        return None
    if kind.keyword:
        return kind.name.removesuffix(" Storage")
    return str(file.Modality) if file.get("Modality") in _OTHER_MODALITIES else None


def is_no_image_series(series: Dataset) -> bool:
    """As far as a PACS's list of series tells."""
    is_ours = str(series.get("SeriesDescription") or "").startswith(RESULT_MARK)
    return is_ours or series.get("Modality") in (*_OTHER_MODALITIES, "RTSTRUCT", "RTPLAN", "REG")


def _why_no_scan(file: Dataset) -> str:
    """Why the file is not a scan, or `""` if it is one."""
    types, kind = _image_type(file), _sop_class(file)
    if any(_TYPES.match(each.upper().rpartition("SOM5 ")[2]) for each in types):
        return "its Image Type is " + "\\".join(types)
    if file.get("Modality") in _OTHER_MODALITIES:
        return f"its Modality is {file.Modality}"
    if _code(file, "ConversionType") == "SD":
        return "it is a scanned document"
    if kind in _OTHER_CLASSES:
        return f"it is a DICOM {kind.name.removesuffix(' Storage')}"
    if "For Processing" in kind.name or _code(file, "PresentationIntentType") == "FOR PROCESSING":
        return "it is a raw image FOR PROCESSING, and not for presentation"
    series = str(file.get("SeriesDescription") or "")
    is_aside = _SERIES.search(series.lower().replace("_", " ")) or series.startswith(RESULT_MARK)
    return f"its Series Description is {series!r}" if is_aside else ""
