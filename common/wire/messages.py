"""A message between coordinator and site: a checked body, and tensors."""

import hashlib
from enum import StrEnum
from typing import Annotated, Literal, TypeVar

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, RecordDict
from pydantic import BaseModel, ConfigDict, Field

from fedprompt.common.files.storage import Arrays
from fedprompt.common.methods.spec import Capability
from fedprompt.common.wire.masking import SiteName
from fedprompt.common.wire.tensors import from_array, to_array

PROTOCOL = 3
UPGRADE_TOGETHER = "Upgrade the older one: coordinator and sites must run the same release."
# Both sides hold every message to these, going out and coming in.
MOST_BYTES = 128 * 2**20
MOST_TENSORS = 16

Part = Literal["train", "validation", "test"]
HeldOut = Literal["validation", "test"]
HELD_OUT: tuple[HeldOut, ...] = ("validation", "test")
PARTS: tuple[Part, ...] = ("train", "validation", "test")

Count = Annotated[int, Field(ge=0, le=10**9)]
Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Label = Annotated[str, Field(pattern=r"^[a-z0-9_]{1,40}$")]
Score = Annotated[float, Field(ge=0, le=1)]
Scores = Annotated[dict[Label, Score], Field(max_length=16)]
Spent = Annotated[float, Field(ge=0, allow_inf_nan=False)]
# Whose presence or absence an epsilon hides.
PrivacyUnit = Literal["patient", "image"]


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
    """Why a site declines: mostly a key of its policy.

    `docs/reference/run-folder.md` has the others.
    """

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


class Summed(Body):
    """Its tensors are in 64-bit fixed point. So are masked ones; all others are float32."""


class FailureReply(Body):
    failure: Failure


class Declined(Body):
    site: SiteName
    rule: Rule


AnyBody = TypeVar("AnyBody", bound=Body)


def to_record(arrays: Arrays) -> ArrayRecord:
    return ArrayRecord({name: to_array(array) for name, array in arrays.items()})


def from_record(record: ArrayRecord) -> Arrays:
    return {name: from_array(array) for name, array in record.items()}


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
    return _header(content).get("protocol")


def _header(content: RecordDict) -> ConfigRecord:
    """`config_records` would copy all records at each use."""
    found = content.get("body")
    return found if isinstance(found, ConfigRecord) else ConfigRecord()


def holds(content: RecordDict, kind: type[Body]) -> bool:
    return _header(content).get("kind") == kind.__name__


def unpack(
    content: RecordDict, kind: type[AnyBody], is_masked: bool = False
) -> tuple[AnyBody, Arrays]:
    """Raises `ValueError` for anything but a well-formed message of that kind."""
    if not holds(content, kind) or set(content) != {"body", "arrays"}:
        raise ValueError(f"not a {kind.__name__}")
    _within_limits(content)
    try:
        body = kind.model_validate_json(str(_header(content)["json"]))
        arrays = from_record(content.array_records["arrays"])
    except (KeyError, TypeError, EOFError, MemoryError) as error:
        raise ValueError(f"a damaged {kind.__name__}") from error
    expected = np.dtype(np.int64 if is_masked or issubclass(kind, Summed) else np.float32)
    if any(getattr(array, "dtype", None) != expected for array in arrays.values()):
        raise ValueError(f"tensors must be {expected}")
    return body, arrays
