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


def find_flags(answers: Mapping[str, SurveyReply]) -> dict[str, list[str]]:
    """For each site, a sentence on each thing that is wrong or unlike the others."""
    flags = {}
    for site, own in answers.items():
        # With three sites or more, the median of all is that of the usual ones.
        peers = [each for name, each in answers.items() if name != site or len(answers) > 2]
        others = [each for name, each in answers.items() if name != site]
        flags[site] = [*_of_labels(own, others), *(_of_images(own, peers) if peers else ())]
        flags[site] += _of_backbone(own, others)
    return flags


def _of_labels(own: SurveyReply, others: Sequence[SurveyReply]) -> Iterator[str]:
    counts = [each.labels for each in others if each.labels]
    if own.unmatched_labels:
        yield (
            f"It has {counted(own.unmatched_labels, 'label')} that no class matches, on "
            f"{counted(own.unmatched_images or 0, 'image')}. `fedprompt check` names them there."
        )
    elif (
        own.has_classes is None
        and len(counts) > 1
        and (own.labels or 0) > min(counts) == max(counts)
    ):
        yield f"It has {own.labels} labels, and every other site {counts[0]}. One may be misspelt."
    if own.skipped > _MANY_SKIPPED * (own.skipped + own.images):
        yield f"It skips {counted(own.skipped, 'file')}. `fedprompt check` says why there."


def _of_images(own: SurveyReply, peers: Sequence[SurveyReply]) -> Iterator[str]:
    usual, mine = _median([each.brightness for each in peers]), _cumulative(own.brightness)
    distance = abs(mine - usual).mean()
    mirrored = abs(_cumulative(own.brightness[::-1]) - usual).mean()
    if distance > _NOTICEABLE and mirrored < _MIRROR_FITS * distance:
        yield "Its images look inverted: their brightness is the negative of the other sites'."
    elif distance > _FAR:
        how = "darker" if mine.mean() > usual.mean() else "brighter"
        yield f"Its images are much {how} than the other sites'."
    shift = (_median([each.side for each in peers]) - _cumulative(own.side)).sum()
    if abs(shift) > _OTHER_SIZE:
        yield f"Its images are much {'larger' if shift > 0 else 'smaller'} than the other sites'."
    shares = np.median([each.modality for each in peers], axis=0)
    if shares.any() and np.minimum(shares, own.modality).sum() < _OTHER_MODALITY * shares.sum():
        kinds = (MODALITIES[int(np.argmax(each))] for each in (own.modality, shares))
        yield "Its commonest kind of image is {!r}, and the other sites' is {!r}.".format(*kinds)


def _of_backbone(own: SurveyReply, others: Sequence[SurveyReply]) -> Iterator[str]:
    ready = Counter(each.fingerprint for each in others if each.backbone == "ready")
    if own.backbone != "ready" and ready:
        yield f"The backbone is {own.backbone} there."
    # Its own vote counts too, but of two sites that differ both are flagged.
    elif ready and max(ready.values()) > ready[own.fingerprint] + (len(others) > 1):
        yield "Its backbone has the same name as the other sites', and other weights."


def _cumulative(shares: Sequence[int]) -> np.ndarray:
    """Not a number where a site has told of no bin, so that it is flagged for nothing."""
    return np.cumsum(shares) / sum(shares) if any(shares) else np.full(len(shares), np.nan)


def _median(distributions: Sequence[Sequence[int]]) -> np.ndarray:
    told = [each for each in distributions if any(each)] or distributions
    return np.asarray(np.median([_cumulative(each) for each in told], axis=0))
