"""The one check of every request, and of every reply, against the site's policy and its budget."""

import math
from dataclasses import dataclass

from fedprompt.client import disclosure
from fedprompt.client.learners.base import (
    Learner,
)
from fedprompt.client.policy import DeclinedError
from fedprompt.client.privacy.budget import Budget
from fedprompt.client.site import Parts, Site, failing_as
from fedprompt.common.files.storage import Arrays
from fedprompt.common.wire.messages import (
    Failure,
    Request,
    Rule,
)


@dataclass(frozen=True)
class Admitted:
    """What an answer may work with. There is no other way to the site's images."""

    site: Site
    learner: Learner
    parts: Parts
    label_counts: tuple[int, ...]
    # `None` unless the study is private.
    budget: Budget | None


def admit(site: Site, request: Request) -> Admitted:
    """Every request passes: a coordinator may skip hello or change the study."""
    study, policy, budget = request.study, site.policy, None
    policy.check_study(study)
    learner = site.learner.serving(request, site.encoder_for)
    with failing_as(Failure.DATA):
        parts = site.parts_for(study)
    counts = study.task.label_counts(sample.label for sample in parts["train"])
    policy.check_sizes(sum(map(math.prod, learner.shapes.values())), sum(counts))
    disclosure.check_counts(counts, study, policy)
    if study.is_private:
        with failing_as(Failure.STATE):
            budget = Budget(site.state_folder, policy, request)
        if not budget.account.charges:
            budget.plan(1, sum(counts))  # A site that cannot afford one round stays out altogether.
    return Admitted(site, learner, parts, counts, budget)


def release(admitted: Admitted, arrays: Arrays) -> None:
    """The policy has judged the study by its prompts, so no other tensor may leave."""
    learner = admitted.learner
    if any(learner.shapes.get(name) != array.shape for name, array in arrays.items()):
        raise DeclinedError(
            Rule.METHODS, f"{learner.study.method} would send more than its prompts"
        )
