"""FedMGP: several groups of paired text and visual prompts, of which a site sends a few."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedprompt.client.learners.base import Classifier, Learner, LocalState, Received, Tensors
from fedprompt.common.methods.fedmgp import FedMGPSettings, draw
from fedprompt.common.queries.training import Report
from fedprompt.common.settings.study import PromptMode


def group_distance(features: Tensor, kind: str) -> Tensor:
    """For each item of (groups, items, features), the mean distance over pairs of groups."""
    if kind == "none" or len(features) < 2:
        return features.new_zeros(features.shape[1])
    # Slices, not an index of all pairs: that one's gradient is summed in no fixed order on CUDA.
    first = torch.cat([features[:-gap] for gap in range(1, len(features))])
    second = torch.cat([features[gap:] for gap in range(1, len(features))])
    if kind == "cosine":
        return 1 - (first * second).sum(-1).mean(0)
    difference = first - second
    if kind == "euclidean":
        distance: Tensor = torch.linalg.vector_norm(difference, dim=-1).mean(0)
        return distance
    return (difference.abs() if kind == "l1" else difference.square()).mean((0, 2))


def group_count(settings: FedMGPSettings, label_counts: Sequence[int]) -> int:
    """With `auto`, one or two images a class get fewer groups, which they could not fill."""
    held = [count for count in label_counts if count]
    per_class = math.ceil(sum(held) / len(held)) if held else 1
    if settings.groups != "auto" or per_class > 2 or not label_counts:
        return settings.most_groups
    return min(settings.most_groups, settings.slots + per_class - 1)


class FedMGPLearner(Learner):
    settings: FedMGPSettings

    @property
    def prompt_mode(self) -> PromptMode | None:
        return super().prompt_mode if self.settings.visual_tokens else None

    def prepare(self) -> None:
        self.sentences = self.class_sentences(self.study.classes, self.settings.text_tokens)

    def first_prompts(self) -> Tensors:
        return {name: groups[: self.settings.slots] for name, groups in self._all_groups().items()}

    def begin(self, kept: LocalState | None, received: Received) -> LocalState:
        """Global slot i overwrites the group that went to slot i; for a new site, group i."""
        count = group_count(self.settings, received.label_counts)
        own = kept.prompts if kept else {k: v[:count] for k, v in self._all_groups().items()}
        prompts = {}
        for name, shared in received.prompts.items():
            sent = kept.memory[f"{name}_drawn"].long() if kept else slice(len(shared))
            prompts[name] = own[name].clone()
            prompts[name][sent] = shared
        return LocalState(prompts)

    def encode_prompts(self, prompts: Tensors) -> Tensors:
        text = self.prompted_class_vectors(
            self.study.classes, self.sentences, prompts["text"][:, None]
        )
        return prompts | {"text": text}

    def image_losses(
        self,
        encoded: Tensors,
        features: Tensor,
        labels: Tensor,
        state: LocalState,
        received: Received,
    ) -> Tensor:
        settings, text = self.settings, encoded["text"]
        logits = self.backbone.logits(features, text)  # (groups, images, classes)
        errors = self.loss(logits, labels, received)
        kind = settings.l2_form if settings.diversity == "l2" else settings.diversity
        distance = (group_distance(text, kind).mean() + group_distance(features, kind)) / 2
        sign = -1 if settings.diversity_sign == "apart" else 1
        return errors.mean(0) + sign * settings.diversity_weight * distance

    def finish(self, state: LocalState, received: Received) -> tuple[Tensors, Report]:
        scores = {}
        for name, groups in state.prompts.items():
            cosines = normalize(groups.flatten(1)) @ normalize(received.prompts[name].flatten(1)).T
            # Before round 1 has ended there are no global groups to resemble.
            scores[name] = cosines.amax(1).tolist() if received.round > 1 else [0.0] * len(groups)
        drawn = draw(self.settings, scores, received.vectors)
        vectors = {f"{name}_scores": values for name, values in scores.items()}
        for name, indices in drawn.items():
            vectors[f"{name}_drawn"] = [float(index) for index in indices]
            state.memory[f"{name}_drawn"] = state.prompts[name].new_tensor(indices)
        return {name: state.prompts[name][drawn[name]] for name in drawn}, self.report(
            vectors=vectors
        )

    def personal_prompts(self, kept: LocalState | None, received: Received) -> Tensors:
        return self.begin(kept, received).prompts

    def classifier(self, prompts: Tensors, classes: Sequence[str]) -> Classifier:
        sentences = self.class_sentences(classes, self.settings.text_tokens)
        text = self.prompted_class_vectors(classes, sentences, prompts["text"][:, None])
        visual = prompts.get("visual")
        return lambda samples: self.backbone.logits(
            self.image_features(samples, visual), text
        ).mean(0)

    def _all_groups(self) -> Tensors:
        settings, count = self.settings, self.settings.most_groups
        groups = {
            "text": self.first_text_prompts(
                count, settings.text_depth, settings.text_tokens, settings.text_noise
            )
        }
        if settings.visual_tokens:
            groups["visual"] = self.first_visual_prompts(
                count, settings.visual_depth, settings.visual_tokens
            )
        return groups
