"""What a method does at a site. The training loop and the messages are not its concern."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedprompt.client.data.dataset import Sample
from fedprompt.client.model.backbone import PROMPT_DEVIATION, class_anchors
from fedprompt.client.model.image_encoder import ImageEncoder, LayerPooling, Need
from fedprompt.client.model.pooling import for_each_image, pool_cases
from fedprompt.client.model.text_tower import Sentences
from fedprompt.client.task import TORCH_TASKS
from fedprompt.common.errors import InputError
from fedprompt.common.files.storage import Arrays
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.methods.spec import Depth
from fedprompt.common.queries.training import Report
from fedprompt.common.seeding import generator
from fedprompt.common.settings.rules import require_capabilities, require_compatible
from fedprompt.common.settings.study import PromptMode, Study

Tensors = dict[str, Tensor]
# Images to (images, classes) logits.
Classifier = Callable[[Sequence[Sample]], Tensor]

# Small micro-batches suit a processor's caches. But they leave a GPU idle, and cost a learner that
# needs its whole batch a second forward pass.
_SMALL_STEP_GB, _LARGE_STEP_GB = 0.5, 4.0
# Stands for the count of a class that the site lacks. Adam rescales a small gradient to a full
# step, so with any more the site would push that class away from all of its images.
NO_IMAGES = 1e-6


@dataclass(frozen=True)
class Batch:
    samples: Sequence[Sample]
    labels: Tensor  # The task's targets: (images,), or for findings (images, classes)


@dataclass(frozen=True)
class MeasuredAnchors:
    anchors: Tensor  # (classes, features), in the units of a text feature
    centre: Tensor  # (features,)


@dataclass
class LocalState:
    """What a site keeps from round to round. Only `prompts` are trained."""

    prompts: Tensors
    memory: Tensors = field(default_factory=dict)


@dataclass(frozen=True)
class Received:
    """The coordinator's side of a round, and the site's own count of each class.

    Under privacy there are no counts, so that none can shape the model.
    """

    prompts: Tensors
    label_counts: Sequence[int]
    round: int
    vectors: dict[str, list[float]] = field(default_factory=dict)
    # How many images are known not to have each class.
    absent_counts: Sequence[int] = ()
    # The site's number of training images. Under privacy, its noised number of patients.
    train_images: int = 0


class Learner(ABC):
    """A method's model and loss at a site. Making one checks that the study fits the backbone.

    Text and visual prompts are (groups, depth, tokens, width), with one group in most methods.
    A learner serves many requests, and in a simulation many sites. What is one site's own
    belongs in its `LocalState`, or is reset in `begin`.
    """

    # Whether `observe` is overridden.
    observes = False
    # The norm of what `image_features` gives for an image, before any centring.
    feature_norm = 1.0

    def __init__(self, study: Study, encoder: ImageEncoder, codebook: Codebook | None) -> None:
        self.study = study
        self.settings: Any = study.method_settings
        self.task = TORCH_TASKS[study.task](study.classes)
        self.encoder = encoder
        self.backbone = encoder.backbone
        self.codebook = codebook
        require_capabilities(study, self.backbone.capabilities)
        require_compatible(study, at_site=True)
        self.prepare()

    @property
    def prompt_mode(self) -> PromptMode | None:
        """How images get prompts, or `None` if only the text has any."""
        return self.study.backbone.prompt_mode

    @property
    def need(self) -> Need:
        """What the image encoder must compute and cache of each image."""
        mode = self.prompt_mode
        return LayerPooling(self.backbone.image.layers) if mode == "pooled" else mode

    @property
    def summed_widths(self) -> tuple[int, ...]:
        """The widths of the vectors that `summed_features` joins."""
        return (self.backbone.feature_width,)

    @property
    def summed_width(self) -> int:
        return sum(self.summed_widths)

    @cached_property
    def measured(self) -> MeasuredAnchors | None:
        """With `anchors = "measured"`. They are zero until the coordinator has sent them."""
        if self.study.anchors != "measured":
            return None
        shape = (len(self.study.classes), self.summed_width)
        rows = np.zeros((shape[0] + 1, shape[1]), np.float32)
        if self.codebook and self.codebook.measured:
            rows = self.codebook.measured_rows(*shape)
        anchors, centre = self.tensors({"anchors": rows[:-1], "centre": rows[-1]}).values()
        length = self.feature_norm
        return MeasuredAnchors(anchors / length / self.backbone.logit_scale, length * centre)

    @cached_property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shape of each tensor of the global model."""
        return {name: tuple(value.shape) for name, value in self.first_prompts().items()}

    @cached_property
    def class_tensors(self) -> set[str]:
        """Those that have a part for each class, found by trying another number of classes."""
        classes = ("a", "b", "c") if len(self.study.classes) == 2 else ("a", "b")
        study = self.study.model_copy(update={"classes": classes})
        other = type(self)(study, self.encoder, Codebook.from_templates(classes)).shapes
        return {name for name, shape in self.shapes.items() if other.get(name) != shape}

    @property
    def centring(self) -> float:
        """`training.centring`, but always 0 under privacy, since it mixes the images' gradients."""
        return 0 if self.study.is_private else self.study.training.centring

    @property
    def needs_whole_batch(self) -> bool:
        """Whether an image's gradient depends on the others of its batch."""
        return self.observes or self.centring > 0

    @abstractmethod
    def prepare(self) -> None:
        """Sets up what stays fixed in training, such as the classes' sentences."""

    @abstractmethod
    def first_prompts(self) -> Tensors:
        """The global model before round 1. It depends on the seed, and not on the site."""

    @abstractmethod
    def image_losses(
        self,
        encoded: Tensors,
        features: Tensor,
        labels: Tensor,
        state: LocalState,
        received: Received,
    ) -> Tensor:
        """(images,): the losses, for `features` of (groups, images, features).

        `encoded` comes from `encode_prompts`. An image's loss must depend on no other image, and
        on the visual prompts only through its features.
        """

    @abstractmethod
    def classifier(self, prompts: Tensors, classes: Sequence[str]) -> Classifier:
        """A function from images to (images, classes) logits. Some `classes` may be untrained."""

    def encode_prompts(self, prompts: Tensors) -> Tensors:
        """All that a step computes without images: text features, and `visual` prompts if any."""
        return prompts

    def notes(self) -> list[str]:
        """What a user should know of how the study fits its backbone."""
        return []

    def begin(self, kept: LocalState | None, received: Received) -> LocalState:
        """What to train from, given the state after the site's last accepted round."""
        return LocalState(received.prompts, kept.memory if kept else {})

    def observe(self, state: LocalState, features: Tensor, labels: Tensor) -> None:  # noqa: B027
        """Sees a whole batch's (groups, images, features) before its losses are taken.

        Set `observes` with it. It is never called under privacy.
        """

    def batch_losses(
        self, encoded: Tensors, state: LocalState, batch: Batch, received: Received
    ) -> Tensor:
        """(images,): encodes and observes the batch, and takes its `image_losses`."""
        features = self.image_features(batch.samples, encoded.get("visual"))
        self.observe(state, features.detach(), batch.labels)
        return self.image_losses(encoded, features, batch.labels, state, received)

    def penalty(self, prompts: Tensors, received: Received) -> Tensor | None:
        """A scalar added to each step's loss. Privacy does not clip it, so it must see no data."""
        return None

    def learning_rate_factor(self, name: str) -> float:
        """Scales the learning rate for one of the prompts."""
        return self.study.training.visual_rate_factor if name == "visual" else 1

    def rows_to_train(self, batch: Batch) -> Tensors:
        """For prompts of which a step may change only some rows, a mask of (rows,)."""
        return {}

    def finish(self, state: LocalState, received: Received) -> tuple[Tensors, Report]:
        """The update and the report that the site sends after training."""
        return state.prompts, self.report()

    def report(self, **fields: Any) -> Report:
        """A report with the codebook's digest, by which the coordinator checks which was used."""
        return Report(codebook_digest=self.codebook.digest if self.codebook else None, **fields)

    def personal_prompts(self, kept: LocalState | None, received: Received) -> Tensors:
        """The site's own model: by default, its prompts as its last training left them."""
        return kept.prompts if kept else received.prompts

    def image_features(self, samples: Sequence[Sample], visual: Tensor | None) -> Tensor:
        """(groups, cases, features): `raw_features`, less the centre of any measured anchors.

        Those of a case of several images are the mean of theirs, so a loss sees it as one image.
        """
        each = None if visual is None else for_each_image(visual, samples)
        features = pool_cases(samples, lambda images: self.raw_features(images, each))
        return features - self.measured.centre if self.measured else features

    def summed_features(self, samples: Sequence[Sample]) -> Tensor:
        """(images, `summed_width`), frozen and of unit length."""
        no_prompts = None
        # With empty prompts in these modes, the frozen pass is cached as the training needs it.
        if self.prompt_mode in ("read-only", "pooled"):
            shape = (1, 1, 0, self.backbone.image.width)
            no_prompts = torch.zeros(shape, device=self.backbone.device.kind)
        return self.raw_features(samples, no_prompts)[0] / self.feature_norm

    def class_vectors(self, classes: Sequence[str], text: Callable[[], Tensor]) -> Tensor:
        """(classes, features): the measured anchors if the study has them, or else `text()`."""
        return self.measured.anchors[self.task.class_indices(classes)] if self.measured else text()

    def prompted_class_vectors(
        self, classes: Sequence[str], sentences: Sentences, prompts: Tensor
    ) -> Tensor:
        """(groups, classes, features), for text prompts of (groups, 1 or classes, depth, ...).

        Prompts move a measured anchor by as much as they move its class's text.
        """
        text = self.task.relative_text(self.backbone.text_features(sentences, prompts))
        if self.measured is None:
            return text
        frozen = self.zero_shot_text(classes)
        return self.class_vectors(classes, lambda: frozen) + text - frozen

    def raw_features(self, samples: Sequence[Sample], visual: Tensor | None) -> Tensor:
        """(groups, images, features) with `visual` prompts, or the frozen ones as one group."""
        if visual is None:
            return self.encoder.features(samples)[None]
        mode = self.study.backbone.prompt_mode
        if torch.is_grad_enabled():
            return self.encoder.prompted(samples, visual, mode)
        parts = self.micro_batches(samples, visual)
        return torch.cat([self.encoder.prompted(samples[p], visual, mode) for p in parts], dim=1)

    def loss(self, logits: Tensor, labels: Tensor, received: Received) -> Tensor:
        """(..., images): the task's loss for (..., images, classes) logits plus `log_prior`.

        Most of a batch's gradient says to raise some class for all images alike. Steps along it
        overshoot at a rate far too low to tell images apart, so `centring` takes a share of it out.
        """
        logits = logits + self.log_prior(received)
        # It fades as the rate falls, or the model would end with its classes out of balance.
        share = 1 - (1 - self.centring) / max(1e-9, self.study.rate_share(received.round))
        if share > 0 and logits.requires_grad:
            logits.register_hook(lambda grad: grad - share * grad.mean(-2, keepdim=True))
        return self.task.losses(logits, labels)

    def log_prior(self, received: Received) -> Tensor:
        """(classes,): the logit adjustment with which all sites learn one balanced classifier."""
        present = torch.tensor(received.label_counts or [1]) + NO_IMAGES
        logits = self.task.prior_logits(present, torch.tensor(received.absent_counts or [1]))
        return self.backbone.device.put(self.study.prior_weight * logits)

    def class_sentences(self, classes: Sequence[str], tokens: int, cut: bool = False) -> Sentences:
        """The tokenized sentences for `prompted_class_vectors`, with room for `tokens` prompts."""
        named = (*classes, *self.task.reference_classes)
        return self.backbone.text.class_sentences(named, self.study.wording, tokens, cut)

    def zero_shot_text(self, classes: Sequence[str]) -> Tensor:
        """(classes, features): the frozen text features of the classes' names."""
        named = (*classes, *self.task.reference_classes)
        return self.task.relative_text(self.backbone.zero_shot_text(named, self.study.wording))

    def codebook_text(self, classes: Sequence[str]) -> Tensor:
        """(classes, features): the frozen text features of the codebook's descriptions."""
        anchors = class_anchors(self.backbone, self.codebook, classes)
        if references := self.task.reference_classes:
            return anchors - self.backbone.zero_shot_text(references, self.study.wording)
        return anchors

    def micro_batches(self, samples: Sequence[Sample], visual: Tensor | None) -> list[slice]:
        """Cuts a batch so that each part's activations fit `compute.step_gb`."""
        if visual is None or self.study.backbone.prompt_mode != "full":
            return [slice(len(samples))]
        device = self.backbone.device
        is_small = device.kind == "cpu" and not self.needs_whole_batch
        step_gb = device.step_gb or (_SMALL_STEP_GB if is_small else _LARGE_STEP_GB)
        fitting = step_gb * 1e9 // self.backbone.image.training_bytes(visual)
        size = max(1, int(fitting) // max((len(s.images) or 1 for s in samples), default=1))
        return [slice(start, start + size) for start in range(0, len(samples), size)]

    def random_init(self, purpose: str, deviation: float, *shape: int) -> Tensor:
        """Normal values of `shape` that depend only on the study's seed and on `purpose`."""
        values = generator(self.study.seed, "first prompts", purpose).normal(0, deviation, shape)
        return torch.tensor(values, dtype=torch.float32, device=self.backbone.device.kind)

    def first_text_prompts(self, groups: int, depth: Depth, tokens: int, noise: float) -> Tensor:
        """(groups, depth, tokens, width): at the input the words that they replace, plus noise."""
        text = self.backbone.text
        layers = layer_count(f"{self.study.section}.text_depth", depth, text.layers)
        words = self.backbone.lead_prompts(self.study.wording, tokens)
        first = words + self.random_init("text", noise, groups, 1, tokens, text.width)
        deeper = self.random_init(
            "deep text", PROMPT_DEVIATION, groups, layers - 1, tokens, text.width
        )
        return torch.cat([first, deeper], dim=1)

    def first_visual_prompts(self, groups: int, depth: Depth, tokens: int) -> Tensor:
        """(groups, depth, tokens, width), at random."""
        shape = (groups, self.visual_layers(depth), tokens, self.backbone.image.width)
        return self.random_init("visual", PROMPT_DEVIATION, *shape)

    def visual_layers(self, depth: Depth) -> int:
        """How many layers get visual prompts, for the method's `visual_depth`."""
        image, key = self.backbone.image, f"{self.study.section}.visual_depth"
        if self.prompt_mode != "pooled":
            return layer_count(key, depth, image.layers)
        most = len(image.pooled_layers)
        limit = (
            f"pooled prompts go into only {most} of this backbone's {image.layers} layers. "
            'Lower it, or set backbone.prompt_mode = "read-only".'
        )
        return layer_count(key, depth, most, limit)

    def tensors(self, arrays: Arrays) -> Tensors:
        device = self.backbone.device.kind
        return {name: torch.tensor(array, device=device) for name, array in arrays.items()}


def new_learner(study: Study, encoder: ImageEncoder, codebook: Codebook | None) -> Learner:
    kind: type[Learner] = resolve_name(study.spec.learner)
    return kind(study, encoder, codebook)


def to_arrays(tensors: Tensors) -> Arrays:
    return {
        name: value.detach().cpu().numpy().astype(np.float32) for name, value in tensors.items()
    }


def layer_count(key: str, depth: Depth, layers: int, limit: str | None = None) -> int:
    """The number that the setting `key` asks for. `limit` says why there are only `layers`."""
    count = layers if depth == "all" else depth
    if layers < max(1, count):
        limit = limit or f"that tower has {layers} layers."
        raise InputError(f"{key} is {depth}, but {limit}")
    return count
