"""Opens a DICOM series or a multi-frame file as a volume, with its slices in order of position."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydicom import Dataset

from fedprompt.client.data.images import dicom
from fedprompt.client.data.images.dicom import Plane
from fedprompt.client.data.images.volumes import Volume

# In millimetres. Nearer slices lie at one position.
_SAME_POSITION = 0.01
_SAME_DIRECTION = 0.01
_WIDEST_GAP = 1.5
# Frames that state no position are shown as they are stored, which is how axial slices lie.
_AS_STORED = np.array([[0.0, 0, 2], [0, 1, 0], [1, 0, 0]])


def is_stack(planes: Sequence[Plane]) -> bool:
    """Whether they lie at several positions. Radiographs and the frames of a film do not."""
    return bool(np.ptp([plane.position for plane in planes], axis=0).max() > _SAME_POSITION)


def order_slices(planes: Sequence[Plane]) -> list[int]:
    """Their indices in order of position. Raises `ValueError` unless they make one whole volume."""
    if len(sizes := {f"{p.shape[1]} x {p.shape[0]}" for p in planes}) > 1:
        raise ValueError(f"its slices have mixed sizes, {' and '.join(sorted(sizes)[:3])} pixels")
    if np.ptp([plane.spacing for plane in planes], axis=0).max() > _SAME_POSITION:
        raise ValueError("its slices have mixed sizes of pixels")
    if np.ptp([plane.directions for plane in planes], axis=0).max() > _SAME_DIRECTION:
        raise ValueError("its slices have mixed orientations")
    heights = np.array([plane.position for plane in planes]) @ _normal(planes[0])
    order = heights.argsort(kind="stable")
    gaps = np.diff(heights[order])
    if gaps.min() < _SAME_POSITION:
        raise ValueError("it has several images at one position, such as echoes or time points")
    is_wide = gaps > _WIDEST_GAP * np.sort(gaps)[(len(gaps) - 1) // 2]
    # A head CT changes its spacing part of the way, and numbers its slices on without a jump.
    if len({planes[b].number - planes[a].number for a, b in pairwise(order)}) == 1:
        like_next = np.isclose(gaps[1:], gaps[:-1], rtol=0.1)
        is_wide &= ~(np.append(like_next, False) | np.append(False, like_next))
    if is_wide.any():
        below, above = heights[order][is_wide.argmax() :][:2]
        raise ValueError(f"a slice is missing between the positions {below:g} and {above:g} mm")
    return list(order.tolist())


def open_series(paths: Sequence[Path]) -> Volume:
    """`paths` are in order of position."""
    ends = [dicom.read_header(path) for path in (paths[0], paths[-1])]
    first, last = (dicom.plane_of(file, 0) for file in ends)
    if first is None or last is None:
        raise ValueError("its slices state no position")

    def read(numbers: Sequence[int]) -> Iterator[NDArray[Any]]:
        for path in (paths[number] for number in numbers):
            yield from dicom.read_frames(dicom.read_header(path), [0])

    return _volume(ends[0], len(paths), _steps(first, last, len(paths)), read)


def open_frames(file: Dataset) -> Volume:
    count = int(file.NumberOfFrames)
    planes = [plane for frame in range(count) if (plane := dicom.plane_of(file, frame))]
    order, steps = list(range(count)), _AS_STORED
    if len(planes) == count and is_stack(planes):
        order = order_slices(planes)
        steps = _steps(planes[order[0]], planes[order[-1]], count)
    return _volume(
        file, count, steps, lambda some: dicom.read_frames(file, [order[n] for n in some])
    )


def _volume(file: Dataset, count: int, steps: NDArray[np.float64], read: Any) -> Volume:
    shape = (count, file.Rows, file.Columns)
    return Volume(shape, steps, read, dicom.is_negative(file), dicom.is_colour(file))


def _normal(plane: Plane) -> NDArray[np.float64]:
    return np.asarray(np.cross(plane.directions[:3], plane.directions[3:]), float)


def _steps(first: Plane, last: Plane, count: int) -> NDArray[np.float64]:
    through = np.subtract(last.position, first.position) / (count - 1)
    across, down = np.reshape(first.directions, (2, 3))
    return np.array([through, down * first.spacing[0], across * first.spacing[1]])
