"""A site's answer to each kind of request. `client/app.py` admits, checks and records them."""

import hashlib
from functools import partial
from typing import Any

from fedprompt.client import inference, training
from fedprompt.client.gate import disclosure
from fedprompt.client.gate.admission import Admitted
from fedprompt.client.learners.base import (
    Learner,
    LocalState,
    Received,
    Tensors,
    to_arrays,
)
from fedprompt.client.site import SiteError, failing_as, kept_state
from fedprompt.client.snapshots import Snapshot, Snapshots, model_path
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.files.storage import Arrays
from fedprompt.common.settings.loading import amend
from fedprompt.common.statistics.feature_sums import Shapes
from fedprompt.common.wire.messages import (
    EvaluateReply,
    EvaluateRequest,
    Failure,
    Hello,
    HelloRequest,
    Request,
    RoundRequest,
    TrainReply,
    TrainRequest,
)

# These may change when a study is resumed, and make no difference to a site's training.
_NOT_IN_DIGEST: dict[str, Any] = {
    "study": {"min_sites", "round_timeout", "join_timeout"},
    "masking": True,
}


def hello(admitted: Admitted, request: HelloRequest, arrays: Arrays) -> tuple[Hello, Arrays]:
    site, learner, budget = admitted.site, admitted.learner, admitted.budget
    told = admitted.told_counts()
    if untrained := admitted.untrained:
        site.observer.note(
            f"{request.study.name}: {untrained} images are not trained on, since their class has "
            "fewer patients here than the policy's min_summed_class."
        )
    reply = Hello(
        site=site.name,
        fingerprint=learner.backbone.fingerprint,
        classes=request.study.classes,
        train_images=len(admitted.parts["train"]),
        label_counts=told,
        rounds_kept=Snapshots(site.state_folder, request.study_id).rounds(),
        epsilon=budget.account.epsilon if budget else None,
    )
    return reply, to_arrays(learner.first_prompts()) if request.send_first_prompts else {}


def train(admitted: Admitted, request: TrainRequest, arrays: Arrays) -> tuple[TrainReply, Arrays]:
    site, learner, budget = admitted.site, admitted.learner, admitted.budget
    snapshots = Snapshots(site.state_folder, request.study_id)
    digest = request_digest(request, arrays)
    with failing_as(Failure.STATE):
        stored = snapshots.answered(digest, request.round, request.base_round)
    if stored:
        return stored.reply, stored.upload

    samples = admitted.parts["train"]
    received = _received(admitted, request, arrays)
    charge = budget.plan(request.round, len(samples)) if budget else None
    state = learner.begin(_kept(admitted, request), received)
    advanced = partial(site.observer.advanced, f"round {request.round}, training")
    loss = training.train(learner, state, received, samples, site.name, charge, advanced)
    with failing_as(Failure.STATE):
        spent = budget.spend(charge) if budget and charge else None
    prompts, report = learner.finish(state, received)
    reply = TrainReply(
        round=request.round,
        fingerprint=learner.backbone.fingerprint,
        examples=len(samples),
        loss=loss,
        report=report.model_copy(update={"scores": {}}) if budget else report,
        epsilon=spent,
    )
    upload = to_arrays(prompts)
    snapshot = Snapshot(to_arrays(state.prompts), to_arrays(state.memory), digest, reply, upload)
    with failing_as(Failure.STATE):
        snapshots.write(snapshot, request.base_round)
    if learner.study.spec.trains:
        outcome = f"loss {loss:.3f}" if spent is None else f"epsilon {spent:.3g} so far"
        site.observer.note(f"{request.study.name}: trained round {request.round}, {outcome}.")
    return reply, upload


def evaluate(
    admitted: Admitted, request: EvaluateRequest, arrays: Arrays
) -> tuple[EvaluateReply, Arrays]:
    site, learner, budget = admitted.site, admitted.learner, admitted.budget
    if budget and request.part == "train":
        problem = ValueError("a private study may not score its training images")
        raise SiteError(Failure.BAD_REQUEST) from problem
    samples = admitted.parts[request.part]
    received = _received(admitted, request, arrays)
    kinds = [kind for kind in request.models if kind != "zero_shot" or learner.backbone.has_text]
    classifiers = []
    for kind in kinds:
        if kind == "zero_shot":
            classifier = inference.zero_shot_classifier(learner, request.classes)
        elif kind == "personal":
            prompts = learner.personal_prompts(_kept(admitted, request), received)
            classifier = learner.classifier(prompts, request.classes)
            _keep_models(admitted, request, arrays, to_arrays(prompts))
        else:
            classifier = learner.classifier(received.prompts, request.classes)
        classifiers.append(classifier)
    advanced = partial(site.observer.advanced, f"round {request.round}, scoring")
    found = inference.confusions(learner, classifiers, samples, request.classes, advanced)
    statistics = dict(zip(kinds, found, strict=True))
    if request.masking and request.part == "test" and "global" in statistics and samples:
        own = learner.task.scores(statistics["global"])["balanced_accuracy"] or 0
        site.observer.note(f"{request.study.name}: balanced accuracy at this site {own:.1%}.")
    return disclosure.evaluation(request, statistics, site.policy), {}


def _received(admitted: Admitted, request: RoundRequest, arrays: Arrays) -> Received:
    if request.study.anchors == "measured" and not (request.codebook and request.codebook.measured):
        raise SiteError(Failure.BAD_REQUEST) from ValueError("the request lacks the anchors")
    learner = admitted.learner
    counts = () if request.study.is_private else admitted.label_counts
    vectors = request.vectors if isinstance(request, TrainRequest) else {}
    if request.masking and isinstance(request, TrainRequest):
        site = admitted.site.name
        vectors = vectors | learner.own_vectors(site, request.round, admitted.told_counts())
    absent = []
    if counts and learner.task.is_multi:
        absent = (learner.task.encode_targets(admitted.parts["train"]) == 0).sum(0).tolist()
    prompts, images = checked(arrays, learner, learner.shapes), len(admitted.parts["train"])
    return Received(prompts, counts, request.round, vectors, absent, images)


def _keep_models(
    admitted: Admitted, request: EvaluateRequest, shared: Arrays, personal: Arrays
) -> None:
    site, learner = admitted.site, admitted.learner
    if not site.keeps_models:
        return
    study = amend(request.study, {"backbone.fingerprint": learner.backbone.fingerprint})
    with failing_as(Failure.STATE):
        snapshots = Snapshots(site.state_folder, request.study_id)
        snapshots.folder.mkdir(mode=0o700, exist_ok=True)
        for is_personal, prompts in ((True, personal), (False, shared)):
            model = ModelFile(prompts, study, request.codebook, request.round)
            model.write(model_path(snapshots.folder, is_personal))


def _kept(admitted: Admitted, request: RoundRequest) -> LocalState | None:
    with failing_as(Failure.STATE):
        return kept_state(
            admitted.site.state_folder, request.study_id, request.base_round, admitted.learner
        )


def checked(arrays: Arrays, learner: Learner, shapes: Shapes) -> Tensors:
    """The coordinator's tensors, if they are those that this study needs and nothing else."""
    with failing_as(Failure.BAD_REQUEST):
        prompts = learner.tensors(arrays)
        if {name: array.shape for name, array in arrays.items()} != shapes:
            raise ValueError("the coordinator's tensors are not this study's prompts")
        if not all(value.isfinite().all() for value in prompts.values()):
            raise ValueError("the coordinator's prompts are not finite")
        return prompts


def request_digest(request: Request, arrays: Arrays) -> str:
    digest = hashlib.sha256(request.model_dump_json(exclude=_NOT_IN_DIGEST).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
