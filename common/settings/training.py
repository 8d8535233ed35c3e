"""How sites train, with what privacy, and how their updates are averaged."""

import math
from typing import Annotated, Literal

from pydantic import Field

from fedprompt.common.settings.section import Cap, Epochs, NonNegative, Positive, Rounds, Section

# A batch grows at most by this factor, since it has to fit in memory.
_MOST_BATCH_GROWTH = 4

Epsilon = Annotated[float, Field(ge=0.1, le=1000)]
Delta = Annotated[float, Field(ge=1e-12, le=0.01)]


class TrainingSettings(Section):
    epochs: Epochs = 1
    """How many passes a site makes over its training images in each round."""
    batch_size: Cap = 32
    """The number of images in one training step."""
    optimizer: Literal["sgd", "adam"] = "sgd"
    """The optimiser at the sites: `adam` or `sgd`."""
    learning_rate: Positive = 0.001
    """The learning rate in round 1."""
    visual_rate_factor: Positive = 1.0
    """Multiplies the learning rate of the visual prompts."""
    momentum: float = Field(default=0.9, ge=0, lt=1)
    """The momentum of SGD, or the first beta of Adam."""
    weight_decay: NonNegative = 0.0
    """The weight decay. With Adam it is decoupled, as in AdamW."""
    schedule: Literal["constant", "cosine"] = "constant"
    """With `cosine`, the learning rate decays over the rounds along a cosine curve. With
    `constant`, it stays the same.
    """
    server_momentum: float = Field(default=0.0, ge=0, lt=1)
    """The coordinator adds this share of the global model's previous step to each new average, as
    in FedAvgM.
    """
    server_momentum_steps: Cap | None = None
    """Weakens the server momentum in long rounds, which need less of it. Suppose that you set 10,
    and the sites take 30 steps in a round. The momentum is then raised to the power 30 / 10, so 0.9
    becomes 0.73. With 10 steps or fewer, or without this setting, the momentum is used as it is.
    """
    views: Annotated[int, Field(ge=1, le=1000)] = 1
    """The number of [augmented copies](docs/guides/backbones.md#data-augmentation), or views, of
    each image to train on. At 1 there is no augmentation.
    """
    augmentation: Literal["crop", "crop-and-flip"] = "crop"
    """How the views are made: `crop`, or `crop-and-flip` as in the papers."""
    prior_weight: float = Field(default=0.0, ge=0, le=10)
    """The strength of the [logit adjustment for rare
    classes](docs/background/methods.md#a-loss-for-long-tails). At 0 the loss is that of the papers.
    Under differential privacy it must be 0.
    """
    max_batches: Rounds | None = None
    """A site [enlarges its batches](docs/background/methods.md#larger-batches-at-larger-sites) if
    an epoch would take more steps than this. They grow to at most four times their size. If you set
    `training.batch_size`, batches grow only if you set this too.
    """
    centring: float = Field(default=0.0, ge=0, lt=1)
    """[Steadies training](docs/background/methods.md#centred-gradients) by subtracting this share
    of a batch's mean gradient from each image's gradient. It must be below 1.
    """

    def batch_size_for(self, images: int) -> int:
        """Batches grow at a large site, because many small steps a round make training noisy."""
        grown = math.ceil(images / self.max_batches) if self.max_batches else 0
        return max(self.batch_size, min(grown, _MOST_BATCH_GROWTH * self.batch_size))

    def batches_for(self, images: int) -> int:
        """How many one epoch has."""
        return math.ceil(images / self.batch_size_for(images))


class PrivacySettings(Section):
    epsilon: Epsilon | None = None
    """Switches differential privacy on. It is the privacy budget ε that each site may spend on the
    study, at least 0.1. A smaller value gives more privacy and more noise.
    """
    delta: Delta = 1e-5
    """The δ of the (ε, δ) guarantee. Keep it well below 1 divided by a site's number of patients.
    """
    clip_norm: float = Field(default=1.0, ge=1e-6, le=1e6)
    """Each patient's gradient is clipped to this norm before the noise is added."""


class RobustSettings(Section):
    average: Literal["mean", "median", "trimmed-mean"] = "mean"
    """How the updates are combined: by their weighted `mean`, their `median` or their
    `trimmed-mean`. The last two give every site the same weight.
    """
    trim: float = Field(default=0.2, gt=0, lt=0.5)
    """The share of the sites' values that the trimmed mean drops at each end."""
    max_norm: Positive | Literal["auto"] | None = None
    """An update that moves the prompts further than this is scaled back. `auto` is 1.5 times the
    median norm of the round's updates.
    """
    max_weight: float = Field(default=1.0, gt=0, le=1)
    """The largest share that one site can have in the weighted mean."""
