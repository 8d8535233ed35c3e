"""One class for each image."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from fedprompt.common.tasks.base import Labelled, Mask, Targets, Task, mean
from fedprompt.common.tasks.scores import Confusion


class SingleLabel(Task):
    """Targets are (images,) class indices, and the groups are the classes."""

    @property
    def groups(self) -> int:
        return len(self.classes)

    @property
    def chance(self) -> float:
        return 1 / len(self.classes)

    def encode_targets(self, samples: Iterable[Labelled]) -> Targets:
        return np.array(self.class_indices(sample.label for sample in samples), np.int64)

    def members(self, truths: Targets) -> Mask:
        return np.asarray(truths[:, None] == np.arange(self.groups))

    def label_counts(self, samples: Iterable[Labelled]) -> tuple[int, ...]:
        counts = Counter(sample.label for sample in samples)
        return tuple(counts[name] for name in self.classes)

    def confusion(self, targets: Iterable[Any], decisions: Iterable[Any]) -> Confusion:
        return Confusion.of(map(int, targets), map(int, decisions))

    def scores(
        self, statistic: Confusion, train_counts: Sequence[int] | None = None
    ) -> dict[str, Any]:
        support, predicted, correct = statistic.margins(self.groups)
        present = np.flatnonzero(support).tolist()
        return {
            "images": int(support.sum()),
            "accuracy": float(correct.sum() / support.sum()) if present else None,
            "balanced_accuracy": mean([float(correct[i] / support[i]) for i in present]),
            **self._class_scores(support, predicted, correct, train_counts),
        }
