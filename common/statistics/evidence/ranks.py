"""AUROC and average precision, from histograms (..., 2, bins): the other classes', then its own."""

import numpy as np

from fedprompt.common.statistics.calibration import MOST_ODDS
from fedprompt.common.statistics.fixed_point import Real

# The most by which bins may change either score.
TOLERANCE = 0.002
_PARTS = 16


def _from_top(counts: Real) -> Real:
    return np.asarray(counts[..., ::-1].cumsum(-1)[..., ::-1])


def _shares(histogram: Real) -> tuple[Real, Real]:
    shares = histogram / np.maximum(histogram.sum(-1, keepdims=True), 1)
    return shares[..., 0, :], shares[..., 1, :]


def _precisions(histogram: Real) -> Real:
    return _from_top(histogram[..., 1, :]) / np.maximum(_from_top(histogram.sum(-2)), 1)


def scores(histogram: Real) -> Real:
    """(2, ...): AUROC and average precision, and NaN without cases of both kinds."""
    negative, positive = _shares(histogram)
    beaten = negative.cumsum(-1) - negative / 2
    found = [(positive * each).sum(-1) for each in (beaten, _precisions(histogram))]
    return np.where(histogram.sum(-1).min(-1) > 0, found, np.nan)


def influences(histogram: Real) -> tuple[Real, Real]:
    """By how much one more image in each place would change the two scores.

    For AUROC these are the placement values of DeLong, which Obuchowski (1997) sums by patient.
    """
    negative, positive = _shares(histogram)
    auroc, precision = np.nan_to_num(scores(histogram))[..., None]
    sizes = np.maximum(histogram.sum(-1, keepdims=True), 1)
    places = [_from_top(positive) - positive / 2, negative.cumsum(-1) - negative / 2]
    precisions, reached = _precisions(histogram), np.maximum(_from_top(histogram.sum(-2)), 1)
    lowered = -(positive * precisions / reached).cumsum(-1)
    raised = (positive * (1 - precisions) / reached).cumsum(-1)
    raised += (precisions - precision) / sizes[..., 1, :]
    return (np.stack(places, -2) - auroc[..., None]) / sizes, np.stack([lowered, raised], -2)


def roc_curve(histogram: Real, most: int = 80) -> list[list[float]]:
    """One class's false and true positive rates, from (0, 0) to (1, 1), in about `most` points."""
    rates = np.pad([_from_top(each)[::-1] for each in _shares(histogram)], ((0, 0), (1, 0))).T
    _, first = np.unique(np.floor(rates.sum(1) * most / 2 + 1e-9), return_index=True)
    return [*rates[first].round(4).tolist()]


def first_edges(classes: int) -> np.ndarray:
    """(classes, edges): coarse bins of log-odds."""
    # The far ones serve the calibration slope of a model that is much too sure.
    far = np.array([14, 16, 19, 22, 26, 30, 35, 41, 48])
    edges = np.concatenate([-far[::-1], np.arange(-12, 12.1, 0.5), far], dtype=np.float32)
    return np.tile(edges, (classes, 1))


def finer_edges(edges: np.ndarray, histogram: Real) -> np.ndarray | None:
    """Divides just those bins in which the cases' order could matter, or `None` if none is.

    `histogram` is (strata, classes, 2, bins). A row of edges is filled up with ones out of reach.
    """
    negative, positive = _shares(histogram)
    others, own = histogram[..., 0, :], histogram[..., 1, :]
    found, reached = _from_top(own) - own, _from_top(own + others) - own - others
    spread = (found + own) / np.maximum(reached + own, 1) - (found + 1) / (reached + others + 1)
    doubts = positive * np.maximum(negative / 2, spread)
    # The least doubtful bins may stay, while they are within half the tolerance together.
    order = doubts.argsort(-1)
    summed = np.take_along_axis(np.sort(doubts).cumsum(-1), order.argsort(-1), -1)
    is_divided = ((summed > TOLERANCE / 2) & (doubts.sum(-1, keepdims=True) > TOLERANCE)).any(0)
    if not is_divided.any():
        return None
    rows = []
    for row, divided, held in zip(edges, is_divided, histogram[0].sum(1) > 0, strict=True):
        limits = np.clip([-np.inf, *row, np.inf], -MOST_ODDS, MOST_ODDS + 1)
        added = np.linspace(limits[:-1][divided], limits[1:][divided], _PARTS + 1)
        rows.append(np.unique(np.append(row[held[1:]], added).astype(np.float32)))
    longest = max(map(len, rows))
    filled = [np.pad(row, (0, longest - len(row)), constant_values=2 * MOST_ODDS) for row in rows]
    return np.array(filled, np.float32)
