"""One object says all that the rest of the product needs to know of a method."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field

from fedprompt.common.methods.needs import Lack
from fedprompt.common.settings.limits import Layers
from fedprompt.common.settings.section import Section

# How many layers, counted from the input, get prompts of their own.
Depth = Layers | Literal["all"]
Count = Annotated[int, Field(gt=0, le=256)]
CountOrZero = Annotated[int, Field(ge=0, le=256)]

# A phase is a function of the study's `Session`. It does what the run folder shows to be left.
ANCHORS = "fedprompt.server.phases.anchors:run"
_AVERAGING = "fedprompt.strategies.base:PromptStrategy"
COUNT = "fedprompt.server.phases.masked:count"
GIVEN = "fedprompt.server.phases.given:run"
FIRST_PROMPTS = "fedprompt.server.phases.first_prompts:run"
ROUNDS = "fedprompt.server.phases.rounds:run"
TEST = "fedprompt.server.phases.scoring:test"
BASE_TO_NOVEL = "fedprompt.simulation.base_to_novel:run"


@dataclass(frozen=True)
class Defaults:
    """On top of those of every method. Keys are dotted, but for the method's own settings."""

    # Tuned on CLIP. They serve any backbone but `vit-minilm` and `tiny`; see `Backbone`.
    clip: Mapping[str, Any] = field(default_factory=dict)
    vit_minilm: Mapping[str, Any] = field(default_factory=dict)
    # About an image's gradient norm at the first prompts. Far below it, a private study's accuracy
    # suffers even without noise.
    vit_minilm_clip_norm: float | None = None
    with_measured_anchors: Mapping[str, Any] = field(default_factory=dict)
    everywhere: Mapping[str, Any] = field(default_factory=dict)
    # In place of `clip` and `everywhere`, for a comparison that began with the first release.
    first_edition: Mapping[str, Any] = field(default_factory=dict)


class Measure(NamedTuple):
    """A number that sites report each round. It gets gauges, and a curve in the report."""

    title: str
    # Finishes the sentence "TITLE is ...".
    meaning: str


@dataclass(frozen=True, kw_only=True)
class Method:
    """`docs/extending.md` explains each field. Code is named as `MODULE:NAME`."""

    name: str
    title: str
    description: str
    learner: str
    strategy: str = _AVERAGING
    phases: tuple[str, ...] = (FIRST_PROMPTS, ROUNDS, TEST)

    settings: type[Section] = Section
    # The method whose section of a study this one reads, if not its own.
    section_of: str = ""
    defaults: Defaults = field(default_factory=Defaults)

    # Whether the method itself does. The others use them only to name the tail classes.
    needs_label_counts: Literal["never", "under privacy", "always"] = "never"
    # What a backbone must not lack. A learner that asks for a missing tower is refused anyway.
    fails_on: tuple[Lack, ...] = ()
    # Whether its learner takes its classes from `class_vectors`, and so can have measured anchors.
    takes_measured_anchors: bool = False
    # If so, it needs a text tower even with those.
    prompts_text: bool = False
    # Whether its model is solved for from sums of features.
    sums_features: bool = False
    # Whether it trains weights for each class. Without noise, they count as sums of features.
    has_class_weights: bool = False
    # Its tensors of text tokens for each class. A site takes any other such tensor for weights.
    class_prompts: tuple[str, ...] = ()
    # If not, it has one round, and sites take no steps.
    trains: bool = True
    # Whether a strategy of its own does no more than average by the learner's `row_weights`.
    can_be_masked: bool = False
    # The settings that a masked study must have, each with its value and the reason.
    under_masking: Mapping[str, tuple[Any, str]] = field(default_factory=dict)
    # Why it cannot have several findings an image. Another package's method has to say that it can.
    single_label_only: str = "its package does not say that it can"
    # Why it is no federation. Only a simulation runs such a method, to compare with.
    reference: str = ""
    # What leaves a site besides prompts and counts, as a sentence.
    also_sends: str = ""

    measures: Mapping[str, Measure] = field(default_factory=dict)
    diagnostics: str = "fedprompt.server.diagnostics.base:Diagnostics"

    @property
    def section(self) -> str:
        return self.section_of or self.name

    @property
    def is_maskable(self) -> bool:
        return self.can_be_masked or self.strategy == _AVERAGING

    def key(self, setting: str) -> str | None:
        """The dotted key of a setting of its own, if it has one of that name."""
        return f"{self.section}.{setting}" if setting in self.settings.model_fields else None
