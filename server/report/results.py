"""The scores that the report shows, and how sure they are."""

from dataclasses import dataclass, field

import numpy as np

from fedprompt.common.statistics.evidence.intervals import wilson_interval
from fedprompt.common.tasks.scores import TIERS, tiers
from fedprompt.server.history import History, Record, models_of, site_means


@dataclass(frozen=True)
class Proportion:
    """A share of some images, with a 95% interval if their number is known."""

    value: float
    images: int | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(
        cls, scores: Record | None, key: str, clinical: Record | None = None, is_global: bool = True
    ) -> "Proportion | None":
        """The global model has the interval of its `clinical` scores, if those are of these images.

        Otherwise it is Wilson's, for as many patients as they suggest, or else for the images.
        """
        if not scores or scores.get(key) is None:
            return None
        value, images, clinical = scores[key], scores.get("images"), clinical or {}
        if not images:
            return cls(value)
        limits = clinical.get("intervals", {}).get({"recall": "sensitivity"}.get(key, key))
        if not (is_global and limits and clinical["images"] == images):
            share = clinical["patients"] / clinical["images"] if clinical.get("images") else 1
            limits = wilson_interval(np.array(value), np.array(images * share)).tolist()
        return cls(value, images, min(limits[0], value), max(limits[1], value))

    @property
    def right(self) -> int | None:
        return round(self.value * self.images) if self.images else None

    def is_clearly_above(self, other: "Proportion") -> bool:
        return self.low is not None and other.high is not None and self.low > other.high


@dataclass(frozen=True)
class Results:
    """The test scores or, until there are any, the last round's validation scores."""

    part: str
    # By "global", "personal" and "zero_shot". Empty before the first round has finished.
    models: dict[str, Record]
    # The same models' means over the sites, which include those that sent no counts.
    site_means: dict[str, Record] = field(default_factory=dict)
    # The global model's pooled clinical scores, and each site's.
    clinical: Record = field(default_factory=dict)
    site_clinical: dict[str, Record] = field(default_factory=dict)
    unit: str = "image"
    folds: int = 0

    @classmethod
    def of(cls, history: History) -> "Results":
        basis = history.unit, history.study.fold_count
        if summary := history.summary:
            means, evidence = site_means(summary["sites"].values()), history.evidence or {}
            clinical = evidence.get("pooled") or {}, evidence.get("sites", {})
            return cls("test", models_of(summary), means, *clinical, *basis)
        if not history.validated:
            return cls("validation", {})
        last = history.last_validated
        own = (site.get("validation", {}) for site in last["sites"].values())
        return cls("validation", models_of(last["validation"]), site_means(own), {}, {}, *basis)

    def get(self, key: str, model: str = "global") -> Record:
        return self.models.get(model, {}).get(key) or {}

    def accuracy(self, model: str) -> Proportion | None:
        return Proportion.of(self.models.get(model), "accuracy", self.clinical, model == "global")

    def recall(self, model: str, name: str) -> Proportion | None:
        own, clinical = self.get("per_class", model), self.clinical.get("per_class", {})
        return Proportion.of(own.get(name), "recall", clinical.get(name), model == "global")

    @property
    def has_long_tail(self) -> bool:
        """An earlier release gave tiers also to classes that are equally common."""
        counts = self.models.get("global", {}).get("train_counts")
        if counts and {*tiers(counts)} == {TIERS[0]}:
            return False
        return any(self.models.get("global", {}).get(tier) is not None for tier in TIERS[1:])

    @property
    def confusion(self) -> list[list[int]]:
        return self.models.get("global", {}).get("confusion") or []

    @property
    def without_counts(self) -> list[str]:
        return list(self.get("without_counts"))
