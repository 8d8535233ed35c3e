"""CAPT (Hou et al., 2025). The schema's values are the paper's."""

from typing import Literal

from fedprompt.common.methods.spec import (
    Capability,
    Count,
    CountOrZero,
    Defaults,
    Depth,
    Method,
)
from fedprompt.common.settings.section import Cap, Section


class CAPTSettings(Section):
    general_tokens: Count = 1
    """The number of text tokens that all classes share."""
    class_tokens: CountOrZero = 3
    """The number of text tokens that each class has to itself."""
    visual_depth: Depth = 1
    """The depth of the visual prompts."""
    mapper_rank: Count | Literal["dense"] = 8
    """The rank of the linear map from the general tokens to the visual prompts, or `dense` for a
    full matrix. The rank of 8 is our choice, and not the paper's.
    """
    similarity_clusters: Cap = 4
    """The most clusters of sites that have a similar mix of classes."""
    heterogeneity_clusters: Cap = 4
    """The most clusters of sites that fill each other's gaps."""
    period: Cap | Literal["bandit"] = "bandit"
    """The number of rounds from one merge of all clusters to the next. With `bandit`, a multi-armed
    bandit chooses it as the study goes.
    """
    longest_period: Cap = 10
    """The longest period that the bandit may choose."""


CAPT = Method(
    name="capt",
    title="CAPT",
    description="CAPT is made for rare classes. Each class has prompts of its own, which are "
    "averaged among sites with a similar mix of classes. One more prompt serves all classes. It is "
    "averaged among sites whose mixes of classes differ, so that they complement each other.",
    learner="fedprompt.client.learners.capt:CAPTLearner",
    strategy="fedprompt.strategies.capt.strategy:CAPT",
    diagnostics="fedprompt.server.diagnostics.capt:CAPTDiagnostics",
    needs_label_counts="always",
    takes_measured_anchors=True,
    under_masking={
        "period": (1, "comparing the totals of CAPT's clusters could reveal one site's update")
    },
    has_text_prompts=True,
    class_prompts=("class_tokens",),
    requires=(Capability.TEXT, Capability.PROMPTS),
    settings=CAPTSettings,
    unused_settings={
        "training.visual_rate_factor": "it computes its visual prompts from its text prompts"
    },
    defaults=Defaults(
        pretrained={"training.learning_rate": 0.004, "visual_depth": "all", "longest_period": 2}
    ),
)
