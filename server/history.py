"""A run folder read at one moment, and what its rounds add up to. Metrics and report share it."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

from fedprompt.common.files.model_file import is_study_id
from fedprompt.common.settings.study import Study
from fedprompt.common.tasks.scores import HEADLINE
from fedprompt.server import records
from fedprompt.server.run_folder import RunFolder, RunInfo
from fedprompt.strategies.screening import DECLINED, Refusal

Record = dict[str, Any]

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


@dataclass(frozen=True)
class History:
    info: RunInfo
    rounds: list[Record]
    summary: Record | None
    failure: Record | None
    # Only the report reads it, since it can be large.
    evidence: Record | None = None

    @classmethod
    def read(cls, folder: RunFolder) -> "History":
        return cls(folder.info(), folder.rounds(), folder.summary(), folder.failure())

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
        sites: defaultdict[str, SiteHistory] = defaultdict(SiteHistory)
        for record in self.rounds:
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
        rules = records.declined(self.rounds) | (self.summary or {}).get("declined", {})
        for name, reason in self.failure["left_out"].items() if self.failure else ():
            if reason.startswith(DECLINED):
                rules[name] = reason.removeprefix(DECLINED)
        return dict(sorted(rules.items()))

    @cached_property
    def validated(self) -> list[Record]:
        """The rounds that `validation_period` did not skip."""
        return [record for record in self.rounds if record.get("validated", True)]

    @property
    def last_validated(self) -> Record:
        return (self.validated or self.rounds)[-1]

    @cached_property
    def is_pooled(self) -> bool:
        """Whether the rounds' pooled scores compare: the same sites always withheld their counts.

        Under 0.2.0's `min_count` a site sent counts in just those rounds in which none was small.
        """
        scores = [record["validation"] for record in self.validated]
        withheld = {frozenset(each.get("without_counts") or ()) for each in scores}
        return len(withheld) <= 1 and any(each["accuracy"] is not None for each in scores)

    @property
    def is_mean_of_sites(self) -> bool:
        """Whether no round had counts to add up, as with one or two sites."""
        return all(record["validation"].get("mean_of_sites") for record in self.validated)

    @cached_property
    def curve(self) -> list[dict[str, Record]]:
        """Each round's validation scores by model: pooled, or else the means over the sites."""
        if self.is_pooled:
            return [models_of(record["validation"]) for record in self.rounds]
        return [
            site_means(site.get("validation", {}) for site in record["sites"].values())
            for record in self.rounds
        ]

    @property
    def train_images(self) -> int:
        summary = self.summary or {}
        own = (site["train_images"] or 0 for site in summary.get("sites", {}).values())
        return int(summary.get("train_images") or sum(own))

    @property
    def refused_updates(self) -> Counter[str]:
        return Counter(reason for record in self.rounds for reason in record["refused"].values())

    @property
    def clipped_updates(self) -> int:
        return sum(site.clipped for site in self.sites.values())

    @property
    def epsilon(self) -> float | None:
        """The largest of any site so far, or `None` without differential privacy."""
        spent = (record.get("epsilon") for record in [*self.rounds, self.summary or {}])
        return max((value for value in spent if value is not None), default=None)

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
        return float(sum(record.get(key, 0) for record in self.rounds))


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
