"""The strategy of each method."""

from fedprompt.common.settings.methods import Method
from fedprompt.strategies.base import PromptStrategy
from fedprompt.strategies.capt.strategy import CAPT
from fedprompt.strategies.fedmap import FedMAP
from fedprompt.strategies.fedmgp import FedMGP
from fedprompt.strategies.hybrid import Hybrid
from fedprompt.strategies.promptfl import PromptFL
from fedprompt.strategies.references import Local, Unchanged

STRATEGIES: dict[Method, type[PromptStrategy]] = {
    "promptfl": PromptFL,
    "fedmgp": FedMGP,
    "capt": CAPT,
    "fedmap": FedMAP,
    "hybrid": Hybrid,
    "vpt": PromptStrategy,
    "zeroshot": Unchanged,
    "local": Local,
    "probe": Unchanged,
}
