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
    class_tokens: CountOrZero = 3
    visual_depth: Depth = 1
    mapper_rank: Count | Literal["dense"] = 8
    similarity_clusters: Cap = 4
    heterogeneity_clusters: Cap = 4
    period: Cap | Literal["bandit"] = "bandit"
    longest_period: Cap = 10


CAPT = Method(
    name="capt",
    title="CAPT",
    description="CAPT is made for rare classes. Each class has prompts of its own, which are "
    "averaged among sites with a similar mix of classes. A general prompt is averaged among sites "
    "that fill each other's gaps.",
    learner="fedprompt.client.learners.capt:CAPTLearner",
    strategy="fedprompt.strategies.capt.strategy:CAPT",
    diagnostics="fedprompt.server.diagnostics.capt:CAPTDiagnostics",
    needs_label_counts="always",
    takes_measured_anchors=True,
    under_masking={"period": (1, "the sums of CAPT's clusters overlap, and can isolate a site")},
    has_text_prompts=True,
    class_prompts=("class_tokens",),
    requires=(Capability.TEXT, Capability.PROMPTS),
    settings=CAPTSettings,
    unused_settings={"training.visual_rate_factor": "its visual prompts are mapped from its text"},
    defaults=Defaults(
        pretrained={"training.learning_rate": 0.004, "visual_depth": "all", "longest_period": 2}
    ),
)
