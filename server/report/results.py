"""The scores that the report shows, and how sure they are."""

from dataclasses import dataclass, field

from scipy.stats import binomtest

from fedprompt.server.history import History, Record, models_of, site_means


@dataclass(frozen=True)
class Proportion:
    """A share of some images, with Wilson's 95% interval if their number is known."""

    value: float
    images: int | None = None
    low: float | None = None
    high: float | None = None

    @classmethod
    def of(cls, scores: Record | None, key: str) -> "Proportion | None":
        if not scores or scores.get(key) is None:
            return None
        value, images = scores[key], scores.get("images")
        if not images:
            return cls(value)
        interval = binomtest(round(value * images), images).proportion_ci(method="wilson")
        return cls(value, images, float(interval.low), float(interval.high))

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

    @classmethod
    def of(cls, history: History) -> "Results":
        if summary := history.summary:
            return cls("test", models_of(summary), site_means(summary["sites"].values()))
        if not history.validated:
            return cls("validation", {})
        last = history.last_validated
        own = (site.get("validation", {}) for site in last["sites"].values())
        return cls("validation", models_of(last["validation"]), site_means(own))

    def get(self, key: str, model: str = "global") -> Record:
        return self.models.get(model, {}).get(key) or {}

    def accuracy(self, model: str) -> Proportion | None:
        return Proportion.of(self.models.get(model), "accuracy")

    def recall(self, model: str, name: str) -> Proportion | None:
        return Proportion.of(self.get("per_class", model).get(name), "recall")

    @property
    def confusion(self) -> list[list[int]]:
        return self.models.get("global", {}).get("confusion") or []

    @property
    def without_counts(self) -> list[str]:
        return list(self.get("without_counts"))
