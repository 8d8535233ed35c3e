"""FedMGP (Bo et al., NeurIPS 2025). The schema's values are the paper's.

Its draw is here too, since a site makes it and the coordinator repeats it as a check.
"""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Literal, Self

from pydantic import model_validator

from fedprompt.common.methods.spec import (
    ALL_TASKS,
    Capability,
    Count,
    CountOrZero,
    Defaults,
    Depth,
    Method,
)
from fedprompt.common.settings.section import NonNegative, Positive, Section

if TYPE_CHECKING:  # `--help` loads every method, so NumPy is imported only where it is used.
    from fedprompt.common.statistics.fixed_point import Real

Vectors = Mapping[str, Sequence[float]]

_AUTO_GROUPS = 5


class FedMGPSettings(Section):
    groups: Count | Literal["auto"] = 5
    """The number of groups of prompts that a site keeps. `auto` is 5, or fewer at a site that
    has only one or two images of each class.
    """
    shared_groups: Count = 2
    """The number of groups that a site sends in each round."""
    text_tokens: Count = 2
    """The number of text tokens in a group."""
    text_depth: Depth = 1
    """The depth of the text prompts."""
    text_noise: NonNegative = 0.01
    """The standard deviation of the noise that is added to the initial text prompts, so that the
    groups start out different.
    """
    visual_tokens: CountOrZero = 2
    """The number of visual tokens in a group."""
    visual_depth: Depth = 1
    """The depth of the visual prompts."""
    diversity: Literal["l1", "l2", "cosine", "none"] = "l1"
    """The distance between groups that the diversity term uses: `l1`, `l2`, `cosine`, or `none` for
    no such term.
    """
    l2_form: Literal["mean-square", "euclidean"] = "mean-square"
    """What `fedmgp.diversity = "l2"` means: the `euclidean` distance, as the authors have it, or
    `mean-square`, the mean squared difference, which is far smaller. A stored run keeps the form
    that it was trained with.
    """
    diversity_weight: NonNegative = 1.0
    """The weight of the diversity term in the loss."""
    diversity_sign: Literal["apart", "together"] = "apart"
    """Whether the term pushes the groups `apart`, as the paper says, or pulls them `together`, as
    the authors' code does.
    """
    selection: Literal["similarity", "top", "random", "all"] = "similarity"
    """How the groups to send are chosen. `similarity` draws them at random, and favours those that
    resemble the global groups. `top` takes the most similar, `random` draws them evenly, and `all`
    sends every group.
    """
    temperature: Positive = 1.0
    """The softmax temperature of the `similarity` draw. A lower one favours the most similar groups
    more.
    """
    paired: bool = False
    """Makes one draw for text and visual prompts together, in place of one for each."""

    @property
    def most_groups(self) -> int:
        return max(_AUTO_GROUPS, self.shared_groups) if self.groups == "auto" else self.groups

    @property
    def slots(self) -> int:
        """The number of global groups."""
        return self.most_groups if self.selection == "all" else self.shared_groups

    @property
    def modalities(self) -> tuple[str, ...]:
        return ("text", "visual") if self.visual_tokens else ("text",)

    @model_validator(mode="after")
    def _enough_groups(self) -> Self:
        if self.slots > self.most_groups:
            raise ValueError(f"shared_groups ({self.slots}) exceeds groups ({self.groups})")
        return self


FEDMGP = Method(
    name="fedmgp",
    title="FedMGP",
    description="In FedMGP each site keeps several groups of prompts. In each round it sends "
    "some of them, chosen at random. A group is more likely to be sent if it resembles the "
    "prompts that all sites share. The others stay at the site and adapt to its own images.",
    learner="fedprompt.client.learners.fedmgp:FedMGPLearner",
    strategy="fedprompt.strategies.fedmgp:FedMGP",
    vectors=("text_scores", "text_drawn", "visual_scores", "visual_drawn"),
    diagnostics="fedprompt.server.diagnostics.fedmgp:FedMGPDiagnostics",
    takes_measured_anchors=True,
    has_text_prompts=True,
    tasks=ALL_TASKS,
    requires=(Capability.TEXT, Capability.PROMPTS),
    settings=FedMGPSettings,
    defaults=Defaults(
        pretrained={
            "training.learning_rate": 0.002,
            "text_depth": "all",
            "visual_depth": "all",
            "paired": True,
            "temperature": 0.05,
        },
        all_backbones={"l2_form": "euclidean"},
    ),
)


def draw_noise(
    settings: FedMGPSettings, seed: int, site: str, server_round: int
) -> dict[str, list[float]]:
    """For each modality, the Gumbel noise of a site's draw in a round: one number a group."""
    from fedprompt.common.seeding import generator

    random = generator(seed, "draw", site, server_round)
    return {name: random.gumbel(size=settings.most_groups).tolist() for name in settings.modalities}


def draw_logits(settings: FedMGPSettings, scores: Vectors) -> dict[str, "Real"]:
    """For each modality, the logits of the distribution over a site's groups."""
    import numpy as np

    logits = {name: np.asarray(scores[name]) / settings.temperature for name in settings.modalities}
    if settings.selection == "random":
        return {name: np.zeros_like(values) for name, values in logits.items()}
    if settings.paired:
        mean: Real = np.mean(list(logits.values()), axis=0)
        return dict.fromkeys(logits, mean)
    return logits


def draw(settings: FedMGPSettings, scores: Vectors, noise: Vectors) -> dict[str, list[int]]:
    """The group for each slot.

    The highest of logits plus Gumbel noise are a draw without replacement from the softmax.
    """
    import numpy as np

    drawn = {}
    for name, logits in draw_logits(settings, scores).items():
        gumbel = np.asarray(noise["text" if settings.paired else name])[: len(logits)]
        if settings.selection == "all":
            order = np.arange(len(logits))
        elif settings.selection == "top":
            order = np.lexsort((-gumbel, -logits))  # The noise only breaks ties, as in round 1.
        else:
            order = np.argsort(-(logits + gumbel), kind="stable")
        drawn[name] = order[: settings.slots].tolist()
    return drawn
