"""A run folder read at one moment, and what its rounds add up to. Metrics and report share it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, TypeVar

from fedprompt.common.files.model_file import is_study_id
from fedprompt.common.settings.study import Study
from fedprompt.common.tasks.scores import HEADLINE
from fedprompt.server import records
from fedprompt.server.run_folder import RunFolder, RunInfo
from fedprompt.strategies.screening import DECLINED, Refusal

Record = dict[str, Any]
# For each use of `History.accumulate`, how many rounds it has taken in, and its value.
Accumulated = dict[Hashable, tuple[int, Any]]
_Value = TypeVar("_Value")

SILENCES = (Refusal.NO_REPLY.value, Refusal.NOT_CONNECTED.value)
# What reading a file raises if it parses, but lacks the shape that this release writes.
MALFORMED = (KeyError, IndexError, TypeError, AttributeError, ValueError)


@dataclass
class SiteHistory:
    last_heard: str | None = None
    # Rounds in a row that asked for it in vain. A round that did not invite it does not count.
    silent_rounds: int = 0
    # Why it was left out when it was last wanted.
    reason: str | None = None
    accepted: int = 0
    clipped: int = 0
    # Its entries under `sites` in the rounds' lines, the latest value of each key.
    latest: Record = field(default_factory=dict)


@dataclass
class _Validations:
    rounds: list[Record] = field(default_factory=list)
    # The different sets of sites that have withheld their counts.
    withheld: set[frozenset[str]] = field(default_factory=set)
    has_accuracy: bool = False
    are_means: bool = True

    def add(self, record: Record) -> "_Validations":
        if record.get("validated", True):
            scores = record["validation"]
            self.rounds.append(record)
            self.withheld.add(frozenset(scores.get("without_counts") or ()))
            self.has_accuracy |= scores["accuracy"] is not None
            self.are_means &= bool(scores.get("mean_of_sites"))
        return self


@dataclass(frozen=True)
class History:
    info: RunInfo
    rounds: list[Record]
    summary: Record | None
    failure: Record | None
    # Only the report reads it, since it can be large.
    evidence: Record | None = None
    # A later history, whose rounds begin with these, may take it over.
    accumulated: Accumulated = field(default_factory=dict, compare=False, repr=False)

    @classmethod
    def read(cls, folder: RunFolder) -> "History":
        return cls(folder.info(), folder.rounds(), folder.summary(), folder.failure())

    def accumulate(self, add: Callable[..., _Value], start: _Value, *arguments: Hashable) -> _Value:
        """`value = add(value, record, *arguments)` for each round, from `start` on.

        It goes on where it last ended, so a long study's metrics cost no more than a short one's.
        For that, `add` must be the same object each time, and the caller must not change the value.
        """
        value: _Value
        done, value = self.accumulated.pop((add, *arguments), (0, start))
        for record in self.rounds[done:]:
            value = add(value, record, *arguments)
        self.accumulated[add, *arguments] = len(self.rounds), value
        return value

    @property
    def study(self) -> Study:
        return self.info.study

    @property
    def model_makers(self) -> list[str]:
        """The sites that took part in the study which made the given model."""
        sites = self.summary["sites"] if self.summary else {}
        return [site for site, own in sites.items() if own.get("made_model")]

    @property
    def is_external(self) -> bool:
        """Whether a given model names its study, and nobody here is known to have been in that."""
        is_shared = self.model_makers or self.info.images.get("used_by_model")
        return bool(self.summary) and is_study_id(self.study.given_study) and not is_shared

    @property
    def unit(self) -> str:
        """What its counts and scores are of: "image", or "case" where some have several."""
        return str(self.rounds[-1].get("unit", "image")) if self.rounds else "image"

    @property
    def backbone(self) -> str:
        return self.study.backbone.shown_name

    @cached_property
    def sites(self) -> dict[str, SiteHistory]:
        sites: dict[str, SiteHistory] = defaultdict(SiteHistory)
        start: dict[str, SiteHistory] = defaultdict(SiteHistory)
        for name, site in self.accumulate(_add_sites, start).items():
            sites[name] = replace(site, latest=dict(site.latest))
        for name, rule in self.declined.items():
            sites[name].reason = sites[name].reason or DECLINED + rule
        if self.summary:
            for name, entry in self.summary["sites"].items():
                sites[name].latest |= {"test": entry}
                if entry.get("epsilon") is not None:
                    sites[name].latest["epsilon"] = entry["epsilon"]
            for name, reason in self.summary["missing"].items():
                sites[name].reason = reason
        for name, reason in self.failure["left_out"].items() if self.failure else ():
            sites[name].reason = reason
        return dict(sorted(sites.items()))

    @cached_property
    def declined(self) -> dict[str, str]:
        """The rule of each site that has declined, and has not trained since."""
        rules = self.accumulate(_add_declined, dict[str, str]()) | (self.summary or {}).get(
            "declined", {}
        )
        for name, reason in self.failure["left_out"].items() if self.failure else ():
            if reason.startswith(DECLINED):
                rules[name] = reason.removeprefix(DECLINED)
        return dict(sorted(rules.items()))

    @cached_property
    def validated(self) -> list[Record]:
        """The rounds that `validation_period` did not skip."""
        return self._validations.rounds

    @property
    def last_validated(self) -> Record:
        return (self.validated or self.rounds)[-1]

    @cached_property
    def is_pooled(self) -> bool:
        """Whether the rounds' pooled scores compare: the same sites always withheld their counts.

        Under 0.2.0's `min_count` a site sent counts in just those rounds in which none was small.
        """
        return len(self._validations.withheld) <= 1 and self._validations.has_accuracy

    @property
    def is_mean_of_sites(self) -> bool:
        """Whether no round had counts to add up, as with one or two sites."""
        return self._validations.are_means

    @property
    def _validations(self) -> _Validations:
        return self.accumulate(_Validations.add, _Validations())

    @cached_property
    def curve(self) -> list[dict[str, Record]]:
        """Each round's validation scores by model: pooled, or else the means over the sites."""
        return [curve_point(record, self.is_pooled) for record in self.rounds]

    @property
    def train_images(self) -> int:
        summary = self.summary or {}
        own = (site["train_images"] or 0 for site in summary.get("sites", {}).values())
        return int(summary.get("train_images") or sum(own))

    @property
    def refused_updates(self) -> Counter[str]:
        return self.accumulate(_add_refused, Counter[str]())

    @property
    def clipped_updates(self) -> int:
        return sum(site.clipped for site in self.sites.values())

    @property
    def epsilon(self) -> float | None:
        """The largest of any site so far, or `None` without differential privacy."""
        return _add_epsilon(self.accumulate(_add_epsilon, None), self.summary or {})

    @property
    def privacy_unit(self) -> str | None:
        """Whom that epsilon is for: a patient, or an image if the study began under 0.2.0."""
        stated = [*self.rounds, *filter(None, [self.summary])]
        return None if self.epsilon is None else records.privacy_unit(stated)

    @property
    def score_noise(self) -> float | None:
        """The deviation of the noise on each count behind the latest scores, if they have any."""
        return (self.summary or self.last_validated).get("score_noise")

    def total(self, key: str) -> float:
        return self.accumulate(_add_total, 0.0, key)


def _add_sites(sites: dict[str, SiteHistory], record: Record) -> dict[str, SiteHistory]:
    reasons = left_out(record)
    for name in record["sites"].keys() | reasons.keys():
        site, entry = sites[name], record["sites"].get(name, {})
        site.latest |= entry
        site.accepted += "examples" in entry
        # Under privacy every site has an entry, for its epsilon, even if it said nothing.
        has_replied = "examples" in entry or "validation" in entry
        if not has_replied and name not in reasons:
            continue
        # A refusal at the handshake is repeated in every line, though nobody asks again.
        is_news = name not in record["not_admitted"] or site.reason != reasons[name]
        site.reason = reasons.get(name)
        if not has_replied and site.reason in SILENCES:
            site.silent_rounds += 1
        elif has_replied or is_news:
            site.last_heard, site.silent_rounds = record["finished"], 0
    for name in record.get("clipped") or ():
        sites[name].clipped += 1
    return sites


def _add_declined(rules: dict[str, str], record: Record) -> dict[str, str]:
    return records.declined([record], rules)


def _add_refused(reasons: Counter[str], record: Record) -> Counter[str]:
    return reasons + Counter(record["refused"].values())


def _add_epsilon(largest: float | None, record: Record) -> float | None:
    return larger(largest, record.get("epsilon"))


def _add_total(total: float, record: Record, key: str) -> float:
    return float(total + record.get(key, 0))


def larger(first: float | None, second: float | None) -> float | None:
    return max((value for value in (first, second) if value is not None), default=None)


def curve_point(record: Record, is_pooled: bool) -> dict[str, Record]:
    if is_pooled:
        return models_of(record["validation"])
    return site_means(site.get("validation", {}) for site in record["sites"].values())


def left_out(record: Record) -> dict[str, str]:
    """Each site that a round wanted and did not get, with the earliest reason."""
    absent = dict.fromkeys(record["absent"], Refusal.NOT_CONNECTED.value)
    return dict(
        absent | record["validation"]["missing"] | record["not_admitted"] | record["refused"]
    )


def models_of(scores: Record) -> dict[str, Record]:
    """Splits a summary, or a round's `validation`, into the scores of each model that it has."""
    others = {kind: scores[kind] for kind in ("personal", "zero_shot") if scores.get(kind)}
    return {"global": scores} | others


def site_means(sites: Iterable[Record]) -> dict[str, Record]:
    """Each model's scores, with every site that sent them counting once, whatever its size."""
    means: dict[str, Record] = {"global": {}, "personal": {}, "zero_shot": {}}
    sent = list(sites)
    for model, scores in means.items():
        for key in HEADLINE:
            values = [site.get(model, {}).get(key) for site in sent]
            if known := [value for value in values if value is not None]:
                scores[key] = fmean(known)
    return means
