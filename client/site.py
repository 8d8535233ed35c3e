"""A site: its name, its folder, its policy, and where its data and its backbones come from."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar, cast

from cryptography.hazmat.primitives.asymmetric import ec

from fedprompt.client.data.dataset import Dataset, Sample
from fedprompt.client.data.images.summary import ImageSummary
from fedprompt.client.gate.audit_log import AuditLog
from fedprompt.client.gate.policy import DeclinedError, Policy
from fedprompt.client.learners.base import Learner, LocalState, new_learner
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.snapshots import Snapshots
from fedprompt.common.errors import InputError
from fedprompt.common.observer import Observer
from fedprompt.common.queries.base import Query
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.kits import ssh_text
from fedprompt.common.wire.messages import Failure, Part

Parts = Mapping[Part, Sequence[Sample]]
_Result = TypeVar("_Result")

# What a simulated site goes by when the study gives it no policy.
NO_RULES = Policy(
    min_train_images=1,
    min_count=1,
    feature_sums="clear",
    min_summed_class=1,
    min_summed_images=1,
    totals_to_sites=True,
    subgroups=None,
)


@dataclass(frozen=True)
class Inventory:
    """All of a site's data under its own labels, and its device: what a survey is about."""

    dataset: Dataset
    summaries: Sequence[ImageSummary]  # one for each of its files
    # The study's, with the site's own on top.
    aliases: Sequence[tuple[str, str]]
    test_share: float
    device: str


class SiteError(Exception):
    """Gives the error that caused it the code under which it may leave the site."""

    def __init__(self, failure: Failure) -> None:
        super().__init__(failure.value)
        self.failure = failure


def bad_request(why: str) -> SiteError:
    error = SiteError(Failure.BAD_REQUEST)
    error.__cause__ = ValueError(why)
    return error


@contextmanager
def failing_as(failure: Failure) -> Iterator[None]:
    try:
        yield
    except DeclinedError:
        raise
    except Exception as error:
        raise SiteError(failure) from error


@dataclass
class LatestLearner:
    """Making one runs the text tower, and all of a study's requests need the same."""

    _held: Learner | None = None

    def serving(self, query: Query, encoder_for: Callable[[Study], ImageEncoder]) -> Learner:
        wanted = (query.study, query.codebook)
        if self._held and (self._held.study, self._held.codebook) != wanted:
            self._held = None  # Before another backbone is loaded.
        with failing_as(Failure.BACKBONE):
            encoder = encoder_for(query.study)
        if self._held is None or self._held.encoder is not encoder:
            with failing_as(Failure.BAD_REQUEST):
                self._held = new_learner(query.study, encoder, query.codebook)
        return self._held


@dataclass(frozen=True)
class Site:
    """Its data and its backbones come from the two functions, never from a query."""

    name: str
    state_folder: Path
    parts_for: Callable[[Query], Parts]
    encoder_for: Callable[[Study], ImageEncoder]
    observer: Observer = field(default_factory=Observer)
    # Whether to keep the latest global and personal model, for `predict` at the site.
    keeps_models: bool = False
    # Called when an image that was listed turns out to be unreadable.
    forget_data: Callable[[], None] = lambda: None
    # Called once a query is admitted, so that its study keeps the images that `parts_for` gave.
    keep_cohort: Callable[[], None] = lambda: None
    # Whether the site took part in the study that made a study's given model.
    made_model: Callable[[Study], bool] = lambda study: False
    # A simulated site has none.
    inventory_for: Callable[[Study], Inventory] | None = None
    policy: Policy = NO_RULES
    audit: AuditLog | None = None
    # Gives its key in a roster. A site without one takes part in no masked sum.
    signing_key: Callable[[], ec.EllipticCurvePrivateKey | None] = lambda: None
    learner: LatestLearner = field(default_factory=LatestLearner)
    # The latest result, by a key of its query, for as long as the disk has had no room for it.
    unsaved: dict[str, object] = field(default_factory=dict)

    def compute_and_store(
        self, key: str, compute: Callable[[], _Result], store: Callable[[_Result], None]
    ) -> _Result:
        """If storing fails, the repeated query only stores, and so spends no privacy again."""
        result = cast(_Result, self.unsaved[key]) if key in self.unsaved else compute()
        self.unsaved.clear()
        self.unsaved[key] = result
        with failing_as(Failure.STATE):
            store(result)
        self.unsaved.clear()
        return result

    @property
    def public_key(self) -> str | None:
        key = self.signing_key()
        return ssh_text(key.public_key()) if key else None

    def shuffling_name(self, query: Query) -> str:
        """What a site's order of images follows from, besides the seed and the round.

        Updates by SGD are linear in the gradients. If the coordinator knew a real site's order, it
        could cut two studies' batches one image apart, and subtract.
        """
        key = self.signing_key() if self.keeps_models else None
        if key is None or query.study.training.optimizer != "sgd":
            return self.name
        secret = f"{key.private_numbers().private_value} {query.study_id}"
        return hashlib.sha256(secret.encode()).hexdigest()

    @property
    def has_policy(self) -> bool:
        """A real site always has one, and a simulated one only by `partition.policy`."""
        return self.policy is not NO_RULES


def kept_state(folder: Path, study_id: str, base_round: int, learner: Learner) -> LocalState | None:
    """A site's state after its round `base_round`, or `None` if it has had none accepted."""
    if base_round == 0:
        return None
    snapshot = Snapshots(folder, study_id).read(base_round)
    if learner.study.is_private and snapshot.reply.epsilon is None:
        raise InputError(f"Round {base_round} was trained without privacy, and cannot be built on.")
    return LocalState(learner.tensors(snapshot.prompts), learner.tensors(snapshot.memory))
