"""FedMAP: deep visual prompts that pull image features onto a codebook's anchors."""

from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedprompt.client.learners.base import Classifier, Learner, LocalState, Received, Tensors
from fedprompt.common.methods.fedmap import FedMAPSettings
from fedprompt.common.queries.training import Report

# The effective rank is taken over the round's latest training features, at most this many.
_RANK_IMAGES = 1024


def effective_rank(features: Tensor) -> float:
    """The exponential of the entropy of the centred features' normalised singular values."""
    values = torch.linalg.svdvals(features - features.mean(0))
    if values.sum() == 0:
        return 0.0
    return float(torch.special.entr(values / values.sum()).sum().exp())


def misalignment(prototypes: Tensor, anchors: Tensor) -> float:
    """The root mean square gap between the two cosine matrices."""
    return float((prototypes @ prototypes.T - anchors @ anchors.T).square().mean().sqrt())


class FedMAPLearner(Learner):
    settings: FedMAPSettings
    observes = True

    def prepare(self) -> None:
        self.vectors = self._class_anchors(self.study.classes)
        self.anchors = self._directions(self.vectors)
        self._latest_features: deque[Tensor] = deque()

    def first_prompts(self) -> Tensors:
        settings = self.settings
        return {
            "visual": self.first_visual_prompts(1, settings.visual_depth, settings.visual_tokens)
        }

    def begin(self, kept: LocalState | None, received: Received) -> LocalState:
        if self.study.is_private:
            # A prototype would carry one image into another's gradient. The anchors stand in.
            return LocalState(received.prompts, {"prototypes": self.anchors})
        self._latest_features = deque(maxlen=min(_RANK_IMAGES, sum(received.label_counts)))
        # The prototype of a class that the site has not seen is zero.
        memory = kept.memory if kept else {"prototypes": torch.zeros_like(self.anchors)}
        return LocalState(received.prompts, memory)

    def observe(self, state: LocalState, features: Tensor, labels: Tensor) -> None:
        self._latest_features.extend(features[0])
        directions = self._directions(features[0])
        state.memory["prototypes"] = self._update_prototypes(
            state.memory["prototypes"], directions, labels
        )

    def image_losses(
        self,
        encoded: Tensors,
        features: Tensor,
        labels: Tensor,
        state: LocalState,
        received: Received,
    ) -> Tensor:
        features, prototypes = features[0], state.memory["prototypes"]
        # The paper's two terms: MSA aligns an image with its anchor, and TSA aligns the cosines
        # to the site's prototypes with the cosines between the anchors.
        msa = self.loss(self.backbone.logits(features, self.vectors), labels, received)
        aims = self.task.target_directions(labels, self.anchors)
        # An image without any finding has no aim, and so no TSA term.
        seen = prototypes.any(1) & aims.any(1, keepdim=True)
        gaps = self._directions(features) @ prototypes.T - aims @ self.anchors.T
        tsa = (gaps.square() * seen).sum(1) / seen.sum(-1).clamp(min=1)
        return msa + self.settings.tsa_weight * tsa

    def finish(self, state: LocalState, received: Received) -> tuple[Tensors, Report]:
        """Prototypes are means of patients' features. They stay; two numbers about them leave."""
        prototypes, scores = state.memory["prototypes"], {}
        seen = prototypes.any(1)
        if len(self._latest_features) > 1 and prototypes.isfinite().all():
            scores["effective_rank"] = effective_rank(torch.stack(list(self._latest_features)))
        if seen.sum() > 1 and not self.study.is_private:
            scores["misalignment"] = misalignment(prototypes[seen], self.anchors[seen])
        return state.prompts, self.report(scores=scores)

    def classifier(self, prompts: Tensors, classes: Sequence[str]) -> Classifier:
        anchors, visual = self._class_anchors(classes), prompts["visual"]
        return lambda samples: self.backbone.logits(
            self.image_features(samples, visual)[0], anchors
        )

    def _class_anchors(self, classes: Sequence[str]) -> Tensor:
        return self.class_vectors(classes, lambda: self.codebook_text(classes))

    def _directions(self, vectors: Tensor) -> Tensor:
        """TSA compares cosines. Vectors have unit length unless they are differences."""
        are_differences = self.measured or self.task.reference_classes
        return normalize(vectors, dim=-1) if are_differences else vectors

    def _update_prototypes(self, prototypes: Tensor, features: Tensor, labels: Tensor) -> Tensor:
        members = self.task.multi_hot(labels).T  # (classes, images)
        momentum = self.settings.prototype_momentum
        # From a zero prototype this gives the batch's own normalised mean.
        moved = normalize(momentum * prototypes + (1 - momentum) * normalize(members @ features))
        return torch.where(members.any(1, keepdim=True), moved, prototypes)
