"""A linear classifier that the coordinator solves for from the sites' sums, as Fed3R does."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from fedprompt.common.methods.spec import ALL_TASKS, TEST, Count, Method
from fedprompt.common.settings.section import Section

LayerNumbers = Annotated[
    tuple[Count, ...],
    Field(min_length=1, max_length=16),
    BeforeValidator(lambda given: [given] if isinstance(given, int | float) else given),
]
Views = Annotated[int, Field(ge=1, le=8)]


class OneShotSettings(Section):
    layers: LayerNumbers | Literal["auto"] = "auto"
    views: Views = 1
    shrinkage: Annotated[float, Field(ge=1e-4, le=1e6)] | Literal["auto"] = "auto"
    # A simulation settles "auto". Elsewhere it means no.
    leave_one_out: bool | Literal["auto"] = "auto"


ONESHOT = Method(
    name="oneshot",
    title="One-shot",
    description="Each site adds up its images' frozen features, and their products, once. From "
    "the totals the coordinator solves for the linear classifier that pooling the images would "
    "have given, with every class weighing the same. No prompts are trained.",
    learner="fedprompt.client.learners.linear:OneShotLearner",
    strategy="fedprompt.strategies.baselines:Unchanged",
    phases=("fedprompt.server.phases.oneshot:run", TEST),
    settings=OneShotSettings,
    sums_features=True,
    tasks=ALL_TASKS,
    trains=False,
    under_masking={"leave_one_out": (False, "leaving a site out shows it the others' totals")},
)
