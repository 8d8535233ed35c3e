"""Finds the masks, outlines and overlays that lie beside the scans."""

from collections import defaultdict
from collections.abc import Sequence

from fedprompt.client.data.dataset import Sample
from fedprompt.client.data.images.files import stem
from fedprompt.client.data.images.summary import ImageSummary
from fedprompt.client.data.paths import PLAIN_WORDS, split_words

_SURE = {"mask", "segmentation", "overlay", "outline", "contour", "groundtruth", "superpixel"}
# These also occur in the names of scans, so they count only beside a scan of the same name.
_LIKELY = {
    *("seg", "segmented", "gt", "ground", "truth", "label", "labelmap", "anno", "annotation"),
    *("annotated", "roi", "masked", "heatmap", "thumb", "thumbnail", "preview"),
    *("annot", "marked", "bbox", "boundary", "gtruth", "msk", "macro", "overview"),
}
_FEWEST_OF_A_KIND = 3
_SURE |= {f"{word}s" for word in _SURE}
_ALL = _SURE | _LIKELY | {f"{word}s" for word in _LIKELY}


def find_by_name(names: Sequence[str]) -> dict[str, str]:
    """Images whose path is another's plus a word such as "mask", each with the reason."""
    marked = _names_with(names, _ALL)
    scans = (
        {_without_mask_words(name): name for name in names if name not in marked} if marked else {}
    )
    twins = ((name, scans.get(_without_mask_words(name))) for name in names if name in marked)
    return {name: _reason(scan) for name, scan in twins if scan}


def find_by_content(seen: Sequence[tuple[Sample, ImageSummary]]) -> dict[str, str]:
    """Masks without such a twin: their path has an unambiguous word, or they have few tones."""
    marked = _names_with([sample.name for sample, _ in seen], _SURE)
    found = {
        sample.name: "it is named as a mask or overlay"
        for sample, _ in seen
        if sample.name in marked and _SURE.isdisjoint(split_words(sample.label))
    }
    found |= _find_flat_groups(seen)
    odd = {s.name for s, summary in seen if summary.is_flat or summary.tone != "plain"}
    scans = {
        (s.label, _folder_and_words(s.name)[1]): s.name
        for s, _ in seen
        if odd and s.name not in odd
    }
    for sample, summary in seen:
        if sample.name in odd and not summary.is_dicom:
            own = _folder_and_words(sample.name)[1]
            # A scan that decodes badly may share its name with one in another folder.
            ends = range(len(own) if summary.is_flat else len(own) - 1, 0, -1)
            starts = (own[:end] for end in ends if not "".join(own[end:]).isdigit())
            if scan := next(filter(None, (scans.get((sample.label, s)) for s in starts)), None):
                found[sample.name] = _reason(scan)
    return found


def _find_flat_groups(seen: Sequence[tuple[Sample, ImageSummary]]) -> dict[str, str]:
    """Images with few tones that share a word in their paths which no ordinary scan has."""
    toned = [sample for sample, summary in seen if not summary.is_flat and summary.tone != "blank"]
    flat = [sample for sample, summary in seen if summary.is_flat and not summary.is_dicom]
    if not flat or 2 * len(toned) < len(flat):
        return {}
    usual, labels = {w for s in toned for w in split_words(s.name)}, {s.label for s in toned}
    kinds = defaultdict(list)
    for sample in flat:
        for word in sorted({*split_words(sample.name)} - usual):
            # A class of line drawings stays one.
            if not word.isdigit() and (sample.label in labels or word in _ALL):
                kinds[word].append(sample.name)
    return {
        name: f"like all images named {word!r}, it has the few tones of a mask"
        for word, names in kinds.items()
        if len(names) >= _FEWEST_OF_A_KIND
        for name in names
    }


def is_mask_name(label: str) -> bool:
    return not _ALL.isdisjoint(split_words(label))


def _names_with(names: Sequence[str], marks: set[str]) -> set[str]:
    """The names with one of `marks`. A word that all names have belongs to the export itself."""
    held = {name: found for name in names if (found := marks.intersection(split_words(name)))}
    common = marks.intersection(*held.values()) if len(held) == len(names) else set()
    return {name for name, found in held.items() if found - common}


def _reason(scan: str) -> str:
    return f"it is a mask or overlay of {scan}"


def _folder_and_words(name: str) -> tuple[str, tuple[str, ...]]:
    folder, _, base = name.rpartition("/")
    return folder, tuple(split_words(stem(base)))


def _without_mask_words(name: str) -> tuple[str, ...]:
    """The words that a mask shares with its scan: `7_mask_2.png` and `7.png` both give 7."""
    folder, own = _folder_and_words(name)
    end = next((n for n, word in enumerate(own) if word in _ALL), 0)
    own = own[:end] if any(word.isdigit() for word in own[:end]) else own
    return tuple(w for w in (*split_words(folder), *own) if w not in _ALL and w not in PLAIN_WORDS)
