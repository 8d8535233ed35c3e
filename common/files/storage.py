"""Stored files: written atomically, stamped with a format version, locked, never pickled."""

import json
import os
import secrets
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from fedprompt.common.errors import DamagedError, InputError, first_line
from fedprompt.common.migrations import Format

# float32, but for sums in 64-bit fixed point.
Array = NDArray[Any]
Arrays = dict[str, Array]
Shapes = dict[str, tuple[int, ...]]

PARTIAL_SUFFIX = ".partial"
DAMAGED = ".damaged-"
_METADATA_KEY = "fedprompt"
_CHECKSUM_PREFIX = "crc32:"


def write_atomically(path: Path, content: bytes, *, durable: bool = True) -> None:
    """A reader sees the old file or the new one. `durable` holds that through a power cut."""
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.write(content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable and os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_private(path: Path, content: bytes) -> None:
    """Creates a file that only its owner can read. It never replaces one."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(content)


def set_aside(path: Path) -> Path:
    """Renames a damaged file. Nothing reads it as the file that it was, and nothing deletes it."""
    return path.rename(path.with_name(f"{path.name}{DAMAGED}{datetime.now(UTC):%Y%m%dT%H%M%S%f}"))


def as_json(content: Mapping[str, Any], kind: Format) -> bytes:
    text = json.dumps({"format": kind.version, **content}, indent=1, allow_nan=False)
    return f"{text}\n".encode()


def write_json(path: Path, content: Mapping[str, Any], kind: Format) -> None:
    write_atomically(path, as_json(content, kind))


def read_json(path: Path, kind: Format) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise _unreadable(path, error) from error
    return without_version(path, content, kind)


def write_tensors(path: Path, arrays: Arrays, header: Mapping[str, Any], kind: Format) -> None:
    """One safetensors file, with `header` and a checksum as JSON in its metadata."""
    contiguous = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    stamped = {"format": kind.version, **header}
    text = json.dumps(stamped | {"checksum": tensor_checksum(contiguous, stamped)})
    write_atomically(path, safetensors.numpy.save(contiguous, {_METADATA_KEY: text}))


def read_tensors(path: Path, kind: Format) -> tuple[Arrays, dict[str, Any]]:
    """Raises `DamagedError` if the file has changed. One of release 0.2.0 has no checksum."""
    try:
        with safe_open(path, framework="np") as file:
            header = json.loads((file.metadata() or {}).get(_METADATA_KEY, "{}"))
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (OSError, TypeError, ValueError, SafetensorError) as error:
        raise _unreadable(path, error) from error
    _require_known_format(path, header, kind)
    # It is also looked for by its value, since the damage may lie in its key.
    if "checksum" in header or str([*header.values()][-1]).startswith(_CHECKSUM_PREFIX):
        promised = header.pop("checksum", None)
        if promised != tensor_checksum(arrays, header):
            raise DamagedError(f"{path} is damaged: it does not match its checksum.")
    return arrays, without_version(path, header, kind)


def tensor_checksum(arrays: Arrays, header: Mapping[str, Any]) -> str:
    """Covers the header and each tensor's name, type, shape and values. It is no signature."""
    layout = [(name, arrays[name].dtype.name, arrays[name].shape) for name in sorted(arrays)]
    crc = zlib.crc32(json.dumps([header, layout]).encode())
    for name in sorted(arrays):
        stored = np.ascontiguousarray(arrays[name], arrays[name].dtype.newbyteorder("<"))
        crc = zlib.crc32(stored.data, crc)
    return f"{_CHECKSUM_PREFIX}{crc:08x}"


def file_checksum(path: Path) -> str:
    """For a file of tensors that a library writes and reads, whose header is not ours."""
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            crc = zlib.crc32(block, crc)
    return f"{_CHECKSUM_PREFIX}{crc:08x}"


def _unreadable(path: Path, error: Exception) -> InputError:
    problem = InputError if isinstance(error, OSError) else DamagedError
    return problem(f"Cannot read {path}: {first_line(error)}.")


def without_version(path: Path, content: Any, kind: Format) -> dict[str, Any]:
    """What was read from `path`, in today's form and without its `format` key."""
    _require_known_format(path, content, kind)
    stored = {key: value for key, value in content.items() if key != "format"}
    return kind.upgrade(stored, int(content["format"]))


def _require_known_format(path: Path, content: object, kind: Format) -> None:
    if not isinstance(content, dict) or "format" not in content:
        raise DamagedError(f"{path} was not written by fedprompt.")
    version = content["format"]
    if not kind.can_read(version):
        raise InputError(
            f"{path} has format {version!r}, and this release reads format {kind.version}. "
            "Upgrade fedprompt to open it."
        )


def shapes_of(arrays: Arrays) -> Shapes:
    return {name: array.shape for name, array in arrays.items()}


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}/{name}": array for name, array in arrays.items()}


def under(prefix: str, arrays: Arrays) -> Arrays:
    """Undoes `prefixed`, leaving out the arrays of other prefixes."""
    start = f"{prefix}/"
    return {name[len(start) :]: array for name, array in arrays.items() if name.startswith(start)}


@contextmanager
def holding(path: Path, if_taken: str) -> Iterator[None]:
    """Holds a lock that ends with the process. Raises `InputError(if_taken)` if it is taken."""
    # It waits briefly, since `is_held` takes the lock for a moment.
    lock = FileLock(path, timeout=0.5)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        raise InputError(if_taken) from error
    except OSError as error:
        raise InputError(f"Cannot write to {path.parent}: {first_line(error)}.") from error
    try:
        yield
    finally:
        lock.release()


def is_held(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        with FileLock(path, timeout=0.2):
            return False
    except Timeout:
        return True
