"""The references that train no prompts: zero-shot, and the pooled probe."""

from dataclasses import replace
from typing import Literal

from fedprompt.common.methods.oneshot import LayerNumbers
from fedprompt.common.methods.spec import ALL_TASKS, ROUNDS, TEST, Capability, CountOrZero, Method
from fedprompt.common.settings.section import Positive, Section


class ProbeSettings(Section):
    penalty: Positive | Literal["auto"] = "auto"
    """The L2 penalty of the logistic regression, which multiplies half the sum of the squared
    weights. `auto` chooses on the validation images.
    """
    patch_layers: CountOrZero = 0
    """Adds the patch means of this many layers to the features, as `hybrid` does."""
    layers: LayerNumbers | Literal["auto"] | None = None
    """Uses the features that `oneshot` would take from these layers. It cannot be combined with
    `probe.patch_layers`.
    """


ZEROSHOT = Method(
    name="zeroshot",
    title="Zero-shot",
    description="An image gets the class whose name it matches best.",
    reference="Nothing is trained, so the zero-shot, global and personal models are the same.",
    learner="fedprompt.client.learners.linear:FixedLearner",
    strategy="fedprompt.strategies.baselines:Unchanged",
    requires=(Capability.TEXT,),
    tasks=ALL_TASKS,
    trains=False,
)
PROBE = replace(
    ZEROSHOT,
    name="probe",
    title="Pooled probe",
    description="One linear classifier was fitted to the backbone's features of all sites' "
    "training images, with every class weighing the same, and with a penalty of $penalty on its "
    "weights.",
    reference="It pools the sites' data, which hospitals could not do.",
    learner="fedprompt.client.learners.linear:ProbeLearner",
    phases=("fedprompt.simulation.probe:run", ROUNDS, TEST),
    requires=(),
    settings=ProbeSettings,
)
