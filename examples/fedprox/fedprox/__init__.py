"""FedProx (Li et al., MLSys 2020) on deep visual prompts. A coordinator imports this file alone."""

from fedprompt.api.extend import VPT, Measure, Method, NonNegative, VPTSettings


class FedProxSettings(VPTSettings):
    # The paper's mu. At 0 the method is `vpt`.
    weight: NonNegative = 0.01


FEDPROX = Method(
    name="fedprox",
    title="FedProx",
    description="In FedProx all sites train the same visual prompts, which the coordinator "
    "averages. A penalty keeps each site's prompts near the global ones meanwhile.",
    learner="fedprox.learner:FedProxLearner",
    takes_measured_anchors=True,
    tasks=("single-label", "multi-label"),
    settings=FedProxSettings,
    defaults=VPT.defaults,
    measures={"drift": Measure("Drift", "how far a site's prompts move in one round")},
)
