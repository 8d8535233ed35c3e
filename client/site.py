"""A site's answers to the three requests: hello, train and evaluate."""

import hashlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from fedprompt.client import disclosure, inference
from fedprompt.client.audit.log import AuditLog
from fedprompt.client.data.dataset import Sample
from fedprompt.client.learners.base import Learner, LocalState, Received, Tensors, to_arrays
from fedprompt.client.learners.registry import LEARNERS
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.policy import DeclinedError, Policy
from fedprompt.client.privacy.budget import Budget
from fedprompt.client.snapshots import Snapshot, Snapshots, model_path
from fedprompt.client.training import train
from fedprompt.common.errors import InputError
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.files.storage import Arrays
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import amend
from fedprompt.common.settings.study import BackboneSettings, Study
from fedprompt.common.wire.messages import (
    EvaluateReply,
    EvaluateRequest,
    Failure,
    Hello,
    HelloRequest,
    Part,
    Request,
    RoundRequest,
    TrainReply,
    TrainRequest,
)

Parts = Mapping[Part, Sequence[Sample]]

# What a simulated site goes by when the study gives it no policy.
NO_RULES = Policy(min_train_images=1)
# These may change when a study is resumed, and make no difference to a site's training.
_NOT_IN_DIGEST = {"study": {"min_sites", "round_timeout", "join_timeout"}}


class SiteError(Exception):
    """Gives the error that caused it the code under which it may leave the site."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.value)
        self.failure = failure


@contextmanager
def failing_as(failure: Failure) -> Iterator[None]:
    try:
        yield
    except DeclinedError:
        raise
    except Exception as error:
        raise SiteError(failure) from error


@dataclass(frozen=True)
class Site:
    """Its data and its backbones come from the two functions, never from a request."""

    name: str
    state_folder: Path
    parts_for: Callable[[Study], Parts]
    encoder_for: Callable[[BackboneSettings], ImageEncoder]
    observer: Observer = field(default_factory=Observer)
    # Whether to keep the latest global and personal model, for `predict` at the site.
    keeps_models: bool = False
    # Called when an image that was listed turns out to be unreadable.
    forget_data: Callable[[], None] = lambda: None
    policy: Policy = NO_RULES
    audit: AuditLog | None = None

    def hello(self, request: HelloRequest, arrays: Arrays) -> tuple[Hello, Arrays]:
        learner, budget = self._admit(request)
        counts = self._label_counts(request.study)
        with failing_as(Failure.STATE):
            told = disclosure.label_counts(counts, request.study, self.policy, budget)
        reply = Hello(
            site=self.name,
            fingerprint=learner.backbone.fingerprint,
            classes=request.study.classes,
            train_images=sum(counts),
            label_counts=told,
            rounds_kept=Snapshots(self.state_folder, request.study_id).rounds(),
            epsilon=budget.account.epsilon if budget else None,
        )
        return reply, to_arrays(learner.first_prompts()) if request.send_first_prompts else {}

    def train(self, request: TrainRequest, arrays: Arrays) -> tuple[TrainReply, Arrays]:
        learner, budget = self._admit(request)
        snapshots = Snapshots(self.state_folder, request.study_id)
        digest = _digest(request, arrays)
        with failing_as(Failure.STATE):
            stored = snapshots.answered(digest, request.round, request.base_round)
        if stored:
            return stored.reply, stored.upload

        samples = self._parts(request.study)["train"]
        received = self._received(request, arrays, learner)
        charge = budget.plan(request.round, len(samples)) if budget else None
        state = learner.begin(self._kept(request, learner), received)
        advanced = partial(self.observer.advanced, f"round {request.round}, training")
        loss = train(learner, state, received, samples, self.name, charge, advanced)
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
        snapshot = Snapshot(
            to_arrays(state.prompts), to_arrays(state.memory), digest, reply, upload
        )
        with failing_as(Failure.STATE):
            snapshots.write(snapshot, request.base_round)
        if learner.trains:
            outcome = f"loss {loss:.3f}" if spent is None else f"epsilon {spent:.3g} so far"
            self.observer.note(f"{request.study.name}: trained round {request.round}, {outcome}.")
        return reply, upload

    def evaluate(self, request: EvaluateRequest, arrays: Arrays) -> tuple[EvaluateReply, Arrays]:
        learner, budget = self._admit(request)
        if budget and request.part == "train":
            problem = ValueError("a private study may not score its training images")
            raise SiteError(Failure.BAD_REQUEST) from problem
        samples = self._parts(request.study)[request.part]
        received = self._received(request, arrays, learner)
        classifiers = []
        for kind in request.models:
            if kind == "zero_shot":
                classifier = inference.zero_shot(learner, request.classes)
            elif kind == "personal":
                prompts = learner.personal_prompts(self._kept(request, learner), received)
                classifier = learner.classifier(prompts, request.classes)
                self._keep_models(request, learner, arrays, to_arrays(prompts))
            else:
                classifier = learner.classifier(received.prompts, request.classes)
            classifiers.append(classifier)
        advanced = partial(self.observer.advanced, f"round {request.round}, scoring")
        counts = inference.confusions(learner, classifiers, samples, request.classes, advanced)
        confusions = dict(zip(request.models, counts, strict=True))
        return disclosure.evaluation(request, confusions, self.policy), {}

    def _admit(self, request: Request) -> tuple[Learner, Budget | None]:
        """Every request passes the policy: a coordinator may skip hello or change the study."""
        study, policy = request.study, self.policy
        policy.check_study(study)
        learner, counts = self._learner(request), self._label_counts(study)
        values = sum(prompt.numel() for prompt in learner.first_prompts().values())
        policy.check_sizes(values, sum(counts))
        disclosure.check_counts(counts, study, policy)
        if not study.is_private:
            return learner, None
        with failing_as(Failure.STATE):
            budget = Budget(self.state_folder, policy, request)
        if not budget.account.charges:
            budget.plan(1, sum(counts))  # A site that cannot afford one round stays out altogether.
        return learner, budget

    def _received(self, request: RoundRequest, arrays: Arrays, learner: Learner) -> Received:
        counts = () if request.study.is_private else self._label_counts(request.study)
        vectors = request.vectors if isinstance(request, TrainRequest) else {}
        return Received(_checked(arrays, learner), counts, request.round, vectors)

    def _keep_models(
        self, request: EvaluateRequest, learner: Learner, shared: Arrays, personal: Arrays
    ) -> None:
        if not self.keeps_models:
            return
        study = amend(request.study, {"backbone.fingerprint": learner.backbone.fingerprint})
        with failing_as(Failure.STATE):
            snapshots = Snapshots(self.state_folder, request.study_id)
            snapshots.folder.mkdir(mode=0o700, exist_ok=True)
            for is_personal, prompts in ((True, personal), (False, shared)):
                model = ModelFile(prompts, study, request.codebook, request.round)
                model.write(model_path(snapshots.folder, is_personal))

    def _learner(self, request: Request) -> Learner:
        with failing_as(Failure.BACKBONE):
            encoder = self.encoder_for(request.study.backbone)
        with failing_as(Failure.BAD_REQUEST):
            return LEARNERS[request.study.method](request.study, encoder, request.codebook)

    def _parts(self, study: Study) -> Parts:
        with failing_as(Failure.DATA):
            return self.parts_for(study)

    def _label_counts(self, study: Study) -> tuple[int, ...]:
        counts = Counter(sample.label for sample in self._parts(study)["train"])
        return tuple(counts[name] for name in study.classes)

    def _kept(self, request: RoundRequest, learner: Learner) -> LocalState | None:
        with failing_as(Failure.STATE):
            return kept_state(self.state_folder, request.study_id, request.base_round, learner)


def kept_state(folder: Path, study_id: str, base_round: int, learner: Learner) -> LocalState | None:
    """A site's state after its round `base_round`, or `None` if it has had none accepted."""
    if base_round == 0:
        return None
    snapshot = Snapshots(folder, study_id).read(base_round)
    if learner.study.is_private and snapshot.reply.epsilon is None:
        raise InputError(f"Round {base_round} was trained without privacy, and cannot be built on.")
    return LocalState(learner.tensors(snapshot.prompts), learner.tensors(snapshot.memory))


def _checked(arrays: Arrays, learner: Learner) -> Tensors:
    """The coordinator's tensors, if they are the prompts of this study and nothing else."""
    with failing_as(Failure.BAD_REQUEST):
        prompts, expected = learner.tensors(arrays), learner.first_prompts()
        if {k: v.shape for k, v in prompts.items()} != {k: v.shape for k, v in expected.items()}:
            raise ValueError("the coordinator's tensors are not this study's prompts")
        if not all(value.isfinite().all() for value in prompts.values()):
            raise ValueError("the coordinator's prompts are not finite")
        return prompts


def _digest(request: TrainRequest, arrays: Arrays) -> str:
    digest = hashlib.sha256(request.model_dump_json(exclude=_NOT_IN_DIGEST).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()
