"""A model's outputs on one site's labelled images, and the answer to each question on them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedprompt.common.files.storage import Arrays
from fedprompt.common.statistics.calibration import MOST_ODDS, Calibration
from fedprompt.common.statistics.evidence import ranks
from fedprompt.common.statistics.evidence.questions import (
    CONFIDENCE_BINS,
    DISTANCE_EDGES,
    POINT,
    PRIOR_WEIGHTS,
    TEMPERATURES,
    WHOLE,
    Question,
    Totals,
)
from fedprompt.common.statistics.evidence.subgroups import Subgroup, Trait
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.tasks.base import Mask, Targets, Task

Indices = NDArray[np.int64]
Pair = tuple[Indices, Indices]
# One mislabelled image must not set the temperature.
_MOST_LOSS = 15.0


@dataclass(frozen=True)
class Cases:
    task: Task
    logits: Real  # (images, classes)
    projections: Real  # (images, PROJECTIONS), of the frozen features
    targets: Targets
    patients: Indices  # (images,)
    traits: Sequence[Trait]
    # A subgroup of fewer patients is withheld.
    fewest: int = 0
    # The only subgroups that are answered for, or `None` for any.
    reported: Sequence[Subgroup] | None = None

    def answer(self, question: Question, given: Arrays) -> Totals:
        """`given` has the question's `asked_shapes`, and the answer its `sent_shapes`."""
        if question.kind == "cases":
            known, patients = self._known.sum(0).astype(float), self._patient_counts()[:-1]
            counts = {"images": self._image_counts(), "known": known, "patients": patients}
            is_given = np.any(self._members(question.subgroups)[0], axis=1)
            return counts | {"subgroups": is_given.astype(float)}
        if question.kind == "losses":
            return {"losses": self._losses(given["log_prior"])}
        if question.kind == "signals":
            own = np.column_stack([np.ones(len(self.projections)), self.projections])
            return {"signals": own.T @ own}
        calibration = question.calibration or Calibration.identity(self.task)
        members, withheld = self._members(question.subgroups)
        strata = [self, *map(self.only, members)]
        if question.kind == "moments":
            pooled = zip(strata, given["histogram"], given["ratios"], strict=True)
            found = [own._moments(calibration, given["edges"], *rest) for own, *rest in pooled]
            squares, units = np.swapaxes(found, 0, 1)
            log_odds = (calibration.log_odds(self.logits) / MOST_ODDS + 1) / 2
            return {
                "squares": squares,
                "units": units,
                "risks": np.array([own._risks(calibration) for own in strata]),
                "log_odds": self._histogram(calibration, given["edges"], log_odds),
            }
        tallies = [own._tally(calibration, given["edges"]) for own in strata]
        places = self.distance_bins(calibration)[0]
        return {
            **{name: np.array([each[name] for each in tallies]) for name in tallies[0]},
            "withheld": np.append(0.0, withheld),
            "distances": np.bincount(places, minlength=len(DISTANCE_EDGES) + 1) + 0.0,
        }

    def positive_bins(self, calibration: Calibration, edges: np.ndarray) -> Iterator[Pair]:
        """For each class, the bin and the patient of each of its images."""
        for bins, is_own in zip(self._bins(calibration, edges).T, self._truth.T, strict=True):
            yield bins[is_own], self.patients[is_own]

    def distance_bins(self, calibration: Calibration) -> Pair:
        """The same for the distance that makes an image unfamiliar."""
        if not (detector := calibration.familiarity):
            return self.patients[:0], self.patients[:0]
        distances = detector.log_distances(self.projections)
        return np.searchsorted(DISTANCE_EDGES, distances, side="right"), self.patients

    def only(self, chosen: Mask) -> "Cases":
        """The cases where (images,) `chosen` is true, without their traits."""
        arrays = ("logits", "projections", "targets", "patients")
        return replace(self, **{name: getattr(self, name)[chosen] for name in arrays}, traits=())

    @property
    def _truth(self) -> Mask:
        return self.task.positives(self.targets)

    @property
    def _known(self) -> Mask:
        return self.task.known(self.targets)

    def _image_counts(self) -> Real:
        return np.append(self._truth.sum(0), len(self.targets)).astype(float)

    def _by_patient(self, values: np.ndarray) -> Real:
        names, numbers = np.unique(self.patients, return_inverse=True)
        sums = np.zeros((len(names), *values.shape[1:]))
        np.add.at(sums, numbers, values)
        return sums

    def _patient_counts(self) -> Real:
        """By class, and then in all."""
        has = self._by_patient(self._truth) > 0
        return np.append(has.sum(0), len(has)).astype(float)

    def _members(self, asked: Sequence[Subgroup]) -> tuple[Mask, Mask]:
        """(subgroups, images), with no members where one is withheld; and whether each is.

        A small group would follow from the whole and the others, so others go with it. That is
        settled over all groups that could be asked for, or two questions would add up to it.
        """
        known = list(asked if self.reported is None else self.reported) if asked else []
        members = np.array([[group.holds(t) for t in self.traits] for group in known], bool)
        members = members.reshape(len(known), len(self.targets))
        sent = members.copy()

        def size(chosen: Any) -> int:
            return len(np.unique(self.patients[chosen]))

        for column in {group.column for group in known}:
            own = [index for index, group in enumerate(known) if group.column == column]
            for index in sorted(own, key=lambda index: size(members[index])):
                if size(members[index]) < self.fewest or 0 < size(~sent[own].any(0)) < self.fewest:
                    sent[index] = False
        if self.reported is None:
            return sent, (members != sent).any(1)
        # A group of nobody, one of a few and one that is not reported all look the same.
        rows = {group.key: row for group, row in zip(known, sent, strict=True)}
        chosen = np.zeros((len(asked), len(self.targets)), bool)
        for row, group in zip(chosen, asked, strict=True):
            row[:] = rows.get(group.key, False)
        return chosen, np.asarray(~chosen.any(1))

    def _losses(self, log_prior: np.ndarray) -> Real:
        """(2, temperatures, prior weights), as `Task.calibration_losses` gives them."""
        offsets = np.multiply.outer(PRIOR_WEIGHTS, log_prior)[:, None]
        scaled = (self.logits / temperature + offsets for temperature in TEMPERATURES)
        losses = [self.task.calibration_losses(each, self.targets, _MOST_LOSS) for each in scaled]
        return np.stack(losses, axis=1)

    def _bins(self, calibration: Calibration, edges: np.ndarray) -> Indices:
        """(images, classes)"""
        pairs = zip(edges, calibration.log_odds(self.logits).T, strict=True)
        return np.array([np.searchsorted(own, odds, side="right") for own, odds in pairs]).T

    def _ratios(self, calibration: Calibration) -> Iterator[tuple[Real, Real]]:
        """For each of `RATIOS`, every image's numerator and denominator in each row of a table."""
        task, truth, (images, classes) = self.task, self._truth, self.logits.shape

        def rows(by_class: object = 0, point: object = 0, whole: object = 0) -> Real:
            table = np.zeros((images, classes + 2))
            table[:, :POINT], table[:, POINT], table[:, WHOLE] = by_class, point, whole
            return table

        known, predicted = self._known, task.positives(task.decisions(self.logits))
        true, said, asked = rows(truth), rows(predicted & known), rows(known)
        if point := calibration.operating_point:
            true[:, POINT], asked[:, POINT] = truth[:, point.index], known[:, point.index]
            said[:, POINT] = calibration.log_odds(self.logits)[:, point.index] >= point.log_odds
            said[:, POINT] *= asked[:, POINT]
        false, unsaid = asked - true, asked - said
        yield from ((true * said, true), (false * unsaid, false))
        yield from ((true * said, said), (false * unsaid, unsaid))
        has_sets, sets = bool(calibration.candidate_log_odds), np.zeros_like(truth)
        if has_sets:
            sets = calibration.candidates(self.logits, predicted)
        yield rows(sets & truth, 0, (sets & truth).sum(1)), has_sets * rows(truth, 0, truth.sum(1))
        judged = task.judged(self.targets)
        yield rows(whole=((predicted == truth) & judged).sum(1)), rows(whole=judged.sum(1))
        errors = (np.exp(calibration.log_probabilities(self.logits)) - truth) * known
        yield rows(whole=(errors**2).sum(1)), rows(whole=task.most_squared_error(self.targets))
        yield rows(whole=sets.mean(1)), rows(whole=has_sets)
        detector = calibration.familiarity
        is_outlier = detector.is_outlier(self.projections) if detector else 0
        yield rows(whole=is_outlier), rows(whole=bool(detector))

    def _histogram(
        self, calibration: Calibration, edges: np.ndarray, values: Real | float = 1
    ) -> Real:
        """(classes, 2, bins): (images, classes) `values`, summed by truth and by log-odds."""
        histogram = np.zeros((len(edges), 2, edges.shape[1] + 1))
        places = (np.arange(len(edges)), self._truth.astype(int), self._bins(calibration, edges))
        np.add.at(histogram, places, self._known * values)
        return histogram

    def _risks(self, calibration: Calibration) -> Real:
        """(classes, bins, 3): `_bin_probabilities` of each class, where its truth is known."""
        risks = np.exp(calibration.log_probabilities(self.logits))
        columns = zip(risks.T, self._truth.T, self._known.T, strict=True)
        return np.array([_bin_probabilities(own[known], has[known]) for own, has, known in columns])

    def _tally(self, calibration: Calibration, edges: np.ndarray) -> Totals:
        confidence, is_right = self.task.confidences(calibration.apply(self.logits), self.targets)
        sums = [[part.sum(0) for part in ratio] for ratio in self._ratios(calibration)]
        return {
            "histogram": self._histogram(calibration, edges),
            "ratios": np.moveaxis(np.array(sums), 2, 0),
            "images": self._image_counts(),
            "reliability": _bin_probabilities(confidence, is_right),
            "patients": self._patient_counts(),
        }

    def _moments(
        self, calibration: Calibration, edges: np.ndarray, histogram: np.ndarray, ratios: np.ndarray
    ) -> Real:
        """(2, rows, scores): summed squares, and how many patients bear on the score."""
        influences = []
        for (own, weight), pooled in zip(
            self._ratios(calibration), ratios.astype(float).swapaxes(0, 1), strict=True
        ):
            total = np.maximum(pooled[:, 1], 1)
            influences.append(((own - pooled[:, 0] / total * weight) / total, weight))
        truth, classes = self._truth, np.arange(len(edges))
        place = (classes, truth.astype(int), self._bins(calibration, edges))
        is_scored = histogram.sum(2).min(1) > 0
        for table in ranks.influences(histogram.astype(float)):
            padded = (
                np.pad(each, ((0, 0), (0, 2))) for each in (table[place] * self._known, truth + 0.0)
            )
            influences.append((next(padded), next(padded)))
        # Balanced accuracy, and the means of the two ranking scores.
        rates = self.task.balanced_rates
        has_cases = (ratios[:POINT, :rates, 1] > 0).all(1)
        balanced = np.mean([own for own, _ in influences[:rates]], axis=0)
        for index, present in ((0, has_cases), (-2, is_scored), (-1, is_scored)):
            own = influences[index][0]
            by_class = balanced if index == 0 else own
            own[:, WHOLE] = by_class[:, :POINT] @ present / max(1, present.sum())
        squares = [(self._by_patient(own) ** 2).sum(0) for own, _ in influences]
        units = [(self._by_patient(weight) > 0).sum(0) for _, weight in influences]
        return np.swapaxes([squares, units], 1, 2)


def _bin_probabilities(stated: Real, occurred: Mask) -> Real:
    """(CONFIDENCE_BINS, 3): how many fall in each bin, their sum, and how many came true."""
    sums = np.zeros((CONFIDENCE_BINS, 3))
    bins = np.minimum(stated * CONFIDENCE_BINS, CONFIDENCE_BINS - 1).astype(int)
    np.add.at(sums, bins, np.column_stack([np.ones(len(bins)), stated, occurred]))
    return sums
