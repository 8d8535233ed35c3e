"""What every task provides. `client/task.py` adds the part that needs PyTorch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from fedprompt.common.tasks.scores import TIERS, Confusion, tiers

Targets = NDArray[np.int64]
Mask = NDArray[np.bool_]


class Labelled(Protocol):
    @property
    def label(self) -> str: ...
    @property
    def findings(self) -> tuple[str, ...]: ...
    @property
    def unknown(self) -> tuple[str, ...]: ...


@dataclass(frozen=True)
class Task(ABC):
    """The targets, activation, decisions and scores of one kind of classification."""

    classes: Sequence[str]
    is_multi: ClassVar[bool] = False

    @property
    @abstractmethod
    def groups(self) -> int:
        """How many sets of images are counted and summed separately."""

    @property
    @abstractmethod
    def chance(self) -> float:
        """The balanced accuracy of guessing."""

    @abstractmethod
    def encode_targets(self, samples: Iterable[Labelled]) -> Targets:
        """The targets, with one row for each image."""

    @abstractmethod
    def members(self, truths: Targets) -> Mask:
        """(images, groups): whether each image belongs to each group."""

    @abstractmethod
    def label_counts(self, samples: Iterable[Labelled]) -> tuple[int, ...]:
        """How many images have each class."""

    @abstractmethod
    def confusion(self, targets: Iterable[Any], decisions: Iterable[Any]) -> Confusion:
        """The confusion counts over the groups, which a site reports and which add over sites."""

    @abstractmethod
    def scores(
        self, statistic: Confusion, train_counts: Sequence[int] | None = None
    ) -> dict[str, Any]:
        """Means run over the classes that have images. A score without images is `None`."""

    def class_indices(self, labels: Iterable[str]) -> list[int]:
        """The index of each named class."""
        numbers = {name: number for number, name in enumerate(self.classes)}
        return [numbers[label] for label in labels]

    def fits(self, statistic: Confusion) -> bool:
        """Whether the counts name only groups that exist."""
        return all(max(true, guess) < self.groups for true, guess, _ in statistic.cells)

    def _class_scores(
        self,
        support: NDArray[Any],
        predicted: NDArray[Any],
        correct: NDArray[Any],
        train_counts: Sequence[int] | None,
    ) -> dict[str, Any]:
        classes, present = self.classes, np.flatnonzero(support).tolist()
        class_tiers = tiers(train_counts) if train_counts else [""] * len(classes)
        recall = {index: float(correct[index] / support[index]) for index in present}
        f1 = {i: float(2 * correct[i] / (support[i] + predicted[i])) for i in present}
        return {
            "macro_f1": mean(list(f1.values())),
            **{
                tier: mean([recall[i] for i in present if class_tiers[i] == tier]) for tier in TIERS
            },
            "per_class": {
                classes[i]: {"images": int(support[i]), "recall": recall[i], "f1": f1[i]}
                for i in present
            },
        }


def mean(values: Sequence[float]) -> float | None:
    return sum(values) / len(values) if values else None
