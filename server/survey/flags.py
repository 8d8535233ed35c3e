"""Finds the sites that differ from the others in a survey, and says how."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np

from fedprompt.common.errors import counted
from fedprompt.common.queries.survey import BRIGHTNESS_BINS, MODALITIES, SIDE_EDGES, SurveyReply

SIDE_NAMES = (
    f"under {SIDE_EDGES[0]}",
    *(f"{low}-{high - 1}" for low, high in pairwise(SIDE_EDGES)),
    f"{SIDE_EDGES[-1]} or more",
)
_LEVELS = 256 // BRIGHTNESS_BINS
BRIGHTNESS_NAMES = tuple(f"{low}-{low + _LEVELS - 1}" for low in range(0, 256, _LEVELS))

# Distances between two distributions of brightness, as shares of the way from black to white.
# Another mix of classes moves it too, so a small one counts only if a negative fits far better.
_FAR, _NOTICEABLE, _MIRROR_FITS = 0.2, 0.08, 1 / 3
# In bins, each twice the side of the one before.
_OTHER_SIZE = 1.5
_OTHER_MODALITY = 0.5
_MANY_SKIPPED = 0.05
# A site raises a small count to its `min_count`, so that so few may be just one.
_FEW_FILES = 5


def find_flags(answers: Mapping[str, SurveyReply], skips_labels: bool) -> dict[str, list[str]]:
    """For each site, a sentence on each thing that is wrong or unlike the others.

    A site is unlike the others unless over half of all sites are like it. So where there is no
    such majority, as with two sites, all are flagged.
    """
    flags = {}
    for site, own in answers.items():
        others = [each for name, each in answers.items() if name != site]
        flags[site] = list(_faults(own, others, skips_labels))
        for compare in (_compare_brightness, _compare_sizes, _compare_kinds, _compare_weights):
            found = [text for each in others if (text := compare(own, each)) is not None]
            differences = Counter(filter(None, found))
            if differences and 2 * differences.total() >= len(found) + 1:
                flags[site].append(differences.most_common(1)[0][0])
    return flags


def _faults(own: SurveyReply, others: Sequence[SurveyReply], skips_labels: bool) -> Iterator[str]:
    counts = [each.labels for each in others if each.labels]
    # A study that skips other labels expects some.
    usual = min((each.unmatched_labels or 0 for each in others), default=0) * skips_labels
    if (own.unmatched_labels or 0) > usual:
        yield (
            f"It has {counted(own.unmatched_labels or 0, 'label')} that no class matches, on "
            f"{counted(own.unmatched_images or 0, 'image')}. Run `fedprompt check` at that site "
            "to see which."
        )
    elif len(counts) > 1 and (own.labels or 0) > min(counts) == max(counts):
        yield f"It has {own.labels} labels, and every other site {counts[0]}. One may be misspelt."
    if own.skipped > max(_FEW_FILES, _MANY_SKIPPED * (own.skipped + own.images)):
        yield (
            f"It skips {counted(own.skipped, 'file')}. Run `fedprompt check` at that site to see "
            "why."
        )
    if own.backbone != "ready" and any(each.backbone == "ready" for each in others):
        yield f"The backbone is {own.backbone} there."


# Each of these says how a site differs from another: "" if it does not, `None` if one cannot tell.


def _compare_brightness(own: SurveyReply, other: SurveyReply) -> str | None:
    if not (any(own.brightness) and any(other.brightness)):
        return None
    mine, theirs = _cumulative(own.brightness), _cumulative(other.brightness)
    distance = abs(mine - theirs).mean()
    mirrored = abs(_cumulative(own.brightness[::-1]) - theirs).mean()
    if distance > _NOTICEABLE and mirrored < _MIRROR_FITS * distance:
        return "Its images look inverted: their brightness is the negative of other sites'."
    how = "darker" if mine.mean() > theirs.mean() else "brighter"
    return f"Its images are much {how} than other sites'." if distance > _FAR else ""


def _compare_sizes(own: SurveyReply, other: SurveyReply) -> str | None:
    if not (any(own.side) and any(other.side)):
        return None
    shift = (_cumulative(other.side) - _cumulative(own.side)).sum()
    how = "larger" if shift > 0 else "smaller"
    return f"Its images are much {how} than other sites'." if abs(shift) > _OTHER_SIZE else ""


def _compare_kinds(own: SurveyReply, other: SurveyReply) -> str | None:
    if not (any(own.modality) and any(other.modality)):
        return None
    if np.minimum(own.modality, other.modality).sum() >= _OTHER_MODALITY * sum(other.modality):
        return ""
    kinds = (MODALITIES[int(np.argmax(each.modality))] for each in (own, other))
    return "Its commonest kind of image is {!r}, where other sites have {!r}.".format(*kinds)


def _compare_weights(own: SurveyReply, other: SurveyReply) -> str | None:
    if own.backbone != "ready" or other.backbone != "ready":
        return None
    is_same = own.fingerprint == other.fingerprint
    return "" if is_same else "Its backbone has the same name as other sites', and other weights."


def _cumulative(shares: Sequence[int]) -> np.ndarray:
    return np.asarray(np.cumsum(shares) / sum(shares))
