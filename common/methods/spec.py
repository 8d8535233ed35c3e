"""`Method`: all that the rest of the product needs to know about a method."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from fedprompt.common.settings.section import Layers, Section

# How many layers, counted from the input, get prompts of their own.
Depth = Layers | Literal["all"]
Count = Annotated[int, Field(gt=0, le=256)]
CountOrZero = Annotated[int, Field(ge=0, le=256)]
ALL_TASKS = ("single-label", "multi-label")

# A phase is a function of the study's `Session`. It does what the run folder shows to be left.
COUNT = "fedprompt.server.phases.train:count"
ANCHORS = "fedprompt.server.phases.sums:measure_anchors"
GIVEN = "fedprompt.server.phases.train:adopt_given_model"
FIRST_PROMPTS = "fedprompt.server.phases.train:initialise"
ROUNDS = "fedprompt.server.phases.train:run_rounds"
TEST = "fedprompt.server.phases.evaluate:test"
BASE_TO_NOVEL = "fedprompt.simulation.base_to_novel:run"


class Capability(StrEnum):
    """What a method may require of a backbone."""

    TEXT = "text-tower"
    PROMPTS = "visual-prompts"

    @property
    def failure_code(self) -> str:
        """What a site answers if its backbone does not have this."""
        return "no-text-tower" if self is Capability.TEXT else "takes-no-prompts"


@dataclass(frozen=True)
class Defaults:
    """A method's defaults for new studies. Keys are dotted, except for its own settings."""

    # For every backbone but `tiny`. Ours were tuned on CLIP.
    pretrained: Mapping[str, Any] = field(default_factory=dict)
    all_backbones: Mapping[str, Any] = field(default_factory=dict)
    with_measured_anchors: Mapping[str, Any] = field(default_factory=dict)


class Measure(NamedTuple):
    """A number that sites report each round. It gets gauges, and a curve in the report."""

    title: str
    # Finishes the sentence "TITLE is ...".
    meaning: str


@dataclass(frozen=True, kw_only=True)
class Method:
    """`docs/guides/extending.md` explains each field. Code is named as `MODULE:NAME`."""

    name: str
    title: str
    description: str
    learner: str
    strategy: str = "fedprompt.strategies.base:PromptStrategy"
    phases: tuple[str, ...] = (FIRST_PROMPTS, ROUNDS, TEST)

    settings: type[Section] = Section
    # The method whose section of a study this one reads, if not its own.
    section_of: str = ""
    defaults: Defaults = field(default_factory=Defaults)
    # Common settings that have no effect on it, each with the reason. A user cannot set them.
    unused_settings: Mapping[str, str] = field(default_factory=dict)

    # When it cannot work without the sites' label counts. Otherwise they only name the tail.
    needs_label_counts: Literal["never", "under privacy", "always"] = "never"
    # What it needs of a backbone. A learner that asks for a missing tower is refused anyway.
    requires: tuple[Capability, ...] = ()
    # The values of the setting `task` that it supports.
    tasks: tuple[str, ...] = ("single-label",)
    # Whether its learner takes its classes from `class_vectors`, and so can have measured anchors.
    takes_measured_anchors: bool = False
    # Whether it trains text prompts. If so, it needs a text tower even with measured anchors.
    has_text_prompts: bool = False
    # If it trains, whether it can train visual prompts. If not, no prompt mode is shown for it.
    has_visual_prompts: bool = True
    # Whether its model is solved for from sums of features.
    sums_features: bool = False
    # Whether it trains weights for each class. Without noise, they count as sums of features.
    has_class_weights: bool = False
    # Its tensors of text tokens for each class. A site takes any other such tensor for weights.
    class_prompts: tuple[str, ...] = ()
    # Whether sites train. If not, it has one round.
    trains: bool = True
    # The settings that a masked study must have, each with its value and the reason.
    under_masking: Mapping[str, tuple[Any, str]] = field(default_factory=dict)
    # For a baseline that only a simulation runs: a sentence on why it is not federated.
    reference: str = ""
    # What leaves a site besides prompts and counts, as a sentence.
    also_sends: str = ""

    measures: Mapping[str, Measure] = field(default_factory=dict)
    # The names of the lists of numbers that its learner reports as `vectors`.
    vectors: tuple[str, ...] = ()
    diagnostics: str = "fedprompt.server.diagnostics.base:Diagnostics"

    @property
    def section(self) -> str:
        return self.section_of or self.name

    def key(self, setting: str) -> str | None:
        """The dotted key of a setting of its own, if it has one of that name."""
        return f"{self.section}.{setting}" if setting in self.settings.model_fields else None
