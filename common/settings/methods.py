"""Each method's own settings. Where a method has a paper, the values here are that paper's."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from fedprompt.common.settings.limits import Cap, Layers, NonNegative, Positive, TextOrEmpty
from fedprompt.common.settings.section import Section

Method = Literal[
    "promptfl", "fedmgp", "capt", "fedmap", "hybrid", "vpt", "zeroshot", "local", "probe"
]
# References to compare with, which federate nothing. Only a simulation runs them.
REFERENCES: tuple[Method, ...] = ("zeroshot", "local", "probe")
# Of those, the ones whose model is there before round 1.
UNTRAINED: tuple[Method, ...] = ("zeroshot", "probe")
# How many layers, counted from the input, get prompts of their own.
Depth = Layers | Literal["all"]

Count = Annotated[int, Field(gt=0, le=256)]
CountOrZero = Annotated[int, Field(ge=0, le=256)]

_AUTO_GROUPS = 5


def section_of(method: str) -> str:
    """Whose settings and defaults a method has. `local` is `hybrid` with no federation."""
    return "hybrid" if method == "local" else method


class PromptFLSettings(Section):
    text_tokens: Count = 4
    text_depth: Depth = 1
    text_start: Literal["words", "random"] = "words"


class FedMGPSettings(Section):
    groups: Count | Literal["auto"] = 5
    shared_groups: Count = 2
    text_tokens: Count = 2
    text_depth: Depth = 1
    text_noise: NonNegative = 0.01
    visual_tokens: CountOrZero = 2
    visual_depth: Depth = 1
    diversity: Literal["l1", "l2", "cosine", "none"] = "l1"
    # The authors' form is the Euclidean one. The first release had the other.
    l2_form: Literal["mean-square", "euclidean"] = "mean-square"
    diversity_weight: NonNegative = 1.0
    diversity_sign: Literal["apart", "together"] = "apart"
    selection: Literal["similarity", "top", "random", "all"] = "similarity"
    temperature: Positive = 1.0
    paired: bool = False

    @property
    def most_groups(self) -> int:
        return max(_AUTO_GROUPS, self.shared_groups) if self.groups == "auto" else self.groups

    @property
    def slots(self) -> int:
        """The number of global groups."""
        return self.most_groups if self.selection == "all" else self.shared_groups

    @property
    def modalities(self) -> tuple[str, ...]:
        return ("text", "visual") if self.visual_tokens else ("text",)

    @model_validator(mode="after")
    def _enough_groups(self) -> Self:
        if self.slots > self.most_groups:
            raise ValueError(f"shared_groups ({self.slots}) exceeds groups ({self.groups})")
        return self


class CAPTSettings(Section):
    general_tokens: Count = 1
    class_tokens: CountOrZero = 3
    visual_depth: Depth = 1
    mapper_rank: Count | Literal["dense"] = 8
    similarity_clusters: Cap = 4
    heterogeneity_clusters: Cap = 4
    prior_smoothing: Positive = 1.0
    period: Cap | Literal["bandit"] = "bandit"
    longest_period: Cap = 10


class FedMAPSettings(Section):
    codebook: TextOrEmpty | None = None
    visual_tokens: Count = 1
    visual_depth: Depth = "all"
    tsa_weight: NonNegative = 10.0
    prototype_momentum: float = Field(default=0.9, ge=0, lt=1)


class HybridSettings(Section):
    codebook: TextOrEmpty | None = None
    visual_tokens: CountOrZero = 2
    visual_depth: Depth = "all"
    anchor_weight: NonNegative = 1.0
    patch_layers: CountOrZero = 3
    offset_rate: Positive = 65.0
    centred: bool = True
    prior_weight: NonNegative = 1.0


class VPTSettings(Section):
    visual_tokens: Count = 1
    visual_depth: Depth = "all"


class ProbeSettings(Section):
    penalty: Positive | Literal["auto"] = "auto"
    patch_layers: CountOrZero = 0
