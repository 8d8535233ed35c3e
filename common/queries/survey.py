"""What a site holds, before any study. The answer has numbers in fixed bins, and no text."""

from collections.abc import Mapping
from typing import Annotated, Literal, get_args

from pydantic import Field

from fedprompt.common.queries.base import Disclosure, Query
from fedprompt.common.settings.section import Text
from fedprompt.common.wire.messages import Body, Count, Digest, Rule

Modality = Literal[
    "CT",
    "MR",
    "radiograph",
    "ultrasound",
    "nuclear",
    "slide",
    "other DICOM",
    "NIfTI",
    "colour picture",
    "grey picture",
]
MODALITIES: tuple[Modality, ...] = get_args(Modality)
# Between the bins of an image's shorter side, in pixels.
SIDE_EDGES = (64, 128, 256, 512, 1024)
BRIGHTNESS_BINS = 8
MOST_BACKBONES = 32

BackboneState = Literal["ready", "not installed", "not allowed", "unfit"]
Percent = Annotated[int, Field(ge=0, le=100)]


class SurveyReply(Body):
    patients: Count
    cases: Count
    images: Count
    skipped: Count
    # These four are `None` where the policy withholds the counts of labels. `labels` is sent only
    # without classes: beside `has_classes` it would count those that are too small.
    labels: Count | None = None
    has_classes: tuple[bool, ...] | None = None
    unmatched_labels: Count | None = None
    unmatched_images: Count | None = None
    # Shares of the patients, and for brightness of their pixels from black to white.
    modality: tuple[Percent, ...] = Field(min_length=len(MODALITIES), max_length=len(MODALITIES))
    side: tuple[Percent, ...] = Field(
        min_length=len(SIDE_EDGES) + 1, max_length=len(SIDE_EDGES) + 1
    )
    brightness: tuple[Percent, ...] = Field(min_length=BRIGHTNESS_BINS, max_length=BRIGHTNESS_BINS)
    # Of the study's backbone, and then whether it has each of the query's others.
    backbone: BackboneState
    fingerprint: Digest | None = None
    installed: tuple[bool, ...] = Field(default=(), max_length=MOST_BACKBONES)
    # The rule by which its policy would decline the study.
    would_decline: Rule | None = None
    device: Literal["cpu", "cuda"]
    threads: Count
    first_round_seconds: Count | None = None


class SurveyQuery(Query):
    """Its study need have no classes. A site says of each of `backbones` whether it has it."""

    backbones: tuple[Text, ...] = Field(default=(), max_length=MOST_BACKBONES)

    reply_type = SurveyReply
    is_maskable = False

    def reply_fields(self) -> Mapping[str, Disclosure]:
        sizes = ("patients", "cases", "images", "skipped", "first_round_seconds")
        labels = ("labels", "has_classes", "unmatched_labels", "unmatched_images")
        machine = ("backbone", "fingerprint", "installed", "would_decline", "device", "threads")
        return {
            **dict.fromkeys(sizes, Disclosure.COUNTS),
            **dict.fromkeys(labels, Disclosure.LABELS),
            **dict.fromkeys(("modality", "side", "brightness"), Disclosure.IMAGE_STATISTICS),
            **dict.fromkeys(machine, Disclosure.METADATA),
        }
