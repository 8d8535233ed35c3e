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
    """The layers whose features are used, such as `[6, 8]`. `auto` takes those at a half, three
    quarters and the end of the backbone.
    """
    views: Views = 1
    """Uses up to 8 rotated and mirrored copies of each image. Keep it at 1 where left and right
    matter.
    """
    shrinkage: Annotated[float, Field(ge=1e-4, le=1e6)] | Literal["auto"] = "auto"
    """How strongly the covariance is regularised, from 0.0001 to 10⁶. `auto` chooses on the
    validation images.
    """
    leave_one_out: bool | Literal["auto"] = "auto"
    """Also measures [what each site gains by
    joining](docs/guides/evidence.md#what-a-site-gains-by-joining). `auto` does so in a simulation
    of up to 8 sites, unless it has secure aggregation, `folds` or a policy that forbids it. In a
    real study `auto` means false.
    """


ONESHOT = Method(
    name="oneshot",
    title="One-shot",
    description="Each site adds up its images' features, and their products. From the totals the "
    "coordinator computes a simple rule that tells the classes apart, with every class "
    "weighing the same. The technique is called linear discriminant analysis. Without noise, "
    "the result is the same as if those images were in one place. No prompts are trained.",
    learner="fedprompt.client.learners.linear:OneShotLearner",
    strategy="fedprompt.strategies.baselines:Unchanged",
    phases=("fedprompt.server.phases.oneshot:run", TEST),
    settings=OneShotSettings,
    sums_features=True,
    tasks=ALL_TASKS,
    trains=False,
    under_masking={
        "leave_one_out": (False, "oneshot.leave_one_out shows each site the total of the others")
    },
)
