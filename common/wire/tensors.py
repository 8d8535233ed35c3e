"""A tensor as one of Flower's arrays: a NumPy file, or packed if it is a short Gram matrix."""

import numpy as np
from flwr.app import Array

from fedprompt.common.files import storage
from fedprompt.common.statistics.short_gram import BITS, MODULUS, MOST_EXACT_WIDTH

_PACKED = f"fedprompt.uint{BITS}"
_BYTES, _FURTHER_BITS = divmod(BITS, 8)
_FEWEST_PACKED = MOST_EXACT_WIDTH**2 // 2


def to_array(values: storage.Array) -> Array:
    """Packed, it has every number's low bytes, and then each further bit of all numbers in turn."""
    is_long = values.dtype == np.int64 and values.ndim == 1 and len(values) >= _FEWEST_PACKED
    if not (is_long and values.min() >= 0 and values.max() < MODULUS):
        return Array(np.ascontiguousarray(values))
    octets = values.astype("<u4").view(np.uint8).reshape(-1, 4)
    planes = (np.packbits(octets[:, _BYTES] & (1 << bit)) for bit in range(_FURTHER_BITS))
    data = b"".join(part.tobytes() for part in (octets[:, :_BYTES], *planes))
    return Array("int64", values.shape, _PACKED, data)


def from_array(array: Array) -> storage.Array:
    """Raises `ValueError` for a packed one whose data and shape disagree."""
    if array.stype != _PACKED:
        return array.numpy()
    (count,), data = array.shape, np.frombuffer(array.data, np.uint8)
    if count < 1 or len(data) != _BYTES * count + _FURTHER_BITS * -(-count // 8):
        raise ValueError("a packed tensor has the wrong length")
    octets = np.zeros((count, 4), np.uint8)
    octets[:, :_BYTES] = data[: _BYTES * count].reshape(count, _BYTES)
    for bit, plane in enumerate(data[_BYTES * count :].reshape(_FURTHER_BITS, -1)):
        octets[:, _BYTES] |= np.unpackbits(plane, count=count) << bit
    return octets.view("<u4").ravel().astype(np.int64)
