"""DICOM files and label tables that the tests make."""

import struct
import zlib

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.dataset import Dataset, FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.pixels import pixel_array

from fedprompt.client.data.cases import gather_cases
from fedprompt.client.data.checking import decode_dataset
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.loading import open_dataset
from fedprompt.common.settings.data import DataSettings
from pictures import picture


def dicom(pixels, photometric="MONOCHROME2", bits=None, **tags):
    file = Dataset()
    file.file_meta = FileMetaDataset()
    file.SOPClassUID = uid.SecondaryCaptureImageStorage
    file.set_pixel_data(pixels, photometric, bits or 8 * pixels.itemsize)
    file.update(tags)
    return file


def as_lossless_jpeg(file, predictor=1):
    stored = pixel_array(file, raw=True)
    colours = {"RGB": "RGB", "YBR_FULL": "YCbCr"}.get(file.PhotometricInterpretation)
    frame = imagecodecs.jpeg8_encode(
        stored.view(f"u{stored.itemsize}") & (2**file.BitsStored - 1),
        lossless=True,
        predictor=predictor,
        bitspersample=file.BitsStored,
        colorspace=colours,
        outcolorspace=colours,
    )
    file.PixelData = encapsulate([frame])
    file["PixelData"].VR = "OB"
    file.file_meta.TransferSyntaxUID = uid.JPEGLosslessSV1 if predictor == 1 else uid.JPEGLossless
    return file


def write_dicom(path, *arguments, **tags):
    path.parent.mkdir(parents=True, exist_ok=True)
    dicom(*arguments, **tags).save_as(path, enforce_file_format=True)
    return path


def write_deep_png(path, pixels):
    """48-bit colour, which Pillow cannot write."""
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels)
    header = struct.pack(">IIBBBBB", pixels.shape[1], pixels.shape[0], 16, 2, 0, 0, 0)
    chunks = (b"IHDR" + header, b"IDAT" + zlib.compress(rows), b"IEND")
    framed = ((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))


def item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return [dataset]


def write_images(root, names, seed=0):
    random = np.random.default_rng(seed)
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        picture((120, 120, 120), random, 8).save(root / name, "PNG")


def write_table(root, rows, name="labels.csv"):
    (root / name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return root / name


def read_image(path, window=None):
    """One file as one picture."""
    return Files(path.parent, DataSettings(window=window)).open(path.name)


def read_cases(data, **given):
    """The checked data under a new study's settings, and its cases by name."""
    settings = DataSettings(**{"case": "auto"} | given)
    dataset = decode_dataset(open_dataset(data, (), settings), settings)
    cases = gather_cases(dataset.samples, settings.case_images)
    return dataset, {case.name: case for case in cases}


def seen_of(case):
    return np.array([np.asarray(image.open()) for image in case.images])
