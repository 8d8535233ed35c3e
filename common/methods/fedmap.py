"""FedMAP (Wei et al., ICML 2026). The schema's values are the paper's."""

from pydantic import Field

from fedprompt.common.methods.spec import (
    ALL_TASKS,
    Capability,
    Count,
    Defaults,
    Depth,
    Measure,
    Method,
)
from fedprompt.common.settings.section import NonNegative, Section, TextOrEmpty


class FedMAPSettings(Section):
    codebook: TextOrEmpty | None = None
    """The [codebook](docs/guides/backbones.md#codebooks) that describes the classes: a file, the
    name of a built-in one, or `none`. `auto` takes a built-in one if it covers the classes. That
    default is our choice, and not the paper's.
    """
    visual_tokens: Count = 1
    """The number of visual tokens in each layer."""
    visual_depth: Depth = "all"
    """The depth of the visual prompts."""
    tsa_weight: NonNegative = 10.0
    """The weight of the loss term that the paper calls TSA. It makes the classes relate to each
    other as their anchors do.
    """
    prototype_momentum: float = Field(default=0.9, ge=0, lt=1)
    """The share of a class's running mean, its prototype, that is kept at each batch."""


FEDMAP = Method(
    name="fedmap",
    title="FedMAP",
    description="FedMAP gives every site the same written descriptions of the classes, called the "
    "codebook. The prompts are trained to bring each image's features close to the "
    "description of its class. So all sites aim at the same targets, even if their equipment "
    "differs.",
    learner="fedprompt.client.learners.fedmap:FedMAPLearner",
    strategy="fedprompt.strategies.fedmap:FedMAP",
    measures={
        "effective_rank": Measure(
            "Effective rank",
            "how many directions a site's image features use; a fall towards 1 means that all "
            "images look the same to the model",
        ),
        "misalignment": Measure(
            "Misalignment",
            "how far the relations between classes differ from the codebook's; lower is better",
        ),
    },
    takes_measured_anchors=True,
    tasks=ALL_TASKS,
    requires=(Capability.TEXT, Capability.PROMPTS),
    settings=FedMAPSettings,
    defaults=Defaults(
        pretrained={
            "backbone.prompt_mode": "pooled",
            "training.learning_rate": 0.002,
            "visual_tokens": 16,
        },
        # Centred features are far less alike than plain ones, so the same weight pulls far harder.
        with_measured_anchors={"tsa_weight": 1.0},
    ),
)
