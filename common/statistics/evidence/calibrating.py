"""Fits a `Calibration` to validation cases, of which it sees only sums."""

import math
from collections.abc import Sequence
from itertools import compress

import numpy as np
from scipy.special import logit

from fedprompt.common.errors import listing
from fedprompt.common.statistics.calibration import (
    MOST_ODDS,
    Calibration,
    OodDetector,
    OperatingPoint,
)
from fedprompt.common.statistics.evidence.questions import (
    DISTANCE_EDGES,
    PRIOR_WEIGHTS,
    TEMPERATURES,
    Ask,
    Question,
    Totals,
)
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.tasks.base import Task

COVERAGE = 0.9
FEWEST_IMAGES = 10
_INLIER_SHARE = 0.98
# A class whose own quantile would have to be higher than this counts as rare.
_HIGHEST_LEVEL = 0.97
_EDGES = np.arange(-16, 16.01, 1 / 16)
# A Gaussian with more directions than this for its images would overfit them.
_IMAGES_A_DIRECTION, _MOST_DIRECTIONS = 25, 16


def calibrate(
    ask: Ask,
    counts: Totals,
    task: Task,
    sites: int,
    has_features: bool,
    flag: tuple[int, float] | None,
    train_counts: Sequence[int] | None = None,
) -> Calibration:
    """`counts` answers the question `cases`. `flag` is a class and the sensitivity for it.

    With each class's `train_counts`, no label is clearly commoner than the most probable class.
    """
    classes, images = task.classes, counts["images"][-1]
    prior = (counts["images"][:-1] + 1) / (counts["known"] + 1 / task.chance)
    notes: list[str] = []
    if train_counts and task.name == "single-label":
        seen, prior = prior, _level_reversed_shares(prior, np.array(train_counts))
        if levelled := list(compress(classes, ~np.isclose(seen, prior))):
            notes.append(
                "The validation and the training images disagree on which of these classes is "
                "more common. So the calibration treats them as equally common: "
                f"{listing(levelled)}."
            )
    given = {"log_prior": task.logits_for(prior).astype(np.float32)}
    true, any_class = ask(Question(kind="losses"), given)["losses"]
    # Platt's label smoothing. Without it, cases that are all right would make the model certain.
    losses = true + (any_class - true) / (images + 2)
    temperature, weight = np.unravel_index(losses.round(6).argmin(), losses.shape)
    gram = ask(Question(kind="signals"), {})["signals"] if has_features else np.zeros((1, 1))
    detector = _fit_detector(gram) if gram[0, 0] >= FEWEST_IMAGES else None
    first = Calibration(
        task=task.name,
        temperature=TEMPERATURES[temperature],
        offsets=(PRIOR_WEIGHTS[weight] * given["log_prior"]).tolist(),
        familiarity=detector,
    )
    # Counted from each class's prior, so that rare classes' bins can be added up.
    edges = (_EDGES + logit(prior)[:, None]).astype(np.float32)
    totals = ask(Question(kind="histograms", calibration=first), {"edges": edges})
    own = totals["histogram"][0, :, 1]
    lows = np.pad(edges, ((0, 0), (1, 0)), constant_values=-MOST_ODDS).astype(float)
    bins = _candidate_bins(own, counts["patients"], sites, classes, notes)
    point = None
    if flag and own[flag[0]].any():
        # One more than were seen, so that new patients get the sensitivity on average.
        share = min(1, flag[1] * (1 + 1 / counts["patients"][flag[0]]))
        odds = lows[flag[0], _lowest_bin(own[flag[0]], share)]
        point = OperatingPoint(index=flag[0], sensitivity=flag[1], log_odds=odds)
    if flag and (patients := counts["patients"][flag[0]]) * (1 - flag[1]) < 1:
        outcome = "is uncertain" if point else "cannot be chosen"
        notes.append(
            f"The operating point {outcome}: only {patients:.0f} validation patients have "
            f"{classes[flag[0]]}."
        )
    if not has_features:
        notes.append(
            "The model cannot warn of out-of-distribution images, which are unlike the study's. "
            "That needs sums of features, and not every site gave them. To add the warning at a "
            "site: fedprompt calibrate MODEL DATA --out FILE"
        )
    elif detector is None:
        notes.append(
            "The model cannot warn of out-of-distribution images, since the sites have too few "
            "validation patients."
        )
    beyond = len(DISTANCE_EDGES) - _lowest_bin(totals["distances"][::-1], _INLIER_SHARE)
    # New images lie further from a Gaussian than those that it was fitted to.
    distance = DISTANCE_EDGES[min(beyond, len(DISTANCE_EDGES) - 1)] + 2 / max(1, gram[0, 0]) ** 0.5
    return Calibration(
        task=task.name,
        temperature=first.temperature,
        offsets=first.offsets,
        candidate_log_odds=lows[np.arange(len(classes)), bins].tolist(),
        operating_point=point,
        familiarity=detector and detector.model_copy(update={"log_distance": distance}),
        images=int(images),
        notes=tuple(notes),
    )


def _level_reversed_shares(shares: Real, train_counts: np.ndarray) -> Real:
    """(classes,): where a class that is commoner in training has less, both get their mean.

    The label leaves the shares out, so it would favour that class. Commoner is by over half, or by
    over two standard errors.
    """
    more, fewer = train_counts[:, None], train_counts[None]
    is_commoner = more - fewer > np.minimum(fewer / 2, 2 * np.sqrt(np.abs(more + fewer)))
    shares, groups = shares.copy(), np.arange(len(shares))
    while (gaps := (shares[None] - shares[:, None]) * is_commoner).max() > 0:
        pair = groups[[*np.unravel_index(gaps.argmax(), gaps.shape)]]
        is_merged = np.isin(groups, pair)
        shares[is_merged], groups[is_merged] = shares[is_merged].mean(), pair[0]
    return shares


def _lowest_bin(counts: Real, share: float) -> int:
    """The highest bin from which on that share of the cases lies."""
    from_top = counts[::-1].cumsum()[::-1]
    return int(np.flatnonzero(from_top >= share * from_top[0] - 1e-9)[-1])


def _candidate_bins(
    own: Real, patients: Real, sites: int, classes: Sequence[str], notes: list[str]
) -> list[int]:
    """The conformal quantile of Lu et al. (2023), for N patients at K sites."""

    def level(count: float, holders: int = sites) -> float:
        return math.ceil((count + holders) * COVERAGE - 1e-9) / count if count else math.inf

    is_rare = np.array([level(count) > _HIGHEST_LEVEL for count in patients])
    rare = [name for name, is_own in zip(classes, is_rare, strict=True) if is_own]
    count, shared = patients[is_rare].sum(), 0
    if level(count, 1) <= 1:
        chosen = level(count) if level(count) <= _HIGHEST_LEVEL else level(count, 1)
        shared = _lowest_bin(own[is_rare].sum(0), chosen)
        if len(rare) > 1:
            notes.append(
                "These classes have too few validation patients for a threshold of their own: "
                f"{listing(rare)}. On average over these classes, the true class is among the "
                "candidates 9 times in 10. For any one of them, it may be so less often."
            )
    elif rare:
        notes.append(
            "These classes have too few validation patients to be ruled out, so they are always "
            f"among the candidates: {listing(rare)}."
        )
    return [
        shared if is_rare[index] else _lowest_bin(own[index], level(patients[index]))
        for index in range(len(classes))
    ]


def _fit_detector(sums: Real) -> OodDetector:
    """From the Gram matrix of the projections, which have a 1 put before them."""
    images, mean = sums[0, 0], sums[0, 1:] / sums[0, 0]
    covariance = sums[1:, 1:] / images - np.outer(mean, mean)
    deviation = np.sqrt(np.maximum(covariance.diagonal(), 1e-12))
    variances, directions = np.linalg.eigh(covariance / np.outer(deviation, deviation))
    kept = int(min(images // _IMAGES_A_DIRECTION, _MOST_DIRECTIONS, len(mean) - 1))
    variances, directions = np.maximum(variances[::-1], 1e-3), directions.T[::-1]
    return OodDetector(
        mean=mean.tolist(),
        deviation=deviation.tolist(),
        directions=directions[:kept].round(5).tolist(),
        variances=(*variances[:kept], variances[kept:].mean()),
    )
