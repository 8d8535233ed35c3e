"""PromptFL (Guo et al.), the baseline. The schema's values are the paper's."""

from typing import Literal

from fedprompt.common.methods.spec import ALL_TASKS, Capability, Count, Defaults, Depth, Method
from fedprompt.common.settings.section import Section


class PromptFLSettings(Section):
    text_tokens: Count = 4
    """The number of learned tokens before a class's name."""
    text_depth: Depth = 1
    """The depth of the text prompts."""
    text_start: Literal["words", "random"] = "words"
    """Whether the tokens start as the `words` of the sentence or at `random`. Where the other
    papers compare with PromptFL, they give it 16 random tokens.
    """


PROMPTFL = Method(
    name="promptfl",
    title="PromptFL",
    description="In PromptFL all sites train the same text prompt, which the coordinator averages "
    "after every round.",
    learner="fedprompt.client.learners.baselines:PromptFLLearner",
    takes_measured_anchors=True,
    has_text_prompts=True,
    has_visual_prompts=False,
    tasks=ALL_TASKS,
    requires=(Capability.TEXT,),
    settings=PromptFLSettings,
    unused_settings={"training.visual_rate_factor": "it has no visual prompts"},
    defaults=Defaults(pretrained={"training.learning_rate": 0.003, "text_depth": "all"}),
)
