"""Gathers files into cases. A case has one label, gets one prediction, and weighs as much as any.

Data is listed, checked and split file by file, and `case_finding.py` marks each file's case.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

import numpy as np

from fedprompt.client.data.dataset import Sample
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.images.files import natural_key
from fedprompt.client.data.images.scans import ScanImages
from fedprompt.common.seeding import generator


def gather_cases(files: Iterable[Sample], most_images: int) -> list[Sample]:
    """In the order of their first files. A file that is a plain image and a case stays as it is."""
    members: dict[str, list[Sample]] = defaultdict(list)
    for file in files:
        members[file.case or file.name].append(file)
    return [_case(own, most_images) if own[0].case else own[0] for own in members.values()]


def _case(files: list[Sample], most_images: int) -> Sample:
    first, images = files[0], []
    # One file stands for each plain image, volume or slide.
    scans = list({file.scan or file.name: file for file in files}.values())
    scans.sort(key=lambda file: natural_key(file.scan.files[0] if file.scan else file.name))
    ends = list(accumulate(file.scan.size if file.scan else 1 for file in scans))
    chosen = spread_evenly(ends[-1], most_images)
    for file, start, end in zip(scans, [0, *ends], ends, strict=False):
        own = tuple(number - start for number in chosen if start <= number < end)
        if file.scan:
            assert isinstance(file.source, Files)
            source = ScanImages(file.source, file.scan, own)
            images += [Sample(source, str(number)) for number in own]
        elif own:
            images.append(Sample(file.source, file.name))
    return replace(first, name=first.case, scan=None, images=tuple(images), files=tuple(files))


def spread_evenly(count: int, most: int) -> list[int]:
    """At most `most` numbers below `count`: one at a seeded place in each of as many equal runs.

    Fixed steps could fall into one column of a slide's tiles. No name enters the seed, so a
    volume has the same slices whatever its files are called.
    """
    if count <= most:
        return list(range(count))
    edges = np.arange(most + 1) * count // most
    return list(generator(0, "spread", count, most).integers(edges[:-1], edges[1:]).tolist())


def count_images(files: Sequence[Sample]) -> int:
    """Plain images, slices and tiles of tissue, before any cap."""
    return sum(f.scan.size if f.scan and len(f.scan.files) == 1 else 1 for f in files)


def count_cases(files: Sequence[Sample]) -> int:
    return len({file.case or file.name for file in files})
