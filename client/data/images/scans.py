"""The slices of a volume or the tiles of a slide, as images that can be opened by number."""

import threading
from dataclasses import dataclass

from cachetools import LRUCache, cached
from PIL import Image

from fedprompt.client.data.dataset import Scan
from fedprompt.client.data.images import dicom, nifti, series
from fedprompt.client.data.images.decoding import Files, decoding
from fedprompt.client.data.images.files import suffix
from fedprompt.client.data.images.volumes import Volume


@dataclass(frozen=True, eq=False)
class ScanImages:
    """An image's name is its number. A volume's greys are scaled over the `chosen` slices."""

    files: Files
    scan: Scan
    chosen: tuple[int, ...]

    def open(self, name: str) -> Image.Image:
        with decoding(self.files.root / self.scan.files[0]):
            if self.scan.kind == "slide":
                return self.files.slide(self.scan.files[0]).tile(int(name))
            return _slices(self)[self.chosen.index(int(name))]

    def volume(self) -> Volume:
        paths = [self.files.root / name for name in self.scan.files]
        if len(paths) > 1:
            return series.open_series(paths)
        if suffix(paths[0].name) in nifti.SUFFIXES:
            return nifti.open_nifti(paths[0])
        return series.open_frames(dicom.read_header(paths[0]))


# Threads that want slices of one volume wait for the first of them.
@cached(LRUCache(4), condition=threading.Condition())
def _slices(images: ScanImages) -> list[Image.Image]:
    return images.volume().slices(images.chosen, images.files.window)
