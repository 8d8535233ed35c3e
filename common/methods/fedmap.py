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
    visual_tokens: Count = 1
    visual_depth: Depth = "all"
    tsa_weight: NonNegative = 10.0
    prototype_momentum: float = Field(default=0.9, ge=0, lt=1)


FEDMAP = Method(
    name="fedmap",
    title="FedMAP",
    description="FedMAP gives every site the same written descriptions of the classes, the "
    "codebook. The prompts draw each image's features towards its class's description, which keeps "
    "sites with different equipment in step.",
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
