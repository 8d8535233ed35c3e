"""Asks for what clinical scores need, and works them out with their intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import expit

from fedprompt.common.statistics.calibration import MOST_ODDS, Calibration
from fedprompt.common.statistics.evidence import ranks
from fedprompt.common.statistics.evidence.intervals import (
    mean_interval,
    rank_interval,
    ratio_interval,
)
from fedprompt.common.statistics.evidence.questions import (
    MOST_EDGES,
    POINT,
    RANKS,
    RATIOS,
    SCORES,
    WHOLE,
    Ask,
    Question,
    Totals,
)
from fedprompt.common.statistics.evidence.subgroups import Subgroup
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.tasks.base import Task

Record = dict[str, Any]
# Cases that are still in one bin after so many divisions have the same score.
_MOST_DIVISIONS = 5
_MOST_BINS = 4_000_000
_MOST_NEWTON_STEPS = 50
_OF_A_CLASS = (*RATIOS[:4], *RANKS, "coverage", "ece")


@dataclass(frozen=True)
class Table:
    """The scores of one set of cases."""

    scores: Real  # (rows, SCORES, 3): a score and its interval, or NaN
    # By class, and then in all.
    images: Real
    patients: Real

    def record(self, task: Task, every_class: bool = True) -> Record:
        """As it is stored. A score that nothing bears on is `None`."""
        whole, classes = self.scores[WHOLE].copy(), task.classes
        whole[SCORES.index("brier")] *= task.brier_scale
        whole[SCORES.index("candidates")] *= len(classes)
        names = {"sensitivity": "balanced_accuracy"} | {name: name for name in SCORES[4:]}
        by_class = {
            name: {"images": int(self.images[index]), "patients": int(self.patients[index])}
            | _named(self.scores[index], {name: name for name in _OF_A_CLASS})
            for index, name in enumerate(classes)
            if every_class or self.images[index]
        }
        point = _named(self.scores[POINT], {name: name for name in SCORES[:4]})
        errors = [row["ece"] for row in by_class.values() if row["ece"] is not None]
        return {
            "images": int(self.images[-1]),
            "patients": int(self.patients[-1]),
            **_named(whole, names),
            "worst_class_ece": max(errors, default=None),
            "per_class": by_class,
            "operating_point": point if point["intervals"] else None,
        }


@dataclass(frozen=True)
class Assessment:
    # The table of all cases, and then one for each subgroup.
    tables: list[Table]
    totals: Totals

    def record(self, task: Task, subgroups: Sequence[Subgroup]) -> Record:
        histogram, withheld = self.totals["histogram"][0], self.totals["withheld"][1:]
        found = self.tables[0].record(task)
        sums = zip(self.totals["risks"][0], histogram, self.totals["log_odds"], strict=True)
        for row, own in zip(found["per_class"].values(), sums, strict=True):
            row |= _class_calibration(*own)
        return found | {
            "subgroups": {
                group.name: table.record(task, False) | {"withheld_by": int(sites)}
                for group, table, sites in zip(subgroups, self.tables[1:], withheld, strict=True)
            },
            "roc": {
                name: ranks.roc_curve(own)
                for name, own in zip(task.classes, histogram, strict=True)
                if own.sum(1).all()
            },
            "reliability": [
                {"images": int(images), "confidence": sure / images, "accuracy": right / images}
                for images, sure, right in self.totals["reliability"][0].tolist()
                if images
            ],
        }


def assess(
    ask: Ask, task: Task, calibration: Calibration | None, subgroups: Sequence[Subgroup] = ()
) -> Assessment:
    """Scores all cases and each subgroup. Bins are divided until they no longer blur the ranks."""
    question = Question(kind="histograms", calibration=calibration, subgroups=tuple(subgroups))
    edges = ranks.first_edges(len(task.classes))
    totals = ask(question, {"edges": edges})
    for _ in range(_MOST_DIVISIONS):
        finer = ranks.finer_edges(edges, totals["histogram"])
        if finer is None or finer.shape[1] > MOST_EDGES:
            break
        if 2 * finer.size * (1 + len(subgroups)) > _MOST_BINS:
            break
        edges, totals = finer, ask(question, {"edges": finer})
    pooled = {name: totals[name].astype(np.float32) for name in ("histogram", "ratios")}
    moments = ask(question.model_copy(update={"kind": "moments"}), pooled | {"edges": edges})
    totals |= moments
    by_stratum = {name: totals[name] for name in totals.keys() - {"distances", "log_odds"}}
    strata = range(1 + len(subgroups))
    own = ({name: value[index] for name, value in by_stratum.items()} for index in strata)
    return Assessment([_table(each, task) for each in own], totals)


def _table(totals: Totals, task: Task) -> Table:
    above, below = np.moveaxis(totals["ratios"], -1, 0)
    values = np.full((len(above), len(SCORES)), np.nan)
    np.divide(above, below, out=values[:, : len(RATIOS)], where=below > 0)
    values[:POINT, len(RATIOS) : -1] = ranks.scores(totals["histogram"]).T
    values[:POINT, -1] = _calibration_error(totals["risks"])
    values[WHOLE, -1] = _calibration_error(totals["reliability"])
    values, squares, units = values.clip(0, 1), totals["squares"], totals["units"].copy()
    auroc, precision = map(SCORES.index, RANKS)
    # Few patients without a class leave its AUROC as unsure as few with it.
    units[:, auroc] = np.minimum(units[:, auroc], units[:, SCORES.index("specificity")])
    # The calibration error is biased upwards by chance, so an interval around it would mislead.
    limits = np.full((2, *values.shape), np.nan)
    for interval, columns in ((ratio_interval, range(auroc)), (rank_interval, (auroc, precision))):
        limits[:, :, columns] = interval(*(each[:, columns] for each in (values, squares, units)))
    # Balanced accuracy, and the means of the two ranking scores.
    for averaged in ([*range(task.balanced_rates)], [auroc], [precision]):
        index, is_known = averaged[0], ~np.isnan(values[:POINT, averaged]).any(1)
        if count := is_known.sum():
            own = [each[:POINT, averaged][is_known].ravel() for each in (values, squares, units)]
            # One class's cases are the others' controls, so two classes have the same AUROC.
            inflation = count / max(count - 1, 1) if index == auroc else 1
            values[WHOLE, index] = own[0].mean()
            limits[:, WHOLE, index] = mean_interval(
                own[0], own[1], own[2], squares[WHOLE, index], inflation
            )
    return Table(np.stack([values, *limits], -1), totals["images"], totals["patients"])


def _calibration_error(bins: Real) -> Real:
    """(...) from (..., bins, 3): each bin's images, their summed probability, and the events."""
    images, stated, observed = np.moveaxis(bins, -1, 0)
    gap = np.abs(stated - observed).sum(-1)
    return np.where(images.any(-1), gap / np.maximum(images.sum(-1), 1), np.nan)


def _class_calibration(risks: Real, histogram: Real, log_odds: Real) -> Record:
    """How one class's probabilities compare with how often it occurs."""
    _, expected, observed = risks.sum(0).tolist()
    return {
        "expected": expected,
        "observed_over_expected": observed / expected if expected > 1e-6 else None,
        "calibration_slope": _fit_calibration_slope(
            histogram, MOST_ODDS * (2 * log_odds - histogram)
        ),
        "risk_bins": [
            {"images": int(images), "risk": stated / images, "observed": events / images}
            for images, stated, events in risks.tolist()
            if images
        ],
    }


def _fit_calibration_slope(histogram: Real, log_odds: Real) -> float | None:
    """The logistic regression of the truth on the log-odds, with a bin's cases at their mean.

    Both are (2, bins): the cases by truth, and their summed log-odds. There is no slope unless the
    cases with and without the class overlap.
    """
    truth, bins = np.nonzero(histogram)
    without, having = bins[truth == 0], bins[truth == 1]
    if not (len(without) and len(having)):
        return None
    if having.min() >= without.max() or without.min() >= having.max():
        return None
    counts = histogram[truth, bins]
    means = log_odds[truth, bins] / counts
    design = np.column_stack([np.ones(len(means)), means - np.average(means, weights=counts)])

    def loss(line: Real) -> float:
        return float(counts @ np.logaddexp(0, (1 - 2 * truth) * (design @ line)))

    line = np.zeros(2)
    for _ in range(_MOST_NEWTON_STEPS):
        fitted = expit(design @ line)
        curvature = design.T * (counts * fitted * (1 - fitted)) @ design
        step = np.linalg.lstsq(curvature, design.T @ (counts * (truth - fitted)))[0]
        if (np.abs(step) < 1e-6 * (1 + np.abs(line))).all():
            return float(line[1])
        line = min((line + step / 2**halvings for halvings in range(8)), key=loss)
    return None


def _named(row: Real, names: dict[str, str]) -> Record:
    found = {shown: row[SCORES.index(name)].tolist() for name, shown in names.items()}
    values = {name: None if np.isnan(value) else value for name, (value, _, _) in found.items()}
    known = {name: limits for name, (_, *limits) in found.items() if not np.isnan(limits[0])}
    return values | {"intervals": known}
