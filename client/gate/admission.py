"""The one check of every request and reply: against the policy, consent, and earlier releases."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from flwr.app import RecordDict

from fedprompt.client.gate import approval as consent
from fedprompt.client.gate import disclosure
from fedprompt.client.gate.approval_text import described
from fedprompt.client.gate.overlap import Overlap
from fedprompt.client.gate.policy import DeclinedError, Policy
from fedprompt.client.learners.base import Learner
from fedprompt.client.privacy.budget import Budget
from fedprompt.client.secagg import roster
from fedprompt.client.site import Parts, Site, SiteError, failing_as
from fedprompt.common.files.storage import Arrays
from fedprompt.common.statistics.feature_sums import SumKind, sent_shapes
from fedprompt.common.wire.messages import (
    PARTS,
    Body,
    Failure,
    Request,
    Rule,
    ScoreRequest,
    Summed,
    TrainRequest,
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
    # Lasts from one message to the next, and never reaches a disk.
    memory: RecordDict
    overlap: Overlap
    # How many training images the policy keeps out of `parts`.
    untrained: int

    def told_counts(self) -> tuple[int, ...] | None:
        """The label counts as they may leave."""
        with failing_as(Failure.STATE):
            study, policy = self.learner.study, self.site.policy
            return disclosure.label_counts(self.label_counts, study, policy, self.budget)

    def require_consent(self, request: Request, conflicts: Sequence[str] = ()) -> None:
        """Also where the policy asks for none: one approved for its conflicts can be withdrawn."""
        was_declined = consent.Consent(self.site.state_folder).was_declined(request.study_id)
        if self.site.policy.approval or conflicts or was_declined:
            _require_consent(self.site, request, self.learner, conflicts)

    def offers_projections(self) -> bool:
        """Whether sums of the validation images' projected features may leave."""
        study = self.learner.study
        if not self.site.policy.offers_features(study) or study.is_private:
            return False
        with failing_as(Failure.STATE):
            return not self.overlap.projections_conflict()


def admit(site: Site, request: Request, arrays: Arrays, memory: RecordDict) -> Admitted:
    """Every request passes: a coordinator may skip hello or change the study."""
    site.policy.check_study(request.study)
    if request.study.secure_aggregation:
        roster.check(site, request)
    try:
        admitted = _admitted(site, request, arrays, memory)
        with failing_as(Failure.STATE):
            conflicts = admitted.overlap.conflicts()
    except (SiteError, DeclinedError):  # Until it is approved, a study learns not even this.
        if site.policy.approval:
            _require_consent(site, request, None, ())
        raise
    admitted.require_consent(request, conflicts)
    if request.study.secure_aggregation:
        roster.remember(site, request)
    return admitted


def _admitted(site: Site, request: Request, arrays: Arrays, memory: RecordDict) -> Admitted:
    study, policy, budget = request.study, site.policy, None
    learner = site.learner.serving(request, site.encoder_for)
    with failing_as(Failure.DATA):
        parts = site.parts_for(study)
    every = [sample for part in PARTS for sample in parts.get(part, ())]
    summed, offered = None, len(parts["train"])
    if study.given_model:
        if isinstance(request, TrainRequest):
            raise SiteError(Failure.BAD_REQUEST) from ValueError("this study trains nothing")
        parts = {"train": [], "validation": [], "test": every}
    elif study.spec.trains and site.has_policy:
        disclosure.check_training(learner, policy)
        parts = {**parts, "train": disclosure.trainable(parts["train"], study, policy)}
        if disclosure.sends_class_weights(learner, policy):
            policy.check_feature_sums(study)
            summed = parts["train"] = disclosure.summable(parts["train"], study, policy)
    counts = study.prediction_task.label_counts(parts["train"])
    values = 0 if study.given_model else sum(map(math.prod, learner.shapes.values()))
    policy.check_sizes(values, len(every if study.given_model else parts["train"]))
    disclosure.check_counts(counts, study, policy)
    if study.sums_features:
        _check_size_of_sums(learner, policy)
        summed = disclosure.summable(parts["train"], study, policy)
    if study.is_private and not study.given_model:
        with failing_as(Failure.STATE):
            budget = Budget(site.state_folder, policy, request)
        # A site that cannot afford one round stays out altogether.
        if not budget.account.charges and study.spec.trains:
            budget.plan(1, len(parts["train"]))
        elif not budget.account.charges:
            budget.plan_release(1)
    overlap = Overlap(site, learner, request, arrays, every, parts, summed)
    untrained = 0 if study.given_model else offered - len(parts["train"])
    return Admitted(site, learner, parts, counts, budget, memory, overlap, untrained)


def _check_size_of_sums(learner: Learner, policy: Policy) -> None:
    """So that a site declines at once, and not after its frozen pass."""
    kind: SumKind = "moments" if learner.study.spec.sums_features else "classes"
    shapes = sent_shapes(kind, learner.task.groups, learner.summed_width)
    policy.check_values(sum(map(math.prod, shapes.values())))


def _require_consent(
    site: Site, request: Request, learner: Learner | None, conflicts: Sequence[str]
) -> None:
    record, name = consent.Consent(site.state_folder), request.study.name
    with failing_as(Failure.STATE):
        verdict = record.verdict(code := consent.code_of(request), conflicts)
        is_new = verdict == "waiting" and record.propose(
            code, request, described(request, learner, site.policy, conflicts)
        )
    advice = f"To decide: fedprompt studies {site.state_folder}"
    if is_new:
        site.observer.note(f"The study {name} needs a decision. {advice}")
    if verdict == "declined" or (verdict == "waiting" and not (site.policy.approval or conflicts)):
        raise DeclinedError(Rule.APPROVAL, "the hospital has declined it")
    if verdict == "waiting" and site.policy.approval:
        raise DeclinedError(Rule.AWAITING_APPROVAL, advice)
    if verdict == "waiting":
        raise DeclinedError(Rule.OVERLAP, f"{conflicts[0]} {advice}")


def release(admitted: Admitted, request: Request, body: Body, arrays: Arrays) -> None:
    """No tensor may leave but the prompts that the policy has judged, and sums that it allows."""
    learner, policy, study = admitted.learner, admitted.site.policy, request.study
    # A site that withholds its histograms adds zeros to a masked sum.
    has_values = not request.masking or any(array.any() for array in arrays.values())
    if isinstance(body, Summed):
        policy.check_values(sum(array.size for array in arrays.values()))
        if not isinstance(request, ScoreRequest):
            policy.check_feature_sums(study)
        elif has_values:
            policy.check_histograms()
    elif any(learner.shapes.get(name) != array.shape for name, array in arrays.items()):
        raise DeclinedError(Rule.METHODS, f"{study.method} would send more than its prompts")
    admitted.require_consent(request)  # It may have been withdrawn during the work.
    has_projections = (
        isinstance(request, ScoreRequest)
        and request.question.kind == "signals"
        and bool(arrays["signals"].any())
    )
    if has_projections and not admitted.offers_projections():
        raise DeclinedError(Rule.FEATURE_SUMS, "the study asks for sums of projected features")
    with failing_as(Failure.STATE):
        admitted.overlap.record(has_projections)
