"""What a study predicts. `client/task.py` adds the part that needs PyTorch."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedprompt.common.statistics.scores import TIERS, tiers
from fedprompt.common.statistics.summands import Confusion


@dataclass(frozen=True)
class Task:
    """One class an image."""

    classes: Sequence[str]

    def targets(self, labels: Iterable[str]) -> list[int]:
        numbers = {name: number for number, name in enumerate(self.classes)}
        return [numbers[label] for label in labels]

    def label_counts(self, labels: Iterable[str]) -> tuple[int, ...]:
        counts = Counter(labels)
        return tuple(counts[name] for name in self.classes)

    def statistic(self, targets: Iterable[int], decisions: Iterable[int]) -> Confusion:
        """What a site reports of a model on its images."""
        return Confusion.of(targets, decisions)

    def fits(self, statistic: Confusion) -> bool:
        return all(max(true, guess) < len(self.classes) for true, guess, _ in statistic.cells)

    def scores(
        self, statistic: Confusion, train_counts: Sequence[int] | None = None
    ) -> dict[str, Any]:
        """Means run over the classes that have images. A score without images is `None`."""
        classes = self.classes
        class_tiers = tiers(train_counts) if train_counts else [""] * len(classes)
        true, guess, count = np.array(statistic.cells, dtype=np.int64).reshape(-1, 3).T
        support = np.bincount(true, count, len(classes))
        predicted = np.bincount(guess, count, len(classes))
        correct = np.bincount(true, count * (true == guess), len(classes))
        present = np.flatnonzero(support).tolist()
        recall = {index: float(correct[index] / support[index]) for index in present}
        f1 = {i: float(2 * correct[i] / (support[i] + predicted[i])) for i in present}
        return {
            "images": int(support.sum()),
            "accuracy": float(correct.sum() / support.sum()) if present else None,
            "balanced_accuracy": _mean(list(recall.values())),
            "macro_f1": _mean(list(f1.values())),
            **{
                tier: _mean([recall[i] for i in present if class_tiers[i] == tier])
                for tier in TIERS
            },
            "per_class": {
                classes[i]: {"images": int(support[i]), "recall": recall[i], "f1": f1[i]}
                for i in present
            },
        }


def _mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
