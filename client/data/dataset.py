"""A set of labelled images, whatever it was read from."""

import os
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol, TypeVar

from cachetools import LRUCache, cached
from PIL import Image

from fedprompt.common.errors import InputError
from fedprompt.common.wire.messages import Part

PART_NAMES: dict[str, Part] = {
    "train": "train",
    "training": "train",
    "val": "validation",
    "valid": "validation",
    "validation": "validation",
    "test": "test",
    "testing": "test",
}
CACHE_BYTES = 64 * 2**20
_MOST_THREADS = 8
_QUEUED = 256

_Result = TypeVar("_Result")


class UnreadableImageError(InputError):
    def __init__(self, name: object, reason: str) -> None:
        super().__init__(f"Cannot read the image {name}: {reason}.")
        self.reason = reason


class NoImageError(UnreadableImageError):
    """An intact file of another kind, such as a DICOM report."""


class Source(Hashable, Protocol):
    """Opens images by name: a folder of files, or arrays in memory."""

    def open(self, name: str) -> Image.Image:
        """The image in RGB. Raises `UnreadableImageError` if there is none to be had."""


def _no_trait(column: str) -> str:
    return ""


ScanKind = Literal["volume", "slide"]


@dataclass(frozen=True, eq=False)
class Scan:
    """A volume or a slide."""

    kind: ScanKind
    files: tuple[str, ...]  # of a DICOM series, in order of position
    size: int  # how many slices, or tiles of tissue


@dataclass(frozen=True, slots=True)
class Sample:
    """A file or a case, and what is known about it. Its pixels are decoded on demand.

    Most often one plain image is both. `cases.gather_cases` turns the others into cases.
    """

    source: Source
    name: str  # unique within the source, such as a file's relative path
    label: str = ""
    part: Part | None = None  # where the data itself assigns one
    group: str = ""  # the patient or lesion; once the data is checked, copies share one
    site: str = ""
    view: int = 0  # above 0, the encoder takes that augmented view of the image
    augmentation: str = "crop"  # and which kind of view that is
    # With several findings per image: those present, and those not known. `label` spells both out.
    findings: tuple[str, ...] = ()
    unknown: tuple[str, ...] = ()
    # The cell of its row in a table's column of that name, or "". Subgroups are made from these.
    trait: Callable[[str], str] = field(default=_no_trait, compare=False, repr=False)

    # Its label or findings as the data has them, if a study has aliases.
    own_labels: tuple[str, ...] = field(default=(), compare=False, repr=False)
    # A digest of its pixels as the file stores them, once the data has been checked.
    content: bytes = field(default=b"", compare=False, repr=False)
    # The data's own id, if `group` is another: it was joined with a copy's, or got its site.
    renamed_from: str | None = field(default=None, compare=False, repr=False)

    # Of a file: the name of its case unless it is one plain image, and its volume or slide.
    case: str = field(default="", compare=False, repr=False)
    scan: Scan | None = field(default=None, compare=False, repr=False)
    # Whether a table's row names this very file. A slice is then no part of a volume.
    has_own_row: bool = field(default=False, compare=False, repr=False)
    # Of a case that is not one plain image: the images that a model sees, and all its files.
    images: tuple["Sample", ...] = field(default=(), compare=False, repr=False)
    files: tuple["Sample", ...] = field(default=(), compare=False, repr=False)
    # In a cross-validation, the fold that its patient is tested in.
    fold: int = field(default=0, compare=False, repr=False)

    @property
    def listed_id(self) -> str:
        """The patient or lesion as the data names it, or ""."""
        return self.group if self.renamed_from is None else self.renamed_from

    def open(self) -> Image.Image:
        """The image, which may come from the cache and so must not be changed."""
        return _recent(self.source, self.name)

    def decode(self) -> Image.Image:
        """The image as it is now, for a single pass that should not fill the cache."""
        return self.source.open(self.name)


@dataclass(frozen=True, slots=True)
class Skipped:
    file: str
    reason: str
    # A damaged image counts towards `data.max_skipped_share`; a stray text file does not.
    is_fault: bool = True
    is_no_case: bool = False  # not a scan but, say, a mask, which `data.keep_all_images` keeps
    # Of an image that should have been used, its class or findings.
    classes: tuple[str, ...] = ()
    # A volume or a table's row can stand for several files, and for a whole case.
    files: int = 1
    is_case: bool = False

    @classmethod
    def no_case(cls, file: str, reason: str) -> "Skipped":
        return cls(file, reason, is_fault=False, is_no_case=True)


@dataclass(frozen=True)
class Dataset:
    classes: tuple[str, ...]
    samples: list[Sample]
    notes: list[str] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    duplicates: list[list[str]] = field(default_factory=list)  # names with the same pixels
    multi_label: bool = False  # The classes are findings.
    knows_other_findings: bool = True  # Whether a finding that the data never names is absent.
    # A user's folder or table, not a public set: masks and patients' folders are looked for.
    is_export: bool = False
    # What the user must choose before the data can be used, such as a kind of series.
    question: str | None = None

    def classes_of(self, sample: Sample) -> tuple[str, ...]:
        return sample.findings if self.multi_label else (sample.label,)


def images_of(cases: Iterable[Sample]) -> list[Sample]:
    return [image for case in cases for image in case.images or (case,)]


def labelled_images(cases: Iterable[Sample]) -> list[Sample]:
    """Each image of the cases, under its case's label."""
    return [
        replace(case, source=image.source, name=image.name, images=(), files=())
        if case.images
        else case
        for case in cases
        for image in case.images or (case,)
    ]


def files_of(cases: Iterable[Sample]) -> list[Sample]:
    """Each with its case's part, which it may have got after the case was gathered."""
    return [
        file if file.part == case.part else replace(file, part=case.part)
        for case in cases
        for file in case.files or (case,)
    ]


def in_threads(work: Callable[[Sample], _Result], samples: Sequence[Sample]) -> Iterator[_Result]:
    """Results in order. Few are queued at a time, so memory does not grow with their number."""
    with ThreadPoolExecutor(min(os.cpu_count() or 1, _MOST_THREADS)) as pool:
        for start in range(0, len(samples), _QUEUED):
            yield from pool.map(work, samples[start : start + _QUEUED])


def _bytes_held(image: Image.Image) -> int:
    return 4 * image.width * image.height + 1024


@cached(LRUCache(CACHE_BYTES, _bytes_held), lock=threading.Lock())
def _recent(source: Source, name: str) -> Image.Image:
    return source.open(name)
