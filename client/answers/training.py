"""A site's answers to the greeting and to a round of training."""

from dataclasses import replace
from functools import partial

from fedprompt.client import training
from fedprompt.client.gate.admission import Admitted
from fedprompt.client.gate.disclosure import count_patients
from fedprompt.client.gate.release import Answer
from fedprompt.client.learners.base import LocalState, Received, to_arrays
from fedprompt.client.site import bad_request, failing_as, kept_state
from fedprompt.client.snapshots import Snapshot, Snapshots
from fedprompt.common.files.storage import Arrays
from fedprompt.common.queries.base import RoundQuery
from fedprompt.common.queries.greeting import Hello, HelloQuery
from fedprompt.common.queries.training import TrainQuery, TrainReply, UpdateSums
from fedprompt.common.wire.messages import Failure
from fedprompt.strategies.base import new_strategy
from fedprompt.strategies.roster import Roster
from fedprompt.strategies.screening import Update


def hello(admitted: Admitted, query: HelloQuery, given: Arrays) -> Answer:
    site, learner, budget = admitted.site, admitted.learner, admitted.budget
    counts = admitted.told_counts()
    if admitted.untrained:
        site.observer.note(
            f"{query.study.name}: {admitted.untrained} images are not trained on, since their "
            "class has too few patients here. The policy's min_summed_class sets that limit. For "
            "sums of features, its min_count applies too."
        )
    several = [case for part in admitted.parts.values() for case in part if len(case.images) > 1]
    reply = Hello(
        site=site.name,
        fingerprint=learner.backbone.fingerprint,
        classes=query.study.classes,
        train_images=admitted.told_size,
        label_counts=counts,
        has_cases=not budget and count_patients(several) >= site.policy.min_count,
        made_model=site.made_model(query.study),
        rounds_kept=Snapshots(site.state_folder, query.study_id).rounds(),
        epsilon=budget.account.epsilon if budget else None,
        privacy_unit=budget.account.unit if budget else None,
        exact_counts=admitted.gives_exact_counts,
        public_key=site.public_key if site.policy.label_counts else None,
    )
    return Answer(reply, to_arrays(learner.first_prompts()) if query.send_first_prompts else {})


def train(admitted: Admitted, query: TrainQuery, model: Arrays) -> Answer:
    """A repeated query gets the stored reply, so that no privacy is spent twice."""
    site = admitted.site
    snapshots, digest = Snapshots(site.state_folder, query.study_id), query.digest(model)
    with failing_as(Failure.STATE):
        snapshot = snapshots.answered(digest, query.round, query.base_round)
    if snapshot is None:
        snapshot = site.compute_and_store(
            digest,
            partial(_train, admitted, query, model, digest),
            partial(snapshots.write, base_round=query.base_round),
        )
    reply, upload = snapshot.reply, snapshot.upload
    if not query.masking:
        return Answer(reply, upload)
    # The coordinator cannot weigh a masked update, so the site does, by the method's own rule.
    roster = Roster()
    roster.admit(site.name, 0, admitted.told_counts() or (), reply.examples)
    strategy = new_strategy(query.study, query.study_id, roster, query.codebook)
    buckets = strategy.buckets(Update(site.name, reply, upload))
    return Answer(reply, upload, UpdateSums.of(query, model, reply, buckets).arrays())


def _train(admitted: Admitted, query: TrainQuery, model: Arrays, digest: str) -> Snapshot:
    site, learner, budget = admitted.site, admitted.learner, admitted.budget
    samples, vectors = (
        admitted.parts["train"],
        query.vectors | query.site_vectors.get(site.name, {}),
    )
    if budget and (noised := admitted.told_counts()):
        vectors["counts"] = list(map(float, noised))
    got = replace(received(admitted, query, model), vectors=vectors)
    charge = budget.plan(query.round, admitted.told_size) if budget else None
    state = learner.begin(local_state(admitted, query), got)
    advanced = partial(site.observer.advanced, f"round {query.round}, training")
    smallest = site.policy.smallest_batch(query.study, len(samples))
    name = site.shuffling_name(query)
    loss = training.train(learner, state, got, samples, name, charge, advanced, smallest)
    with failing_as(Failure.STATE):
        spent = budget.spend(charge) if budget and charge else None
    prompts, report = learner.finish(state, got)
    reply = TrainReply(
        round=query.round,
        fingerprint=learner.backbone.fingerprint,
        examples=admitted.told_size,
        loss=loss,
        report=report.model_copy(update={"scores": {}}) if budget else report,
        epsilon=spent,
    )
    if query.study.spec.trains:
        outcome = f"loss {loss:.3f}" if spent is None else f"epsilon {spent:.3g} so far"
        site.observer.note(f"{query.study.name}: trained round {query.round}, {outcome}.")
    kept = to_arrays(state.prompts), to_arrays(state.memory)
    return Snapshot(*kept, digest, reply, to_arrays(prompts))


def received(admitted: Admitted, query: RoundQuery, model: Arrays) -> Received:
    """Under privacy it has no exact counts, so that none can shape the model."""
    if query.study.anchors == "measured" and not (query.codebook and query.codebook.measured):
        raise bad_request("the query lacks the anchors")
    prompts, size = admitted.learner.tensors(model), len(admitted.parts["train"])
    if query.study.is_private:
        return Received(prompts, (), query.round, train_images=admitted.told_size)
    return Received(prompts, admitted.label_counts, query.round, {}, admitted.absent_counts, size)


def local_state(admitted: Admitted, query: RoundQuery) -> LocalState | None:
    folder = admitted.site.state_folder
    with failing_as(Failure.STATE):
        return kept_state(folder, query.study_id, query.base_round, admitted.learner)
