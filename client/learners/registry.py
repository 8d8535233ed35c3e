"""The learner of each method."""

from fedprompt.client.learners.base import Learner
from fedprompt.client.learners.capt import CAPTLearner
from fedprompt.client.learners.fedmap import FedMAPLearner
from fedprompt.client.learners.fedmgp import FedMGPLearner
from fedprompt.client.learners.hybrid import HybridLearner
from fedprompt.client.learners.promptfl import PromptFLLearner
from fedprompt.client.learners.references import FixedLearner, LocalLearner
from fedprompt.client.learners.vpt import VPTLearner
from fedprompt.common.settings.methods import Method

LEARNERS: dict[Method, type[Learner]] = {
    "promptfl": PromptFLLearner,
    "fedmgp": FedMGPLearner,
    "capt": CAPTLearner,
    "fedmap": FedMAPLearner,
    "hybrid": HybridLearner,
    "vpt": VPTLearner,
    "zeroshot": FixedLearner,
    "local": LocalLearner,
    "probe": FixedLearner,
}
