"""All that another package needs to add a method. `docs/guides/extending.md` shows how.

The names at a site need PyTorch, which a coordinator lacks, so they are imported at first use.
"""

from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from fedprompt.common.methods.spec import Capability, Count, Defaults, Depth, Measure, Method
from fedprompt.common.methods.vpt import VPT, VPTSettings
from fedprompt.common.queries.training import Bucket, Buckets, Report, Weighted
from fedprompt.common.settings.section import NonNegative, Positive, Section
from fedprompt.server.diagnostics.base import Diagnostics
from fedprompt.strategies.base import PromptStrategy
from fedprompt.strategies.screening import Update

if TYPE_CHECKING:
    from fedprompt.client.learners.base import Classifier, Learner, LocalState, Received, Tensors
    from fedprompt.client.learners.baselines import VPTLearner

__all__ = [
    "VPT",
    "Bucket",
    "Buckets",
    "Capability",
    "Classifier",
    "Count",
    "Defaults",
    "Depth",
    "Diagnostics",
    "Learner",
    "LocalState",
    "Measure",
    "Method",
    "NonNegative",
    "Positive",
    "PromptStrategy",
    "Received",
    "Report",
    "Section",
    "Tensors",
    "Update",
    "VPTLearner",
    "VPTSettings",
    "Weighted",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"{__name__} has no {name}")
    module = "baselines" if name == "VPTLearner" else "base"
    return resolve_name(f"fedprompt.client.learners.{module}:{name}")
