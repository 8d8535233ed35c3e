"""Everything that crosses between coordinator and site: a checked body, and tensors."""

import hashlib
from collections.abc import Mapping
from enum import StrEnum
from typing import Annotated, Literal, Self, TypeVar

import numpy as np
from flwr.app import Array, ArrayRecord, ConfigRecord, MessageType, RecordDict
from pydantic import BaseModel, ConfigDict, Field

from fedprompt.common.files.storage import Arrays
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.methods.spec import Capability
from fedprompt.common.settings.study import Study
from fedprompt.common.statistics.evidence.assessing import Table
from fedprompt.common.statistics.evidence.questions import SCORES, Kind, Question
from fedprompt.common.statistics.feature_sums import SumKind
from fedprompt.common.tasks.scores import Confusion
from fedprompt.common.wire.masking import Attempt, AttemptId, Offer, Roster, SiteName

PROTOCOL = 3
UPGRADE_TOGETHER = "Upgrade the older one: coordinator and sites must run the same release."
# Both sides hold every message to these, going out and coming in.
MOST_BYTES = 128 * 2**20
MOST_TENSORS = 16

Part = Literal["train", "validation", "test"]
PARTS: tuple[Part, ...] = ("train", "validation", "test")
ModelKind = Literal["global", "personal", "zero_shot"]
MODEL_KINDS: tuple[ModelKind, ...] = ("global", "personal", "zero_shot")

Count = Annotated[int, Field(ge=0, le=10**9)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Label = Annotated[str, Field(pattern=r"^[a-z0-9_]{1,40}$")]
Score = Annotated[float, Field(ge=0, le=1)]
Scores = Annotated[dict[Label, Score], Field(max_length=16)]
Spent = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Failure(StrEnum):
    """All that a site says of its own trouble. The detail stays in its log."""

    BAD_REQUEST = "bad-request"
    BACKBONE = "backbone-unavailable"
    NO_TEXT = Capability.TEXT.failure_code
    NO_PROMPTS = Capability.PROMPTS.failure_code
    DATA = "data-unreadable"
    STATE = "state-unavailable"
    OUT_OF_MEMORY = "out-of-memory"
    CLASSES = "wrong-classes"
    PROTOCOL = "wrong-protocol"
    DIVERGED = "not-finite"
    KEY_LOST = "key-lost"
    INTERNAL = "site-error"


class Rule(StrEnum):
    """Why a site declines: mostly a key of its policy. `docs/run-folder.md` has the others."""

    NOT_INSTALLED = "not_installed"
    METHODS = "methods"
    BACKBONES = "backbones"
    MAX_VALUES = "max_values"
    MIN_TRAIN_IMAGES = "min_train_images"
    LABEL_COUNTS = "label_counts"
    MIN_COUNT = "min_count"
    FEATURE_SUMS = "feature_sums"
    MIN_SUMMED_CLASS = "min_summed_class"
    MIN_SUMMED_IMAGES = "min_summed_images"
    TOTALS_TO_SITES = "totals_to_sites"
    SCORE_HISTOGRAMS = "score_histograms"
    MASKING = "masking"
    MIN_ROSTER = "min_roster"
    ROSTER = "roster"
    OVERLAP = "overlap"
    APPROVAL = "approval"
    AWAITING_APPROVAL = "awaiting_approval"
    MAX_EPSILON = "max_epsilon"
    MAX_DELTA = "max_delta"
    TOTAL_EPSILON = "total_epsilon"
    STUDY_EPSILON = "study_epsilon"


class Body(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", ser_json_inf_nan="constants")


class Request(Body):
    study_id: str = Field(pattern=r"^[0-9a-f]{32}$")
    study: Study
    codebook: Codebook | None = None
    # Only in a masked study.
    roster: Roster | None = None
    masking: Attempt | None = None


class HelloRequest(Request):
    send_first_prompts: bool = False
    # Only for a site that waits for approval, to show there.
    invited: tuple[SiteName, ...] = Field(default=(), max_length=1000)


class KeyRequest(Request):
    attempt: AttemptId


class KeyReply(Body):
    offer: Offer


class Hello(Body):
    site: SiteName
    fingerprint: Digest
    classes: tuple[str, ...]
    train_images: Count
    # Noised under privacy, and `None` where they are withheld.
    label_counts: tuple[Count, ...] | None
    # The rounds of this study that the site has a snapshot of.
    rounds_kept: tuple[Count, ...]
    epsilon: Spent | None = None


class SumRequest(Request):
    kind: SumKind


class Summed(Body):
    """Its tensors are in 64-bit fixed point. So are masked ones; all others are float32."""


class SumReply(Summed):
    kind: SumKind
    fingerprint: Digest
    examples: Count
    # Of the vectors that make up an image's features.
    widths: tuple[Annotated[int, Field(gt=0, le=10**6)], ...] = Field(min_length=1, max_length=32)
    noise_multiplier: Spent | None = None
    epsilon: Spent | None = None


class JoiningRequest(Request, Summed):
    """With the totals of all sites' moments."""

    class_weights: tuple[Score, ...]
    shrinkage: float = Field(gt=0, allow_inf_nan=False)


class JoiningReply(Body):
    without: Scores
    alone: Scores


class ScoreRequest(Request):
    round: Count
    part: Literal["validation", "test"]
    question: Question


class OwnScores(Body):
    """A site's own `Table`."""

    scores: list[list[tuple[Score | None, Score | None, Score | None]]]
    images: list[Count]
    patients: list[Count]

    @classmethod
    def of(cls, table: Table) -> Self:
        scores = table.scores.round(6).astype(object)
        scores[np.isnan(table.scores)] = None
        return cls(
            scores=scores.tolist(), images=table.images.tolist(), patients=table.patients.tolist()
        )

    def fits(self, classes: int) -> bool:
        sizes = [*map(len, self.scores), len(self.images), len(self.patients)]
        return sizes == [*[len(SCORES)] * (classes + 2), classes + 1, classes + 1]

    def table(self) -> Table:
        return Table(*(np.array(each, float) for each in (self.scores, self.images, self.patients)))


class ScoreReply(Summed):
    kind: Kind
    # Whether its policy would let it answer a question that has features.
    offers_features: bool
    own: OwnScores | None = None


class RoundRequest(Request):
    round: Count
    # The site's last round that the coordinator accepted, 0 for none: the snapshot to go on from.
    base_round: Count


class TrainRequest(RoundRequest):
    vectors: dict[Label, list[float]] = {}


class Report(Body):
    """What a method has to say about a round, besides its tensors."""

    scores: dict[Label, float] = Field(default={}, max_length=16)
    vectors: dict[Label, Annotated[list[float], Field(max_length=256)]] = Field(
        default={}, max_length=16
    )
    codebook_digest: Digest | None = None


class TrainReply(Body):
    round: Count
    fingerprint: Digest
    examples: Count
    loss: float | None
    report: Report = Report()
    # Under privacy, what the site has spent on this study, this reply included.
    epsilon: Spent | None = None


class EvaluateRequest(RoundRequest):
    # Our coordinator never asks for training images, nor for other classes than the study's.
    part: Part
    classes: tuple[str, ...]
    models: tuple[ModelKind, ...]


class EvaluateReply(Body):
    round: Count
    # Where a site's policy forbids the counts, it sends scores alone.
    confusions: dict[ModelKind, list[tuple[Count, Count, Count]]] | None
    scores: dict[ModelKind, Scores] = {}

    @classmethod
    def of(cls, server_round: int, statistics: Mapping[ModelKind, Confusion]) -> Self:
        return cls(round=server_round, confusions={k: each.cells for k, each in statistics.items()})

    @property
    def is_withheld(self) -> bool:
        return self.confusions is None

    def statistic(self, kind: ModelKind) -> Confusion:
        return Confusion((self.confusions or {}).get(kind, []))


class FailureReply(Body):
    failure: Failure


class Declined(Body):
    site: SiteName
    rule: Rule


AnyBody = TypeVar("AnyBody", bound=Body)


def to_record(arrays: Arrays) -> ArrayRecord:
    return ArrayRecord({name: Array(np.ascontiguousarray(array)) for name, array in arrays.items()})


def from_record(record: ArrayRecord) -> Arrays:
    return {name: array.numpy() for name, array in record.items()}


def digests(arrays: Arrays) -> dict[str, str]:
    """The SHA-256 of each tensor's values, little-endian and in row-major order."""
    return {
        name: hashlib.sha256(
            np.ascontiguousarray(array, "<i8" if array.dtype == np.int64 else "<f4").data
        ).hexdigest()
        for name, array in arrays.items()
    }


def pack(body: Body, arrays: Arrays | None = None) -> RecordDict:
    header = ConfigRecord(
        {"protocol": PROTOCOL, "kind": type(body).__name__, "json": body.model_dump_json()}
    )
    return _within_limits(RecordDict({"body": header, "arrays": to_record(arrays or {})}))


def size_of(content: RecordDict) -> int:
    return sum(record.count_bytes() for record in content.values())


def _within_limits(content: RecordDict) -> RecordDict:
    if size_of(content) > MOST_BYTES or len(content["arrays"]) > MOST_TENSORS:
        raise ValueError(f"a message may hold {MOST_TENSORS} tensors and {MOST_BYTES >> 20} MB")
    return content


def protocol_of(content: RecordDict) -> object:
    """Outside the body, since a body of another version may not parse."""
    return content.config_records.get("body", ConfigRecord()).get("protocol")


def holds(content: RecordDict, kind: type[Body]) -> bool:
    header = content.config_records.get("body")
    return header is not None and header.get("kind") == kind.__name__


def message_type(request: Request) -> str:
    kinds = {TrainRequest: MessageType.TRAIN, EvaluateRequest: MessageType.EVALUATE}
    return next((v for k, v in kinds.items() if isinstance(request, k)), MessageType.QUERY)


def unpack(
    content: RecordDict, kind: type[AnyBody], is_masked: bool = False
) -> tuple[AnyBody, Arrays]:
    """Raises `ValueError` for anything but a well-formed message of that kind."""
    if not holds(content, kind) or set(content) != {"body", "arrays"}:
        raise ValueError(f"not a {kind.__name__}")
    _within_limits(content)
    try:
        body = kind.model_validate_json(str(content.config_records["body"]["json"]))
        arrays = from_record(content.array_records["arrays"])
    except (KeyError, TypeError, EOFError, MemoryError) as error:
        raise ValueError(f"a damaged {kind.__name__}") from error
    expected = np.dtype(np.int64 if is_masked or issubclass(kind, Summed) else np.float32)
    if any(getattr(array, "dtype", None) != expected for array in arrays.values()):
        raise ValueError(f"tensors must be {expected}")
    return body, arrays
