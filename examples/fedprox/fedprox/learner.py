"""What FedProx does at a site."""

from torch import Tensor

from fedprompt.api.extend import LocalState, Received, Report, Tensors, VPTLearner


class FedProxLearner(VPTLearner):
    def penalty(self, prompts: Tensors, received: Received) -> Tensor:
        weight: float = self.study.method_settings.weight
        return weight / 2 * (prompts["visual"] - received.prompts["visual"]).square().sum()

    def finish(self, state: LocalState, received: Received) -> tuple[Tensors, Report]:
        drift = (state.prompts["visual"] - received.prompts["visual"]).norm()
        return state.prompts, self.report(scores={"drift": float(drift)})
