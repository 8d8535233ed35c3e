"""The metrics of a study: what each means, and the values that a run has for it.

A name that ends in `_total` is a counter, any other a gauge.
"""

import fcntl
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from fedprompt.common.errors import InputError
from fedprompt.common.methods import registry
from fedprompt.common.tasks.scores import HEADLINE, TIERS
from fedprompt.server.deployment.control_files import ControlFiles
from fedprompt.server.diagnostics.base import MetricSample, diagnostics_of
from fedprompt.server.history import (
    History,
    Record,
    SiteHistory,
    curve_point,
    larger,
    models_of,
    site_means,
)
from fedprompt.server.run_folder import RunFolder
from fedprompt.strategies.screening import Refusal

PREFIX = "fedprompt_"

METRICS = {
    "study_info": "Always 1. Names the study, its method, its backbone and the prompt mode.",
    "study_state": "1 for the state that the study is in, 0 for the others.",
    "last_progress_timestamp_seconds": "When the last round ended or, if later, the study began.",
    "rounds_total": "Finished rounds.",
    "rounds_planned": "Rounds that the study is to run.",
    "round_duration_seconds": "How long the last round took.",
    "round_timeout_seconds": "How long a step of a round waits for a site.",
    "sites_invited": "Sites asked to train in the last round.",
    "sites_answered": "Invited sites that replied in time, with a usable update or not.",
    "sites_accepted": "Sites whose update the last round used.",
    "sites_late": "Invited sites that did not reply in time.",
    "sites_refused": "Invited sites that were left out of the last round, by reason.",
    "sites_not_admitted": "Sites turned away at the handshake, by reason.",
    "sites_absent": "Provisioned sites that were not connected in the last round.",
    "sites_clipped": "Sites whose update was clipped in the last round.",
    "sites_declined": "Sites whose policy forbids the study.",
    "sites_without_counts": "Sites that sent no confusion counts, and that pooled scores lack.",
    "sites_omitted": "Sites beyond the cap, which have no series of their own.",
    "updates_refused_total": "Updates left out so far, by reason.",
    "updates_clipped_total": "Updates clipped so far.",
    "privacy_epsilon": "The largest privacy loss of any site so far.",
    "privacy_epsilon_budget": "The privacy loss that the study allows each site.",
    "training_loss": "Mean training loss per image in the last round.",
    "validation_score_ratio": "The last round's scores on validation images.",
    "best_validation_score_ratio": "The global model's highest validation score of any round.",
    "test_score_ratio": "A finished study's scores on test images.",
    "curve_balanced_accuracy_ratio": "Validation balanced accuracy at evenly spaced rounds.",
    "class_recall_ratio": "The last round's recall of a class on validation images.",
    "class_images": "Validation images of a class in the last round.",
    "classes_omitted": "Classes beyond the cap, which have no series of their own.",
    "upload_values": "Trained numbers that one site sends in one round.",
    "round_sent_bytes": "Message contents sent to all sites in the last round.",
    "round_received_bytes": "Message contents received from all sites in the last round.",
    "sent_bytes_total": "Message contents sent to all sites in all rounds.",
    "received_bytes_total": "Message contents received from all sites in all rounds.",
    "site_status": "Always 1. The status is new, ok, or why the site was last left out.",
    "site_awaited": "1 while the coordinator is waiting for the site.",
    "site_last_heard_timestamp_seconds": "The end of the last round in which the site replied.",
    "site_silent_rounds": "Rounds in a row that wanted the site and heard nothing.",
    "site_training_images": "Images that the site last trained on.",
    "site_training_loss": "The site's latest mean training loss per image.",
    "site_validation_score_ratio": "The latest scores on the site's validation images.",
    "site_updates_clipped_total": "The site's updates that were clipped so far.",
    "site_privacy_epsilon": "The site's privacy loss so far.",
}
STATES = ("queued", "running", "interrupted", "stopped", "failed", "finished", "unreadable")
MOST_SITES = 50
MOST_CLASSES = 50
MOST_CURVE_POINTS = 50
_LATE = Refusal.NO_REPLY.value
_POOLED, _SITE_MEAN = {"basis": "pooled"}, {"basis": "site-mean"}


def all_metrics() -> dict[str, str]:
    """With those of each installed method, whose name comes first in theirs."""
    found = dict(METRICS)
    for name, method in registry.installed().items():
        with suppress(InputError):  # Its own runs will say why.
            own = diagnostics_of(method).metrics()
            found |= {f"{name}_{metric}": meaning for metric, meaning in own.items()}
    return found


@dataclass(frozen=True)
class Activity:
    """What a study is doing now. Finding that out writes nothing, so runs may be read-only."""

    # When the process that holds the folder took it, if one does.
    since: float | None
    # In a deployment: the state in `progress.json`, and the sites that it waits for.
    reported: str | None
    awaited: tuple[str, ...]

    @classmethod
    def of(cls, folder: RunFolder) -> "Activity":
        since, path = _held_since(folder.lock_path), folder.path
        is_deployed = (path / "progress.json").exists()
        progress = ControlFiles(path.parent).progress(path.name) if is_deployed else {}
        awaited = progress.get("waiting_for", ()) if since else ()
        return cls(since, progress.get("state"), tuple(awaited))

    def state(self, history: History) -> str:
        if self.since:
            return "running"
        if self.reported:
            return "interrupted" if self.reported == "running" else self.reported
        return "failed" if history.failure else "finished" if history.summary else "stopped"


def _held_since(lock: Path) -> float | None:
    """`processes.is_held` would need to write, and would keep a scrape waiting."""
    try:
        with lock.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return lock.stat().st_mtime
    except FileNotFoundError:
        pass
    return None


def samples(history: History, activity: Activity) -> Iterator[MetricSample]:
    """A run's values for `METRICS` and for its method's own. Shares are from 0 to 1."""
    study = history.study
    about = {"name": study.name, "method": study.method, "backbone": history.backbone}
    yield "study_info", about | {"prompt_mode": study.backbone.prompt_mode}, 1
    ends = [_seconds(record["finished"]) for record in history.rounds[-1:]]
    began = activity.since or _seconds(history.info.created)
    yield "last_progress_timestamp_seconds", {}, max([began, *ends])
    yield "rounds_planned", {}, study.rounds
    yield "round_timeout_seconds", {}, study.round_timeout
    yield from _totals(history)

    sites = dict.fromkeys(activity.awaited, SiteHistory()) | history.sites
    shown = sorted(sites, key=lambda name: _trouble_first(sites[name]))[:MOST_SITES]
    yield "sites_omitted", {}, len(sites) - len(shown)
    for name in shown:
        yield "site_awaited", {"site": name}, name in activity.awaited
        yield from _site({"site": name}, sites[name])

    if history.rounds:
        yield from _round(history.rounds[-1], history.last_validated["validation"])
        yield from _classes(history.last_validated["validation"])
        yield from _curve(history)
        if method := registry.installed().get(study.method):
            heard = [name for name in shown if name in history.sites]
            diagnostics = diagnostics_of(method, study.secure_aggregation)
            for metric, labels, value in diagnostics.samples(history, heard):
                yield f"{method.name}_{metric}", labels, value
    if history.summary:
        yield from _scores("test_score_ratio", _basis(history.summary), models_of(history.summary))
        if history.summary.get("without_counts") and _basis(history.summary) == _POOLED:
            means = site_means(history.summary["sites"].values())
            yield from _scores("test_score_ratio", _SITE_MEAN, means)


def _totals(history: History) -> Iterator[MetricSample]:
    yield "rounds_total", {}, len(history.rounds)
    yield "sent_bytes_total", {}, history.total("bytes_sent")
    yield "received_bytes_total", {}, history.total("bytes_received")
    yield from _by_reason("updates_refused_total", history.refused_updates)
    yield "updates_clipped_total", {}, history.clipped_updates
    yield "sites_declined", {}, len(history.declined)
    yield "privacy_epsilon", {}, history.epsilon
    yield "privacy_epsilon_budget", {}, history.study.privacy.epsilon


def _round(record: Record, validation: Record) -> Iterator[MetricSample]:
    refused = Counter(record["refused"].values())
    yield "round_duration_seconds", {}, record["seconds"]
    yield "sites_invited", {}, record["invited"]
    yield "sites_answered", {}, record["invited"] - refused[_LATE]
    yield "sites_accepted", {}, record["accepted"]
    yield "sites_late", {}, refused[_LATE]
    yield from _by_reason("sites_refused", refused)
    yield from _by_reason("sites_not_admitted", Counter(record["not_admitted"].values()))
    yield "sites_absent", {}, len(record["absent"])
    yield "sites_clipped", {}, len(record.get("clipped") or ())
    yield "sites_without_counts", {}, len(validation.get("without_counts") or ())
    yield "training_loss", {}, record.get("loss")
    yield "upload_values", {}, record["upload_values"]
    yield "round_sent_bytes", {}, record.get("bytes_sent")
    yield "round_received_bytes", {}, record.get("bytes_received")
    yield from _scores("validation_score_ratio", _basis(validation), models_of(validation))


def _site(labels: dict[str, str], site: SiteHistory) -> Iterator[MetricSample]:
    yield "site_status", labels | {"status": site.reason or ("ok" if site.latest else "new")}, 1
    if site.last_heard:
        yield "site_last_heard_timestamp_seconds", labels, _seconds(site.last_heard)
    yield "site_silent_rounds", labels, site.silent_rounds
    yield "site_training_images", labels, site.latest.get("examples")
    yield "site_training_loss", labels, site.latest.get("loss")
    yield "site_updates_clipped_total", labels, site.clipped
    yield "site_privacy_epsilon", labels, site.latest.get("epsilon")
    yield from _scores("site_validation_score_ratio", labels, site.latest.get("validation") or {})


def _trouble_first(site: SiteHistory) -> tuple[int, bool, int]:
    """Sites in trouble come first. The sort is stable, so the others' series do not churn."""
    return -site.silent_rounds, site.reason is None, -site.clipped


def _classes(validation: Record) -> Iterator[MetricSample]:
    classes = validation.get("per_class") or {}
    shown = sorted(classes, key=lambda name: classes[name]["recall"])[:MOST_CLASSES]
    yield "classes_omitted", {}, len(classes) - len(shown)
    for name in shown:
        yield "class_images", {"class": name}, classes[name]["images"]
        for model, scores in models_of(validation).items():
            recall = (scores.get("per_class") or {}).get(name, {}).get("recall")
            yield "class_recall_ratio", {"model": model, "class": name}, recall


def _curve(history: History) -> Iterator[MetricSample]:
    """Prometheus has the past only as far as it was watching, and by the clock, not by round."""
    rounds, is_pooled = history.validated or history.rounds, history.is_pooled
    basis = _POOLED if is_pooled and not history.is_mean_of_sites else _SITE_MEAN
    if not is_pooled and _basis(history.last_validated["validation"]) == _POOLED:
        yield from _scores("validation_score_ratio", basis, curve_point(rounds[-1], is_pooled))
    for score, best in history.accumulate(_add_best, dict.fromkeys(HEADLINE), is_pooled).items():
        yield "best_validation_score_ratio", basis | {"score": score}, best
    stride = 1
    while len(rounds) > stride * MOST_CURVE_POINTS:
        stride *= 2  # Doubling keeps the series that there already are.
    for record in [*rounds[stride - 1 : -1 : stride], rounds[-1]]:
        for model, scores in curve_point(record, is_pooled).items():
            labels = basis | {"model": model, "round": str(record["round"])}
            yield "curve_balanced_accuracy_ratio", labels, scores.get("balanced_accuracy")


def _add_best(best: Record, record: Record, is_pooled: bool) -> Record:
    scores = curve_point(record, is_pooled)["global"]
    return {name: larger(value, scores.get(name)) for name, value in best.items()}


def _basis(scores: Record) -> dict[str, str]:
    return _SITE_MEAN if scores.get("mean_of_sites") else _POOLED


def _scores(
    metric: str, labels: dict[str, str], models: dict[str, Record]
) -> Iterator[MetricSample]:
    for model, scores in models.items():
        for score in (*HEADLINE, *TIERS):
            yield metric, labels | {"model": model, "score": score}, (scores or {}).get(score)


def _by_reason(metric: str, counts: Counter[str]) -> Iterator[MetricSample]:
    """One reason is always there, so that a study without trouble reads 0 and not "no data"."""
    for reason in sorted({_LATE, *counts}):
        yield metric, {"reason": reason}, counts[reason]


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
