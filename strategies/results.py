"""What a strategy makes of the sites' replies."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from fedprompt.common.tasks.scores import Confusion
from fedprompt.common.wire.messages import MODEL_KINDS, EvaluateReply, ModelKind
from fedprompt.strategies.screening import Update


@dataclass(frozen=True)
class Training:
    # As they arrived, by the site's name.
    updates: Sequence[Update] = ()
    refused: Mapping[str, str] = field(default_factory=dict)
    # Whether there were `min_sites` updates. If not, nothing has changed.
    is_applied: bool = False
    clipped: Sequence[str] = ()
    # How many numbers a site has sent.
    upload_values: int = 0
    # What the method says of the round, as JSON.
    details: Mapping[str, Any] = field(default_factory=dict)
    # By site, of tensors that were added up as they came and so are not in `updates`.
    digests: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    # Under masking no site tells its own.
    summed_loss: float | None = None

    @property
    def loss(self) -> float | None:
        """The mean for an image, over the sites that tell theirs."""
        told = [(u.reply.loss, u.reply.examples) for u in self.updates if u.reply.loss is not None]
        total = sum(examples for _, examples in told)
        return (
            sum(loss * (examples / total) for loss, examples in told) if told else self.summed_loss
        )


@dataclass(frozen=True)
class Evaluation:
    replies: Mapping[str, EvaluateReply] = field(default_factory=dict)
    refused: Mapping[str, str] = field(default_factory=dict)
    pooled: Mapping[ModelKind, Confusion] = field(
        default_factory=lambda: {kind: Confusion([]) for kind in MODEL_KINDS}
    )
    # The sites whose counts are in `pooled` by a masked sum, and not in their replies.
    masked: Sequence[str] = ()

    @property
    def withheld(self) -> list[str]:
        """The sites that `pooled` lacks, since their policy forbids counts."""
        unseen = (site for site, reply in self.replies.items() if reply.is_withheld)
        return [site for site in unseen if site not in self.masked]
