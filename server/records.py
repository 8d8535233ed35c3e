"""What a round's line and the summary say."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedprompt.common.queries.evaluation import (
    EvaluateReply,
    ModelKind,
    is_pooled,
    pool_confusions,
    pooled_scores,
)
from fedprompt.common.queries.training import TrainReply
from fedprompt.common.tasks.scores import CLINICAL, Confusion
from fedprompt.server.collect import Collected
from fedprompt.server.run_folder import timestamp
from fedprompt.server.session import Session
from fedprompt.strategies.screening import DECLINED, Refusal

_SITE_MODELS: tuple[ModelKind, ...] = ("global", "personal")


@dataclass(frozen=True)
class Training:
    """How a round's model was made, from the sites' updates or from their sums."""

    found: Collected[Any]
    # What the method says of the round, as JSON.
    details: Mapping[str, Any] = field(default_factory=dict)
    # How many numbers a site has sent.
    upload_values: int = 0
    loss: float | None = None
    clipped: Sequence[str] = ()


@dataclass(frozen=True)
class Evaluation:
    found: Collected[EvaluateReply]

    @property
    def is_pooled(self) -> bool:
        return is_pooled(self.found.replies.values(), self.found.masked_totals)

    @property
    def noise_multiplier(self) -> float | None:
        """Of all sites' noise on their counts together, or `None` if those are exact."""
        each = [reply.noise.multiplier for reply in self.found.replies.values() if reply.noise]
        return math.hypot(*each) if each else None

    def pooled(self, kind: ModelKind) -> Confusion:
        replies = self.found.replies.values() if self.is_pooled else ()
        return pool_confusions(kind, replies, self.found.masked_totals)

    @property
    def withheld(self) -> list[str]:
        """The sites that the pooled scores lack, since they sent no counts."""
        masked = self.found.attempt.givers("counts") if self.found.attempt else ()
        return [
            site
            for site, reply in self.found.replies.items()
            if reply.is_withheld and site not in masked and (self.is_pooled or not reply.scores)
        ]


def round_record(
    session: Session, number: int, training: Training, validation: Evaluation | None, seconds: float
) -> dict[str, Any]:
    evaluation, found = validation or Evaluation(Collected()), training.found
    sites: dict[str, dict[str, Any]] = {}
    for site, reply in found.replies.items():
        # The number of images is withheld under masking.
        sites[site] = {"examples": reply.examples or None, "loss": getattr(reply, "loss", None)}
        sites[site]["digests"] = found.digests[site]
        if isinstance(reply, TrainReply) and reply.report.scores:
            sites[site]["diagnostics"] = reply.report.scores
    for site, scores in _site_scores(session, evaluation).items():
        sites.setdefault(site, {})["validation"] = scores
    for site, member in session.roster.members.items():
        if member.epsilon is not None:
            sites.setdefault(site, {})["epsilon"] = member.epsilon
    return {
        "round": number,
        "finished": timestamp(),
        "seconds": round(seconds, 3),
        "invited": len(found.messages) + len(found.refused),
        "accepted": len(found.messages),
        "refused": dict(sorted(found.refused.items())),
        "clipped": training.clipped,
        "epsilon": session.roster.epsilon(),
        **_privacy(session, evaluation, ()),
        "unit": "case" if session.roster.has_cases else "image",
        "loss": training.loss,
        "upload_values": training.upload_values,
        "validated": validation is not None,
        "validation": {
            **_pooled(session, evaluation, "global"),
            "personal": _pooled(session, evaluation, "personal"),
            "missing": evaluation.found.refused,
            "without_counts": evaluation.withheld,
            "mean_of_sites": not evaluation.is_pooled,
        },
        "method": training.details,
        "sites": sites,
        "not_admitted": dict(session.handshake.refused),
        "absent": session.handshake.absent(),
    }


def summary(session: Session, evaluation: Evaluation) -> dict[str, Any]:
    """`evaluation` is that on the test images."""
    study, roster, rounds = session.study, session.roster, session.folder.rounds()
    not_admitted = session.handshake.refused
    zero_shot = _pooled(session, evaluation, "zero_shot", with_confusion=True)
    site_scores = _site_scores(session, evaluation)
    absent = {
        site: not_admitted.get(site, Refusal.NOT_CONNECTED.value)
        for site in roster.members
        if site not in roster.nodes
    }
    swapped = {
        site: [study.classes[index] for index in reply.swapped]
        for site, reply in evaluation.found.replies.items()
        if reply.swapped and max(reply.swapped) < len(study.classes)
    }
    refusals = Counter(reason for record in rounds for reason in record["refused"].values())
    return {
        "name": study.name,
        "method": study.method,
        "backbone": study.backbone.model,
        "prompt_mode": study.backbone.prompt_mode,
        "image_size": study.backbone.image_size,
        "fingerprint": roster.fingerprint,
        "rounds_completed": rounds[-1]["round"],
        "classes": list(study.classes),
        "secure_aggregation": study.secure_aggregation,
        "unit": rounds[-1].get("unit", "image"),
        "folds": study.fold_count or None,
        "train_images": roster.images(),
        "train_counts": None if study.given_model else roster.class_totals(),
        **_pooled(session, evaluation, "global", with_confusion=True),
        "zero_shot_accuracy": zero_shot["accuracy"],
        "zero_shot": zero_shot,
        "personal": _pooled(session, evaluation, "personal", with_confusion=True),
        "missing": {**evaluation.found.refused, **absent},
        "without_counts": evaluation.withheld,
        "mean_of_sites": not evaluation.is_pooled,
        "masking_failed": "test" in session.info.count_rosters and not evaluation.found.attempt,
        "declined": declined(rounds) | _rules({**not_admitted, **evaluation.found.refused}),
        "epsilon": roster.epsilon(),
        "delta": study.privacy.delta if study.is_private else None,
        **_privacy(session, evaluation, rounds),
        "sites": {
            site: {
                "train_images": None if study.secure_aggregation else member.train_images,
                **({} if member.epsilon is None else {"epsilon": member.epsilon}),
                **({"made_model": member.made_model} if study.given_model else {}),
                **site_scores.get(site, {}),
                **({"swapped": swapped[site]} if site in swapped else {}),
                **session.strategy.state()[1].get("joining", {}).get(site, {}),
            }
            for site, member in sorted(roster.members.items())
        },
        "upload_values": rounds[-1]["upload_values"],
        "round_seconds": [record["seconds"] for record in rounds],
        "refused_updates": dict(refusals),
        "clipped_updates": clipped_updates(rounds),
        "notes": list(session.info.notes),
    }


def with_evidence(summary: dict[str, Any], evidence: dict[str, Any]) -> dict[str, Any]:
    """The clinical scores' headlines, which are `None` where no site sent what they need."""

    def headlines(scores: dict[str, Any] | None) -> dict[str, Any]:
        found = {name: (scores or {}).get(name) for name in CLINICAL}
        if limits := found["intervals"]:
            named = ("accuracy", "balanced_accuracy", *CLINICAL)
            found["intervals"] = {name: limits[name] for name in named if name in limits}
        return found

    sites = {
        site: entry | {"global": entry["global"] | headlines(evidence["sites"].get(site))}
        for site, entry in summary["sites"].items()
        if "global" in entry
    }
    more = {"sites": summary["sites"] | sites, "without_histograms": evidence["missing"]}
    return summary | headlines(evidence["pooled"]) | more


def clipped_updates(rounds: list[dict[str, Any]]) -> int:
    return sum(len(record.get("clipped", ())) for record in rounds)


def declined(rounds: list[dict[str, Any]], before: Mapping[str, str] = {}) -> dict[str, str]:
    """The rule of each site that has declined, and has not trained since."""
    rules = dict(before)
    for record in rounds:
        rules = {
            s: rule for s, rule in rules.items() if "examples" not in record["sites"].get(s, {})
        }
        rules |= _rules(
            record["not_admitted"] | record["validation"]["missing"] | record["refused"]
        )
    return rules


def privacy_unit(rounds: Sequence[Mapping[str, Any]]) -> str:
    """Of a private study. Release 0.2.0 recorded none, and its unit was the image."""
    return "patient" if all(each.get("privacy_unit") == "patient" for each in rounds) else "image"


def _privacy(
    session: Session, evaluation: Evaluation, rounds: Sequence[Mapping[str, Any]]
) -> dict[str, Any]:
    """Whom the epsilon is for, and the deviation of the noise on each pooled confusion count."""
    if session.roster.epsilon() is None:
        return {"privacy_unit": None, "score_noise": None}
    unit = "image" if session.roster.has_epsilon_by_image else privacy_unit(rounds)
    noise, groups = evaluation.noise_multiplier, session.study.prediction_task.groups_per_image
    return {"privacy_unit": unit, "score_noise": noise and noise * groups**0.5}


def _rules(reasons: dict[str, str]) -> dict[str, str]:
    return {s: why.removeprefix(DECLINED) for s, why in reasons.items() if why.startswith(DECLINED)}


def _pooled(
    session: Session, evaluation: Evaluation, kind: ModelKind, with_confusion: bool = False
) -> dict[str, Any]:
    task, found = session.study.prediction_task, evaluation.found
    counts = None if session.study.given_model else session.roster.class_totals()
    scores = pooled_scores(kind, found.replies.values(), found.masked_totals, task, counts)
    if with_confusion:
        scores["confusion"] = task.class_confusion(evaluation.pooled(kind))
    return scores


def _site_scores(session: Session, evaluation: Evaluation) -> dict[str, dict[str, Any]]:
    task = session.study.prediction_task
    return {
        site: {kind: reply.own_scores(kind, task) for kind in _SITE_MODELS}
        for site, reply in evaluation.found.replies.items()
    }
