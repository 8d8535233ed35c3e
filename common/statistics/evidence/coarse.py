"""What a site can say of its cases without masks, and without any count of one or two patients."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedprompt.common.files.storage import Arrays
from fedprompt.common.statistics.calibration import Calibration
from fedprompt.common.statistics.evidence.assessing import Table
from fedprompt.common.statistics.evidence.cases import Cases
from fedprompt.common.statistics.evidence.questions import (
    POINT,
    RANKS,
    SCORES,
    WHOLE,
    Question,
    Totals,
)
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.tasks.base import Task

# An exact fraction, or an exact number of cases, would give away the counts behind a score.
DECIMALS, _SIZE_STEP = 2, 5
# Of the bins that a calibration asks for. Together they span half a unit of log-odds.
_BINS_IN_ONE = 8


def round_size(size: float) -> int:
    """To the nearest multiple of 5, but never to 0."""
    return max(_SIZE_STEP, _SIZE_STEP * round(size / _SIZE_STEP)) if size else 0


def without_small_classes(table: Table, task: Task, fewest: int) -> Table:
    """Takes classes of fewer patients out of the means over classes, which would give them away."""
    scores, is_large = table.scores.copy(), table.patients[:-1] >= fewest
    by_class = scores[:POINT, :, 0][is_large]
    for name in ("sensitivity", *RANKS) if table.patients[:-1][~is_large].any() else ():
        index = SCORES.index(name)
        own = by_class[:, index : index + (task.balanced_rates if index == 0 else 1)].mean(1)
        own = own[~np.isnan(own)]
        shift = own.mean() - scores[WHOLE, index, 0] if own.size else np.nan
        scores[WHOLE, index] = (scores[WHOLE, index] + shift).clip(0, 1)
    return replace(table, scores=scores)


def round_table(table: Table, fewest: int, flagged: int | None) -> Table:
    """Rounds scores and sizes, and blanks each class that has fewer than `fewest` patients."""
    value, low, high = np.moveaxis(table.scores * 10**DECIMALS, -1, 0)
    scores = np.stack([value.round(), np.floor(low), np.ceil(high)], -1) / 10**DECIMALS
    is_small = np.append(table.patients[:-1] < fewest, False)
    scores[:POINT][is_small[:-1]] = np.nan
    if flagged is not None and is_small[flagged]:
        scores[POINT] = np.nan
    sizes = (np.where(is_small, 0, each) for each in (table.images, table.patients))
    return Table(scores, *(np.array([*map(round_size, each)], float) for each in sizes))


def mean_table(tables: Sequence[Table]) -> Table:
    """The mean of the sites' scores, weighted by their images, with Zou's (MOVER) intervals."""
    images = np.array([table.images for table in tables])
    by_row = np.column_stack([images, images[:, -1]])[..., None]  # (sites, rows, 1)
    value, low, high = np.moveaxis(np.array([table.scores for table in tables]), -1, 0)
    weights = np.where(np.isnan(value), 0, by_row)
    with np.errstate(invalid="ignore"):
        weights = weights / weights.sum(0)

    def weighted(values: Real) -> Real:
        return np.asarray(weights * np.where(weights > 0, values, 0))

    mean = weighted(value).sum(0)
    below, above = (np.linalg.norm(weighted(limit - value), axis=0) for limit in (low, high))
    scores = np.stack([mean, mean - below, mean + above], -1).clip(0, 1)
    return Table(scores, images.sum(0), np.sum([table.patients for table in tables], axis=0))


def coarse_answer(cases: Cases, question: Question, given: Arrays, fewest: int) -> Totals:
    """The part of an answer that a calibration needs. No class may have fewer than `fewest`.

    Scores only move down and distances only up, so the thresholds err on the safe side.
    """
    exact = cases.answer(question, given)
    if question.kind != "histograms":
        return exact
    calibration = question.calibration or Calibration.identity(cases.task)
    found = {name: np.zeros_like(value) for name, value in exact.items()}
    positives = found["histogram"][0, :, 1]
    for row, (bins, patients) in enumerate(cases.positive_bins(calibration, given["edges"])):
        wide = bins - bins % _BINS_IN_ONE
        positives[row] = coarse_histogram(wide, patients, positives.shape[1], fewest)
    size, (bins, patients) = len(exact["distances"]), cases.distance_bins(calibration)
    found["distances"] = coarse_histogram(size - 1 - bins, patients, size, fewest)[::-1]
    return found


def coarse_histogram(bins: np.ndarray, patients: np.ndarray, size: int, fewest: int) -> Real:
    """(size,): images by bin, with neighbours moved down into one bin until it has enough patients.

    `bins` and `patients` are (images,). With fewer than `fewest` patients it is all zeros.
    """
    counts, start, held, seen = np.zeros(size), 0, 0, set()
    closed = None
    for index in np.argsort(bins, kind="stable"):
        start = start if held else bins[index]
        held += 1
        seen.add(patients[index])
        if len(seen) >= fewest:
            counts[start] += held
            closed, held, seen = start, 0, set()
    if closed is not None:
        counts[closed] += held
    return counts
