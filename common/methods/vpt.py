"""VPT, a baseline: deep visual prompts against the frozen text of the class names."""

from fedprompt.common.methods.spec import ALL_TASKS, Capability, Count, Defaults, Depth, Method
from fedprompt.common.settings.section import Section


class VPTSettings(Section):
    visual_tokens: Count = 1
    """The number of visual tokens in each layer."""
    visual_depth: Depth = "all"
    """The depth of the visual prompts."""


VPT = Method(
    name="vpt",
    title="VPT",
    description="In VPT all sites train the same visual prompts, which the coordinator averages "
    "after every round.",
    learner="fedprompt.client.learners.baselines:VPTLearner",
    takes_measured_anchors=True,
    tasks=ALL_TASKS,
    requires=(Capability.TEXT, Capability.PROMPTS),
    settings=VPTSettings,
    defaults=Defaults(
        pretrained={
            "backbone.prompt_mode": "pooled",
            "training.learning_rate": 0.002,
            "visual_tokens": 16,
        }
    ),
)
