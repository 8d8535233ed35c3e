"""Volumes and slides that the tests make. A volume is (z, y, x) in DICOM's directions."""

import nibabel
import numpy as np
import tifffile
from pydicom import uid

from scans import dicom, item

SPACING = (3.0, 0.8, 0.6)
# How a series may be stored: its axes as (z, y, x) numbers, through the slices, down and across.
AXIAL, CORONAL, SAGITTAL = (0, 1, 2), (1, 0, 2), (2, 0, 1)
PINK, BLUE, GREEN = (200, 90, 160), (90, 70, 190), (0, 255, 0)


def volume(seed=0, shape=(6, 24, 20), bright=False):
    """No turn or mirroring leaves it the same. A `bright` one has a bar through all slices."""
    values = np.random.default_rng(seed).normal(100, 20, shape)
    values += np.add.outer(
        np.add.outer(*(8 * np.arange(n) for n in shape[:2])), np.arange(shape[2])
    )
    values[:, 4:14, 4:16] += 500 * bright
    return values.astype(np.int16)


def _stored(values, spacing, axes, flips):
    """The array, each axis's step as (x, y, z), and the first voxel's position."""
    steps = np.diag(spacing)[list(axes)][:, ::-1].copy()
    array, origin = values.transpose(axes), np.zeros(3)
    for axis in flips:
        origin += steps[axis] * (array.shape[axis] - 1)
        array, steps[axis] = np.flip(array, axis), -steps[axis]
    return np.ascontiguousarray(array), steps, origin


def _geometry(steps):
    lengths = np.linalg.norm(steps, axis=1)
    directions = steps / lengths[:, None]
    return {
        "ImageOrientationPatient": [*directions[2], *directions[1]],
        "PixelSpacing": [round(length, 4) for length in lengths[1:]],
    }


def _identity(name, tags):
    series, study = (uid.generate_uid(entropy_srcs=[kind, name]) for kind in ("series", "study"))
    return {"SeriesInstanceUID": series, "StudyInstanceUID": study, "Modality": "MR"} | tags


def write_series(folder, values, spacing=SPACING, axes=AXIAL, flips=(), prefix="", **tags):
    """The files' names are in no order, and each slice has a rescale and a window of its own."""
    array, steps, origin = _stored(values, spacing, axes, flips)
    folder.mkdir(parents=True, exist_ok=True)
    paths = [
        folder / f"{prefix}IM{n}.dcm" for n in np.random.default_rng(0).permutation(len(array))
    ]
    for number, (plane, path) in enumerate(zip(array, paths, strict=True)):
        own = _geometry(steps) | _identity(f"{folder}/{prefix}", tags)
        own |= {"ImagePositionPatient": (origin + number * steps[0]).round(4).tolist()}
        own |= {"RescaleIntercept": number, "WindowCenter": 40 * number, "WindowWidth": 300}
        file = dicom(plane - np.int16(number), InstanceNumber=number + 1, RescaleSlope=1, **own)
        file.SOPClassUID = uid.MRImageStorage
        file.save_as(path, enforce_file_format=True)
    return paths


def write_frames(path, values, spacing=SPACING, axes=AXIAL, flips=(), **tags):
    """An enhanced file, with its frames in no order."""
    array, steps, origin = _stored(values, spacing, axes, flips)
    order, geometry = np.random.default_rng(1).permutation(len(array)), _geometry(steps)
    file = dicom(array[order], **_identity(str(path), tags))
    file.SharedFunctionalGroupsSequence = item(
        PlaneOrientationSequence=item(ImageOrientationPatient=geometry["ImageOrientationPatient"]),
        PixelMeasuresSequence=item(PixelSpacing=geometry["PixelSpacing"]),
    )
    places = ((origin + number * steps[0]).round(4).tolist() for number in order)
    file.PerFrameFunctionalGroupsSequence = [
        item(PlanePositionSequence=item(ImagePositionPatient=place))[0] for place in places
    ]
    path.parent.mkdir(parents=True, exist_ok=True)
    file.save_as(path, enforce_file_format=True)
    return path


def write_nifti(path, values, spacing=SPACING, axes=AXIAL, flips=()):
    array, steps, _ = _stored(values, spacing, axes, flips)
    affine = np.eye(4)
    affine[:3, :3] = (steps[::-1] * (-1, -1, 1)).T
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(array.T, affine), path)
    return path


def slide_pixels(colour=PINK, side=1024, seed=0):
    """White glass with tissue in its upper left quarter, striped every 32 pixels."""
    pixels = np.full((side, side, 3), 245, np.uint8)
    tissue = colour + np.random.default_rng(seed).normal(0, 8, (side // 2, side // 2, 3))
    tissue[:, np.arange(side // 2) % 32 < 16] -= 50
    pixels[: side // 2, : side // 2] = tissue.clip(0, 255)
    return pixels


def write_slide(path, pixels, microns=0.5):
    """Aperio's layout with a green label and overview, or for `.tif` a plain pyramid."""
    path.parent.mkdir(parents=True, exist_ok=True)
    usual = {"photometric": "rgb", "metadata": None, "compression": "zlib"}
    tiled = usual | {"tile": (256, 256)}
    with tifffile.TiffWriter(path) as file:
        if path.suffix == ".svs":
            head, green = "Aperio Image Library v12.0.15\r\n", np.full((64, 64, 3), GREEN, np.uint8)
            file.write(pixels, description=f"{head}|MPP = {microns}", **tiled)
            file.write(pixels[::16, ::16], description=head, **usual)
            file.write(pixels[::4, ::4], description=head, **tiled)
            for name in ("label", "macro"):
                file.write(green, description=f"{head}{name} 64x64", subfiletype=1, **usual)
            return path
        resolution = {"resolution": (1e4 / microns,) * 2, "resolutionunit": 3} if microns else {}
        file.write(pixels, **resolution, **tiled)
        file.write(pixels[::4, ::4], subfiletype=1, **tiled)
    return path


def write_dicom_slide(folder, pixels, microns=0.5):
    """Two levels, and a green label."""
    folder.mkdir(parents=True, exist_ok=True)
    green = np.full((256, 256, 3), GREEN, np.uint8)
    for name, level, kind in (
        ("base", pixels, ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]),
        ("small", pixels[::4, ::4], ["DERIVED", "PRIMARY", "VOLUME", "RESAMPLED"]),
        ("label", green, ["ORIGINAL", "PRIMARY", "LABEL", "NONE"]),
    ):
        count = len(level) // 256
        tiles = level.reshape(count, 256, count, 256, 3).swapaxes(1, 2).reshape(-1, 256, 256, 3)
        spacing = [microns / 1000 * len(pixels) / len(level)] * 2
        file = dicom(
            np.ascontiguousarray(tiles if count > 1 else tiles[0]),
            "RGB",
            **_identity(str(folder), {"Modality": "SM"}),
            SOPClassUID=uid.VLWholeSlideMicroscopyImageStorage,
            ImageType=kind,
            NumberOfFrames=len(tiles),
            DimensionOrganizationType="TILED_FULL",
            TotalPixelMatrixColumns=len(level),
            TotalPixelMatrixRows=len(level),
            TotalPixelMatrixFocalPlanes=1,
            SharedFunctionalGroupsSequence=item(PixelMeasuresSequence=item(PixelSpacing=spacing)),
        )
        file.save_as(folder / f"{name}.dcm", enforce_file_format=True)
    return folder / "base.dcm"
