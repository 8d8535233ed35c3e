"""Opens a NIfTI file as a volume."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedprompt.client.data.images.volumes import Volume

SUFFIXES = (".nii", ".nii.gz")
# NIfTI's x runs to the patient's right and its y to the front, and DICOM's the other way.
_TO_DICOM = (-1, -1, 1)

# It would print what it mends in a header.
logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)


def open_nifti(path: Path) -> Volume:
    import nibabel  # It is slow to import.

    # While the file stays open, a compressed one is unpacked once, and not once for each plane.
    try:
        file: Any = nibabel.load(path, mmap=False, keep_file_open=True)
    except nibabel.filebasedimages.ImageFileError as error:
        raise ValueError("it is not a NIfTI volume, or its header is damaged") from error
    columns, rows, planes, *others = [*map(int, file.shape), 1, 1]
    if (count := int(np.prod(others))) != 1:
        raise ValueError(f"it holds {count} volumes, such as time points. Save the one to use")
    if file.get_data_dtype().kind not in "uif":
        raise ValueError("its voxels are colours or complex numbers")

    def read(numbers: Sequence[int]) -> Iterator[NDArray[Any]]:
        for number in numbers:
            try:
                plane = file.dataobj[:, :, number] if file.ndim > 2 else file.dataobj[:]
            except (EOFError, OSError, ValueError) as error:
                raise ValueError("it was cut short or is damaged") from error
            yield np.asarray(plane, np.float32).reshape(columns, rows).T

    return Volume((planes, rows, columns), file.affine[:3, 2::-1].T * _TO_DICOM, read)
