"""Asks for what clinical scores need, and works them out with their intervals."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import stdtrit

from fedprompt.common.statistics.calibration import Calibration
from fedprompt.common.statistics.evidence import ranks
from fedprompt.common.statistics.evidence.questions import (
    MOST_EDGES,
    POINT,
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
_NO_VARIANCE = 1e-11
_OF_A_CLASS = ("sensitivity", "specificity", "ppv", "npv", "auroc", "average_precision", "coverage")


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
        return {
            "images": int(self.images[-1]),
            "patients": int(self.patients[-1]),
            **_named(whole, names),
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
        return self.tables[0].record(task) | {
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
    strata = range(1 + len(subgroups))
    own = ({name: value[index] for name, value in (totals | moments).items()} for index in strata)
    return Assessment([_table(each, task) for each in own], totals)


def _table(totals: Totals, task: Task) -> Table:
    above, below = np.moveaxis(totals["ratios"], -1, 0)
    values = np.full((len(above), len(SCORES)), np.nan)
    np.divide(above, below, out=values[:, : len(RATIOS)], where=below > 0)
    values[:POINT, len(RATIOS) : -1] = ranks.scores(totals["histogram"]).T
    squares, units = totals["squares"].copy(), totals["units"].copy()
    balanced = values[:POINT, : task.balanced_rates].mean(1)
    # Balanced accuracy, and the means of the two ranking scores.
    for index in (0, len(RATIOS), len(RATIOS) + 1):
        each = balanced if index == 0 else values[:POINT, index]
        if (known := np.flatnonzero(~np.isnan(each))).size:
            values[WHOLE, index] = each[known].mean()
            own, patients = squares[known, index], units[known, index]
            unseen = _unseen_variance(each[known], patients) @ (own < _NO_VARIANCE)
            squares[WHOLE, index] += unseen / len(known) ** 2
            # Welch's degrees of freedom: a mean over classes is as unsure as its rare ones.
            if spread := (own**2 / np.maximum(patients - 1, 1)).sum():
                units[WHOLE, index] = 1 + (own.sum() + unseen) ** 2 / spread
    images, sure, right = totals["reliability"].T
    values[WHOLE, -1] = np.abs(sure - right).sum() / images.sum() if images.any() else np.nan
    values = values.clip(0, 1)
    # The calibration error is biased upwards by chance, so an interval around it would mislead.
    limits = np.full((2, *values.shape), np.nan)
    limits[:, :, :-1] = _interval(values[:, :-1], squares, units)
    return Table(np.stack([values, *limits], -1), totals["images"], totals["patients"])


def _unseen_variance(values: Real, patients: Real) -> Real:
    """The variance of a class whose patients all scored alike, after Agresti and Coull.

    Two right and two wrong cases are added, shared out over the classes.
    """
    added = 2 / len(values)
    share = (values * patients + added) / (patients + 2 * added)
    return np.asarray(share * (1 - share) / (patients + 2 * added))


def _interval(value: Real, squares: Real, units: Real) -> Real:
    """Wilson's 95% interval, for as many independent cases as would give the same variance."""
    units = np.maximum(units, 1)
    freedom = np.maximum(units - 1, 1)
    variance = squares * units / freedom
    # At 0 or 1 the cases show no variance, and each patient counts once.
    varies = (variance > _NO_VARIANCE) & (value * (1 - value) > 1e-9)
    cases = np.where(varies, value * (1 - value) / np.maximum(variance, _NO_VARIANCE), units)
    reach = np.where(varies, stdtrit(freedom, 0.975), 1.96) ** 2 / cases
    half = np.sqrt(reach * value * (1 - value) + reach**2 / 4)
    return np.asarray(((value + reach / 2 + np.array([-half, half])) / (1 + reach)).clip(0, 1))


def _named(row: Real, names: dict[str, str]) -> Record:
    found = {shown: row[SCORES.index(name)].tolist() for name, shown in names.items()}
    values = {name: None if np.isnan(value) else value for name, (value, _, _) in found.items()}
    known = {name: limits for name, (_, *limits) in found.items() if not np.isnan(limits[0])}
    return values | {"intervals": known}
