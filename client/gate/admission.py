"""The way into a site. Every query is held against the policy, approvals and earlier releases."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from flwr.app import RecordDict

from fedprompt.client.data.dataset import Sample, images_of
from fedprompt.client.gate import disclosure
from fedprompt.client.gate.approval import Approvals
from fedprompt.client.gate.approval_text import describe_study, describe_survey
from fedprompt.client.gate.overlap import Overlap
from fedprompt.client.gate.policy import DeclinedError
from fedprompt.client.inference import model_shapes
from fedprompt.client.learners.base import Learner
from fedprompt.client.privacy import enforcement
from fedprompt.client.privacy.budget import Budget
from fedprompt.client.privacy.counts import patient_label_counts
from fedprompt.client.secagg import keys, roster
from fedprompt.client.site import Inventory, Parts, Site, SiteError, bad_request, failing_as
from fedprompt.common.files.storage import Arrays
from fedprompt.common.queries.base import Layout, Query
from fedprompt.common.queries.greeting import KeyQuery
from fedprompt.common.queries.sums import needed_sums, sum_shapes
from fedprompt.common.queries.survey import SurveyQuery
from fedprompt.common.queries.training import TrainQuery
from fedprompt.common.wire.messages import PARTS, Failure, Rule


@dataclass(frozen=True)
class Admitted:
    """What an answer may work with. There is no other way to the site's images."""

    site: Site
    query: Query
    layout: Layout
    learner: Learner
    parts: Parts
    # The training images whose features the study sums, if it does.
    summed: Sequence[Sample] | None
    # How many training images the policy keeps out of `parts`.
    untrained: int
    label_counts: tuple[int, ...]
    # `None` unless the study is private.
    budget: Budget | None
    # Whether the noise takes the place of the rules for small classes and for sums.
    is_noised: bool
    overlap: Overlap
    # Lasts from one message to the next, and never reaches a disk.
    memory: RecordDict
    # For the masks of this query's attempt.
    key: X25519PrivateKey | None = None

    @property
    def absent_counts(self) -> tuple[int, ...]:
        """How many training images are known not to have each class."""
        task = self.learner.task
        targets = task.encode_targets(self.parts["train"])
        return tuple((task.known(targets) & ~task.positives(targets)).sum(0).tolist())

    def told_counts(self) -> tuple[int, ...] | None:
        """The label counts as they may leave."""
        study, policy = self.query.study, self.site.policy
        if self.budget is None:
            return self._coarse_counts if policy.label_counts else None
        if not study.needs_label_counts:
            return None
        with failing_as(Failure.STATE):
            noised = self.budget.histogram(
                patient_label_counts(self.parts["train"], self.learner.task)
            )
        return tuple(count if count >= policy.min_count else 0 for count in noised)

    @property
    def told_size(self) -> int:
        """The number of training images. The exact one would give the coarsened counts away.

        Under privacy it is the noised number of training patients.
        """
        if self.budget:
            with failing_as(Failure.STATE):
                return self.budget.draw_size(disclosure.count_patients(self.parts["train"]))
        added = sum(self._coarse_counts) - sum(self.label_counts)
        return len(self.parts["train"]) + added

    @cached_property
    def _coarse_counts(self) -> tuple[int, ...]:
        return disclosure.coarse_counts(self.parts["train"], self.learner.task, self.site.policy)

    @cached_property
    def gives_exact_counts(self) -> bool:
        """Of held-out images without masks, which must not lift a peer's mask either."""
        with failing_as(Failure.STATE):
            return self.site.policy.allows_exact_counts and not self.overlap.hides_a_peer()

    def require_approval(self, conflicts: Sequence[str] = ()) -> None:
        """Also where the policy asks for none: one approved for its conflicts can be withdrawn."""
        was_declined = Approvals(self.site.state_folder).was_declined(self.query.study_id)
        if self.site.policy.approval or conflicts or was_declined:
            describe = partial(
                describe_study,
                self.query,
                self.learner,
                self.site.policy,
                self.is_noised,
                conflicts,
            )
            _require_approval(self.site, self.query, describe, conflicts)

    def offers_projections(self) -> bool:
        """Whether sums of the validation images' projected features may leave."""
        study = self.query.study
        if not self.site.policy.offers_features(study) or study.is_private:
            return False
        with failing_as(Failure.STATE):
            return not self.overlap.projections_conflict()


def admit(site: Site, query: Query, given: Arrays, memory: RecordDict) -> Admitted:
    """Every query passes: a coordinator may skip the greeting or change the study."""
    study, attempt = query.study, query.masking
    is_about_masks = bool(attempt) or isinstance(query, KeyQuery)
    site.policy.check_study(study)
    if query.roster and not study.secure_aggregation and not is_about_masks:
        raise bad_request("this study is not masked")
    if study.secure_aggregation or query.roster:
        roster.check(site, query)
    try:
        admitted = _prepare(site, query, given, memory)
        with failing_as(Failure.STATE):
            conflicts = admitted.overlap.conflicts()
    except (SiteError, DeclinedError):  # Until it is approved, a study learns not even this.
        if site.policy.approval:
            _require_approval(
                site, query, partial(describe_study, query, None, site.policy, False, ())
            )
        raise
    if study.secure_aggregation:
        conflicts = [*roster.change_warnings(site, query), *conflicts]
    admitted.require_approval(conflicts)
    if study.secure_aggregation:
        roster.remember(site, query)
        if query.is_maskable and not attempt:
            raise DeclinedError(Rule.MASKING, "a masked study asks for a reply without a mask")
    elif is_about_masks and not (query.roster and admitted.overlap.part):
        raise bad_request("this study masks nothing but the counts of held-out images")
    key = keys.take_key(site, memory, query, attempt) if attempt else None
    if {name: array.shape for name, array in given.items()} != query.given_shapes(admitted.layout):
        raise bad_request("the coordinator's tensors are not those of this query")
    if not all(np.isfinite(array).all() for array in given.values()):
        raise bad_request("the coordinator's tensors are not finite")
    if admitted.budget:
        enforcement.require_payable(query, admitted.layout, site.has_policy)
        _check_private_size(admitted)
    with failing_as(Failure.STATE):
        site.keep_cohort()
    return replace(admitted, key=key)


def admit_survey(site: Site, query: SurveyQuery) -> Inventory:
    """A survey needs no backbone and no split, and is held against the policy and the approvals."""
    site.policy.check_survey()
    if query.masking or query.roster or site.inventory_for is None:
        raise bad_request("only a real site answers a survey, and without masks")
    require_survey_approval(site, query)
    with failing_as(Failure.DATA):
        return site.inventory_for(query.study)


def require_survey_approval(site: Site, query: SurveyQuery) -> None:
    if site.policy.approval or Approvals(site.state_folder).was_declined(query.study_id):
        _require_approval(site, query, partial(describe_survey, query, site.policy))


def _check_private_size(admitted: Admitted) -> None:
    """It comes last, since drawing the size costs privacy. Slight noise leaves the exact rules."""
    policy, size, summed = admitted.site.policy, admitted.told_size, admitted.summed
    if admitted.is_noised:
        enforcement.check_noised_size(size, policy, summed is not None)
        return
    train = admitted.parts["train"]
    if summed is not None:
        disclosure.check_summed(summed, policy)
    policy.check_sizes(0, len(images_of(train)), disclosure.count_patients(train))


def _prepare(site: Site, query: Query, given: Arrays, memory: RecordDict) -> Admitted:
    study, policy, budget, summed = query.study, site.policy, None, None
    learner = site.learner.serving(query, site.encoder_for)
    if study.is_private and not study.given_model:
        with failing_as(Failure.STATE):
            budget = Budget(site.state_folder, policy, query)
        # The cohort would be found changed, but only if it has a patient of the changed class.
        if budget.account.selection not in (None, budget.selection):
            raise bad_request("a private study cannot change its classes or how its data is read")
    with failing_as(Failure.DATA):
        parts = dict(site.parts_for(query))
    every = [sample for part in PARTS for sample in parts.get(part, ())]
    if isinstance(query, TrainQuery) and (study.given_model or study.fold_count):
        raise bad_request("this study trains nothing")
    if study.given_model:
        parts = {"train": [], "validation": [], "test": every}
    elif budget and site.has_policy:
        parts = dict(enforcement.disjoint_parts(parts))
    is_noised = budget is not None and policy.trusts_noise(study, budget.spent_elsewhere)
    offered = len(parts["train"])
    if study.spec.trains and not study.given_model and site.has_policy and not is_noised:
        disclosure.check_training(learner, policy)
        fewest = policy.min_summed_class
        parts["train"] = disclosure.without_small_classes(parts["train"], learner.task, fewest)
        if disclosure.has_class_weights(learner):
            policy.check_feature_sums(study)
            summed = parts["train"] = disclosure.summable(parts["train"], study, policy, False)
    if study.sums_features:
        summed = disclosure.summable(parts["train"], study, policy, is_noised)
        parts["train"] = parts["train"] if study.spec.trains else summed
    if study.fold_count:
        # Projected features of the cases that the sums lack would show in the difference.
        parts |= {"validation": parts["train"], "test": every}
    train, counts = parts["train"], learner.task.label_counts(parts["train"])
    values = 0 if study.given_model else sum(map(math.prod, learner.shapes.values()))
    used = every if study.given_model else train
    if budget:
        policy.check_values(values)
    else:
        policy.check_sizes(values, len(images_of(used)), disclosure.count_patients(used))
    for kind in needed_sums(study)[:1]:  # So that it declines now, not after its frozen pass.
        shapes = sum_shapes(kind, study, learner.summed_width)
        policy.check_values(sum(map(math.prod, shapes.values())))
    if budget and not budget.account.charges:  # A site that cannot afford one round stays out.
        size = study.training.batch_size  # Any size costs about the same, and its own is secret.
        _ = budget.plan(1, size) if study.spec.trains else budget.plan_release(1)
    # A given model may be a site's personal one.
    model = model_shapes(learner, given if study.given_model else ())
    layout = Layout(model, learner.summed_width, given)
    overlap = Overlap(site, learner, query, given, every, parts, None if is_noised else summed)
    untrained = offered - len(train)
    return Admitted(
        *(site, query, layout, learner, parts, summed, untrained),
        *(counts, budget, is_noised, overlap, memory),
    )


def _require_approval(
    site: Site,
    query: Query,
    describe: Callable[[], dict[str, list[str]]],
    conflicts: Sequence[str] = (),
) -> None:
    approvals = Approvals(site.state_folder)
    with failing_as(Failure.STATE):
        verdict = approvals.verdict(code := approvals.code_of(query), conflicts)
        is_new = verdict == "waiting" and approvals.propose(code, query, describe())
    advice = f"To decide: fedprompt studies {site.state_folder}"
    if is_new:
        site.observer.note(f"The study {query.study.name} needs a decision. {advice}")
    if verdict == "declined" or (verdict == "waiting" and not (site.policy.approval or conflicts)):
        raise DeclinedError(Rule.APPROVAL, "the hospital has declined it")
    if verdict == "waiting" and site.policy.approval:
        raise DeclinedError(Rule.AWAITING_APPROVAL, advice)
    if verdict == "waiting":
        raise DeclinedError(Rule.OVERLAP, f"{conflicts[0]} {advice}")
