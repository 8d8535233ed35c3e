"""A private study's scores: noised confusion counts, and what follows from them."""

import hashlib
import json
from collections.abc import Mapping
from functools import partial

from fedprompt.client import inference
from fedprompt.client.answers.local_scores import keep_own_scores
from fedprompt.client.gate.admission import Admitted
from fedprompt.client.learners.base import Classifier
from fedprompt.client.privacy.accounting import epsilon
from fedprompt.client.privacy.budget import Budget
from fedprompt.client.privacy.counts import noise_confusion, patient_confusion
from fedprompt.client.site import failing_as
from fedprompt.common import migrations
from fedprompt.common.files import storage
from fedprompt.common.files.storage import Arrays
from fedprompt.common.queries.evaluation import EvaluateQuery, EvaluateReply, ModelKind, Noise
from fedprompt.common.statistics.evidence.coarse import DECIMALS, round_size
from fedprompt.common.tasks.scores import HEADLINE
from fedprompt.common.wire.messages import Failure, digests


def noised_reply(
    admitted: Admitted,
    budget: Budget,
    query: EvaluateQuery,
    model: Arrays,
    classifiers: Mapping[ModelKind, Classifier],
) -> EvaluateReply:
    """A repeated query gets the stored counts, and costs nothing."""
    site, task = admitted.site, admitted.learner.task
    path = site.state_folder / query.study_id / f"counts-{_digest(query, model)}.json"

    def store(drawn: EvaluateReply) -> None:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        storage.write_json(path, drawn.model_dump(mode="json"), migrations.SENT_COUNTS)

    if not path.exists():
        draw = partial(_draw_counts, admitted, budget, query, classifiers)
        site.compute_and_store(str(path), draw, store)
    with failing_as(Failure.STATE):
        reply = EvaluateReply.model_validate(storage.read_json(path, migrations.SENT_COUNTS))
    reply = reply.model_copy(update={"epsilon": budget.account.epsilon})
    if admitted.gives_exact_counts and not query.masking:
        return reply
    scores = {kind: task.scores(reply.confusion(kind)) for kind in reply.confusions or ()}
    told = {kind: own for kind, own in scores.items() if own["images"] >= site.policy.min_count}
    rounded = {
        kind: {name: round(own[name], DECIMALS) for name in HEADLINE if own[name] is not None}
        for kind, own in told.items()
    }
    size = next((round_size(own["images"]) for own in told.values()), None)
    return reply.model_copy(update={"scores": rounded, "images": size})


def _digest(query: EvaluateQuery, model: Arrays) -> str:
    """Without the settings that a resumed study may change, such as its epsilon."""
    study = query.study
    asked = [query.part, query.round, query.base_round, query.models, study.task, study.classes]
    return hashlib.sha256(json.dumps([asked, digests(model)], sort_keys=True).encode()).hexdigest()


def _draw_counts(
    admitted: Admitted,
    budget: Budget,
    query: EvaluateQuery,
    classifiers: Mapping[ModelKind, Classifier],
) -> EvaluateReply:
    learner, task, study = admitted.learner, admitted.learner.task, query.study
    samples = list(filter(task.covers, admitted.parts[query.part]))
    # Without training, the personal model is the global one, which is not paid for twice.
    is_alike = not study.spec.trains and "global" in classifiers
    kinds = [kind for kind in classifiers if kind != "personal" or not is_alike]
    charge = budget.plan_scores(query.part, query.round, max(1, len(kinds)))
    advanced = partial(admitted.site.observer.advanced, f"round {query.round}, scoring")
    decided = inference.decisions(
        learner, [_finite(classifiers[k]) for k in kinds], samples, advanced
    )
    targets = task.encode_targets(samples)
    keep_own_scores(
        admitted,
        query,
        {k: task.confusion(targets, d) for k, d in zip(kinds, decided, strict=True)},
    )
    counts = {
        kind: noise_confusion(patient_confusion(samples, own, task), task, charge.noise_multiplier)
        for kind, own in zip(kinds, decided, strict=True)
    }
    with failing_as(Failure.STATE):
        budget.spend(charge, query.part)
    spent = epsilon(budget.account.parts()[query.part], study.privacy.delta)
    return EvaluateReply(
        round=query.round,
        confusions={k: counts[k if k in counts else "global"].cells for k in classifiers},
        noise=Noise(
            part=query.part, multiplier=charge.noise_multiplier, models=charge.steps, epsilon=spent
        ),
    )


def _finite(classifier: Classifier) -> Classifier:
    """A failure would tell that some image makes the coordinator's model overflow."""
    return lambda samples: classifier(samples).nan_to_num()
