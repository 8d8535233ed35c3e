"""Frozen results on disk, shared by all workers and by later runs."""

import os
import time
import zlib
from contextlib import suppress
from pathlib import Path

import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from fedprompt.common.files.storage import tensor_checksum, write_atomically

# A cache that was full may have been cleared since.
_RETRY_SECONDS = 60


class FrozenCache:
    """Stays near its budget. Any entry may be missing or damaged, and is then computed again."""

    def __init__(self, folder: Path, budget_bytes: int) -> None:
        self.folder = folder
        self.budget = budget_bytes
        self.begin_run()

    def begin_run(self) -> None:
        """From here on, the entries that are not used again may make way."""
        self._opened = time.time()
        self._room = 0
        self._full_until = 0.0
        # Entries are not synced to disk, so a power cut can tear one. Each is checked once.
        self._verified: dict[str, tuple[int, str | None]] = {}

    def has(self, key: str) -> bool:
        return self.budget > 0 and (self.folder / key).exists()

    def get(self, key: str) -> Tensor | None:
        """The value is mapped into memory, so all workers share one copy."""
        if self.budget == 0:
            return None
        path = self.folder / key
        try:
            with safe_open(path, framework="pt") as file:
                value: Tensor = file.get_tensor(key)
                promised = (file.metadata() or {}).get("crc32")
            identity = (path.stat().st_ino, promised)
            if self._verified.get(key) != identity:
                if not _matches(key, value, promised):
                    return None
                os.utime(path)
                self._verified[key] = identity
        except (OSError, RuntimeError, TypeError, SafetensorError):
            return None
        return value

    def put(self, key: str, value: Tensor) -> None:
        """Stores a value, unless the cache is full or cannot be written."""
        if self.budget == 0 or time.monotonic() < self._full_until:
            return
        value = value.contiguous()
        checksum = tensor_checksum({key: value.numpy()}, {})
        content = safetensors.torch.save({key: value}, {"crc32": checksum})
        try:
            if len(content) > self._room:
                self._make_room(len(content))
            if len(content) <= self._room:
                write_atomically(self.folder / key, content, durable=False)
                self._room -= len(content)
                return
        except OSError:
            self._room = 0
        self._full_until = time.monotonic() + _RETRY_SECONDS

    def _make_room(self, needed: int) -> None:
        """Claims a twentieth of the budget at a time, since other workers write here too.

        Only entries that this run has not used make way. Evicting its own would leave a run
        that is larger than the budget without a single hit.
        """
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        entries = []
        for path in self.folder.iterdir():
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime, status.st_size, path))
        wanted = max(needed, self.budget // 20)
        free = self.budget - sum(size for _, size, _ in entries)
        for used, size, path in sorted(entries):
            if free >= wanted or used >= self._opened - 1:
                break
            path.unlink(missing_ok=True)
            free += size
        self._room = min(free, wanted)


def _matches(key: str, value: Tensor, promised: str | None) -> bool:
    """An entry of release 0.2.0 has a checksum of its values alone."""
    values = value.numpy()
    return (
        promised == tensor_checksum({key: values}, {})
        or promised == f"{zlib.crc32(values.data):08x}"
    )
