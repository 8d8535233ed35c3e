"""What a round's line and the summary say."""

from collections import Counter
from typing import Any

from fedprompt.common import metrics
from fedprompt.common.wire.messages import ModelKind
from fedprompt.server.run_folder import RunInfo, timestamp
from fedprompt.strategies.base import PromptStrategy
from fedprompt.strategies.screening import DECLINED, Refusal

_SITE_MODELS: tuple[ModelKind, ...] = ("global", "personal")


def round_record(strategy: PromptStrategy, number: int, seconds: float) -> dict[str, Any]:
    training = strategy.training
    sites: dict[str, dict[str, Any]] = {
        update.site: {
            "examples": update.reply.examples,
            "loss": update.reply.loss,
            "digests": training.digests[update.site],
            **({"diagnostics": update.reply.report.scores} if update.reply.report.scores else {}),
        }
        for update in training.updates
    }
    for site, scores in _site_scores(strategy).items():
        sites.setdefault(site, {})["validation"] = scores
    for site, member in strategy.roster.members.items():
        if member.epsilon is not None:
            sites.setdefault(site, {})["epsilon"] = member.epsilon
    return {
        "round": number,
        "finished": timestamp(),
        "seconds": round(seconds, 3),
        "invited": len(training.updates) + len(training.refused),
        "accepted": len(training.updates),
        "refused": training.refused,
        "clipped": training.clipped,
        "epsilon": strategy.roster.epsilon(),
        "loss": training.loss(),
        "upload_values": strategy.upload_values(),
        "validated": strategy.wants_validation(number),
        "validation": {
            **_pooled(strategy, "global"),
            "personal": _pooled(strategy, "personal"),
            "missing": strategy.evaluation.refused,
            "without_counts": _without_counts(strategy),
        },
        "method": training.details,
        "sites": sites,
    }


def summary(
    strategy: PromptStrategy,
    info: RunInfo,
    rounds: list[dict[str, Any]],
    not_admitted: dict[str, str],
) -> dict[str, Any]:
    """To be called when the strategy's latest evaluation is the one on the test parts."""
    study, roster = info.study, strategy.roster
    zero_shot = _pooled(strategy, "zero_shot", with_confusion=True)
    site_scores = _site_scores(strategy)
    absent = {
        site: not_admitted.get(site, Refusal.NOT_CONNECTED.value)
        for site in roster.members
        if site not in roster.nodes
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
        "train_counts": roster.class_totals(),
        **_pooled(strategy, "global", with_confusion=True),
        "zero_shot_accuracy": zero_shot["accuracy"],
        "zero_shot": zero_shot,
        "personal": _pooled(strategy, "personal", with_confusion=True),
        "missing": strategy.evaluation.refused | absent,
        "without_counts": _without_counts(strategy),
        "declined": declined(rounds) | _rules(not_admitted | strategy.evaluation.refused),
        "epsilon": roster.epsilon(),
        "delta": study.privacy.delta if study.is_private else None,
        "sites": {
            site: {
                "train_images": member.train_images,
                **({} if member.epsilon is None else {"epsilon": member.epsilon}),
                **site_scores.get(site, {}),
            }
            for site, member in sorted(roster.members.items())
        },
        "upload_values": rounds[-1]["upload_values"],
        "round_seconds": [record["seconds"] for record in rounds],
        "refused_updates": dict(refusals),
        "clipped_updates": clipped_updates(rounds),
        "notes": list(info.notes),
    }


def clipped_updates(rounds: list[dict[str, Any]]) -> int:
    return sum(len(record.get("clipped", ())) for record in rounds)


def declined(rounds: list[dict[str, Any]]) -> dict[str, str]:
    """The rule of each site that has declined, and has not trained since."""
    rules: dict[str, str] = {}
    for record in rounds:
        rules = {
            s: rule for s, rule in rules.items() if "examples" not in record["sites"].get(s, {})
        }
        rules |= _rules(
            record["not_admitted"] | record["validation"]["missing"] | record["refused"]
        )
    return rules


def _rules(reasons: dict[str, str]) -> dict[str, str]:
    return {s: why.removeprefix(DECLINED) for s, why in reasons.items() if why.startswith(DECLINED)}


def _without_counts(strategy: PromptStrategy) -> list[str]:
    return [site for site, reply in strategy.evaluation.replies.items() if reply.confusions is None]


def _pooled(
    strategy: PromptStrategy, kind: ModelKind, with_confusion: bool = False
) -> dict[str, Any]:
    replies = strategy.evaluation.replies.values()
    counts = metrics.pool(reply.counts(kind) for reply in replies)
    totals = strategy.roster.class_totals()
    tiers = metrics.tiers(totals) if totals else [""] * len(strategy.study.classes)
    scores = metrics.scores(counts, strategy.study.classes, tiers)
    return scores | ({"confusion": counts} if with_confusion else {})


def _site_scores(strategy: PromptStrategy) -> dict[str, dict[str, Any]]:
    classes = strategy.study.classes
    result: dict[str, dict[str, Any]] = {}
    for site, reply in strategy.evaluation.replies.items():
        result[site] = {}
        for kind in _SITE_MODELS:
            scores = metrics.scores(reply.counts(kind), classes, [""] * len(classes))
            if reply.confusions is None:
                scores = reply.scores.get(kind, {}) | {"images": None}
            result[site][kind] = {name: scores.get(name) for name in ("images", *metrics.HEADLINE)}
    return result
