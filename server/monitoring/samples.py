"""The values that a run has for each metric."""

from collections import Counter
from collections.abc import Iterator
from datetime import datetime

from fedprompt.common.methods import registry
from fedprompt.common.tasks.scores import HEADLINE, TIERS
from fedprompt.server.diagnostics.base import Sample, diagnostics_of
from fedprompt.server.history import History, Record, SiteHistory, models_of, site_means
from fedprompt.server.monitoring.activity import Activity
from fedprompt.strategies.screening import Refusal

MOST_SITES = 50
MOST_CLASSES = 50
MOST_CURVE_POINTS = 50
_LATE = Refusal.NO_REPLY.value
_POOLED, _SITE_MEAN = {"basis": "pooled"}, {"basis": "site-mean"}


def samples(history: History, activity: Activity) -> Iterator[Sample]:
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
    shown = sorted(sites, key=lambda name: _urgency(sites[name]))[:MOST_SITES]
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
        yield from _scores("test_score_ratio", _POOLED, models_of(history.summary))
        if history.summary.get("without_counts"):
            means = site_means(history.summary["sites"].values())
            yield from _scores("test_score_ratio", _SITE_MEAN, means)


def _totals(history: History) -> Iterator[Sample]:
    yield "rounds_total", {}, len(history.rounds)
    yield "sent_bytes_total", {}, history.total("bytes_sent")
    yield "received_bytes_total", {}, history.total("bytes_received")
    yield from _by_reason("updates_refused_total", history.refused_updates)
    yield "updates_clipped_total", {}, history.clipped_updates
    yield "sites_declined", {}, len(history.declined)
    yield "privacy_epsilon", {}, history.epsilon
    yield "privacy_epsilon_budget", {}, history.study.privacy.epsilon


def _round(record: Record, validation: Record) -> Iterator[Sample]:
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
    yield from _scores("validation_score_ratio", _POOLED, models_of(validation))


def _site(labels: dict[str, str], site: SiteHistory) -> Iterator[Sample]:
    yield "site_status", labels | {"status": site.reason or ("ok" if site.latest else "new")}, 1
    if site.last_heard:
        yield "site_last_heard_timestamp_seconds", labels, _seconds(site.last_heard)
    yield "site_silent_rounds", labels, site.silent_rounds
    yield "site_training_images", labels, site.latest.get("examples")
    yield "site_training_loss", labels, site.latest.get("loss")
    yield "site_updates_clipped_total", labels, site.clipped
    yield "site_privacy_epsilon", labels, site.latest.get("epsilon")
    yield from _scores("site_validation_score_ratio", labels, site.latest.get("validation") or {})


def _urgency(site: SiteHistory) -> tuple[int, bool, int]:
    """Sites in trouble come first. The sort is stable, so the others' series do not churn."""
    return -site.silent_rounds, site.reason is None, -site.clipped


def _classes(validation: Record) -> Iterator[Sample]:
    classes = validation.get("per_class") or {}
    shown = sorted(classes, key=lambda name: classes[name]["recall"])[:MOST_CLASSES]
    yield "classes_omitted", {}, len(classes) - len(shown)
    for name in shown:
        yield "class_images", {"class": name}, classes[name]["images"]
        for model, scores in models_of(validation).items():
            recall = (scores.get("per_class") or {}).get(name, {}).get("recall")
            yield "class_recall_ratio", {"model": model, "class": name}, recall


def _curve(history: History) -> Iterator[Sample]:
    """Prometheus has the past only as far as it was watching, and by the clock, not by round."""
    numbers = [record["round"] for record in history.validated or history.rounds]
    rounds = [(number, history.curve[number - 1]) for number in numbers]
    basis = _POOLED if history.is_pooled else _SITE_MEAN
    if not history.is_pooled:
        yield from _scores("validation_score_ratio", basis, rounds[-1][1])
    for score in HEADLINE:
        values = [models["global"].get(score) for models in history.curve]
        best = max((value for value in values if value is not None), default=None)
        yield "best_validation_score_ratio", basis | {"score": score}, best
    stride = 1
    while len(rounds) > stride * MOST_CURVE_POINTS:
        stride *= 2  # Doubling keeps the series that there already are.
    for number, models in [*rounds[stride - 1 : -1 : stride], rounds[-1]]:
        for model, scores in models.items():
            labels = basis | {"model": model, "round": str(number)}
            yield "curve_balanced_accuracy_ratio", labels, scores.get("balanced_accuracy")


def _scores(metric: str, labels: dict[str, str], models: dict[str, Record]) -> Iterator[Sample]:
    for model, scores in models.items():
        for score in (*HEADLINE, *TIERS):
            yield metric, labels | {"model": model, "score": score}, (scores or {}).get(score)


def _by_reason(metric: str, counts: Counter[str]) -> Iterator[Sample]:
    """One reason is always there, so that a study without trouble reads 0 and not "no data"."""
    for reason in sorted({_LATE, *counts}):
        yield metric, {"reason": reason}, counts[reason]


def _seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
