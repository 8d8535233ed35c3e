"""Our own recipe, and `local`, which is the same at each site alone."""

from dataclasses import replace

from fedprompt.common.methods.spec import (
    ALL_TASKS,
    CountOrZero,
    Defaults,
    Depth,
    Method,
)
from fedprompt.common.settings.section import NonNegative, Positive, Section, TextOrEmpty


class HybridSettings(Section):
    codebook: TextOrEmpty | None = None
    """The codebook that describes the classes. By default it is `fedmap.codebook`."""
    visual_tokens: CountOrZero = 2
    """The number of visual tokens in each layer."""
    visual_depth: Depth = "all"
    """The depth of the visual prompts."""
    anchor_weight: NonNegative = 1.0
    """A class's weight vector starts as the text features of its descriptions, times this number.
    At 0, training starts without the text.
    """
    patch_layers: CountOrZero = 3
    """The number of layers whose [patch means](docs/background/methods.md#hybrid) are appended to
    the features.
    """
    offset_rate: Positive = 65.0
    """The learning rate of the offsets, which are the learned part of each class's weight vector.
    It is [scaled down](docs/background/methods.md#hybrid) to suit the study and the backbone.
    """
    prior_weight: NonNegative = 1.0
    """Takes the place of `training.prior_weight` for this method."""


HYBRID = Method(
    name="hybrid",
    title="Hybrid",
    description="The hybrid method trains weights for each class, and also prompts if the backbone "
    "takes them. Each site corrects for its own mix of classes as it trains, so that common "
    "classes do not outweigh rare ones. "
    "The coordinator averages the sites' results after every round.",
    also_sends="A site also sends the weights of each class. They are sums of the features of that "
    "class's images.",
    learner="fedprompt.client.learners.hybrid:HybridLearner",
    strategy="fedprompt.strategies.fedmap:FedMAP",
    needs_label_counts="under privacy",
    takes_measured_anchors=True,
    has_class_weights=True,
    tasks=ALL_TASKS,
    settings=HybridSettings,
    defaults=Defaults(
        pretrained={
            "training.learning_rate": 0.002,
            "training.batch_size": 16,
            "training.centring": 0,
            "training.max_batches": None,
        },
    ),
)
LOCAL = replace(
    HYBRID,
    name="local",
    title="Training alone",
    description="Each site followed the hybrid recipe alone, and its personal model is the result.",
    reference="Each site trains alone, and the largest one's model stands in as the global model.",
    also_sends="",
    learner="fedprompt.client.learners.hybrid:LocalLearner",
    strategy="fedprompt.strategies.baselines:Local",
    takes_measured_anchors=False,
    section_of="hybrid",
)
