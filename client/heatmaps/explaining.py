"""Finds the images of a case that count most for its label, and the evidence in each."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch import Tensor

from fedprompt.client import inference
from fedprompt.client.data.dataset import Sample, images_of
from fedprompt.client.data.images.scans import ScanImages
from fedprompt.client.heatmaps.evidence import EvidenceFinder
from fedprompt.client.learners.base import Classifier, Learner, Tensors
from fedprompt.common.tasks.base import Prediction

_MOST_SHOWN = 4
_THUMBNAIL_SIDE = 900


@dataclass(frozen=True)
class Panel:
    """One image as the model sees it, and the evidence (rows, columns) that spans it."""

    image: Image.Image
    evidence: NDArray[np.float32]
    caption: str


@dataclass(frozen=True)
class SlideMap:
    thumbnail: Image.Image
    # Of each tile that the model saw: its centre and side in the thumbnail, and its evidence.
    tiles: list[tuple[float, float, float, float]]


@dataclass(frozen=True)
class Explanation:
    """Of one class. Its panels are the images that speak most for it, the strongest first."""

    name: str
    panels: list[Panel]
    slide: SlideMap | None


class Explainer:
    def __init__(self, learner: Learner, prompts: Tensors, classifier: Classifier) -> None:
        self._learner, self._classifier = learner, classifier
        self._finder, backbone = EvidenceFinder(learner, prompts), learner.backbone
        blanks = (Image.new("RGB", (backbone.image_size,) * 2, c) for c in ("black", "white"))
        self._black, self._white = map(backbone.preprocess, blanks)

    def explain(self, case: Sample, prediction: Prediction) -> Explanation:
        name, contrast = self._contrast(prediction)
        images, scores = images_of([case]), np.zeros(1)
        if len(images) > 1:  # A case's logits are the mean of its images'.
            batches = inference.cut_into_batches(images)
            logits = [inference.batch_logits(self._classifier, batch) for batch in batches]
            scores = np.concatenate(logits) @ contrast.numpy()
        order = np.argsort(-scores, kind="stable").tolist()
        panels = [self._panel(images, i, contrast) for i in order[:_MOST_SHOWN]]
        return Explanation(name, panels, _slide_map(images, scores, images[order[0]]))

    def _contrast(self, prediction: Prediction) -> tuple[str, Tensor]:
        """The class to explain, and the weights (classes,) that set its logit against the rest."""
        logits, chances = prediction.logits, prediction.probabilities
        is_single = self._learner.study.task == "single-label"
        called = [name for name in logits if name in prediction.label.split("|")] or list(logits)
        name = prediction.label if is_single else max(called, key=chances.__getitem__)
        is_own = torch.tensor([each == name for each in logits])
        rivals = torch.tensor([*logits.values()]).masked_fill(is_own, -torch.inf).softmax(0)
        return name, is_own.float() - rivals if is_single else is_own.float()

    def _panel(self, images: list[Sample], index: int, contrast: Tensor) -> Panel:
        image = images[index]
        pixels = self._learner.backbone.preprocess(image.open())
        values = ((pixels - self._black) / (self._white - self._black)).clamp(0, 1)
        seen = Image.fromarray((255 * values).round().byte().permute(1, 2, 0).numpy())
        caption = f"image {index + 1} of {len(images)}" if len(images) > 1 else ""
        if isinstance(source := image.source, ScanImages):
            kind = "tile" if source.scan.kind == "slide" else "slice"
            caption = f"{kind} {int(image.name) + 1} of {source.scan.size}"
        return Panel(seen, self._finder.find(pixels, contrast).numpy(), caption)


def _slide_map(images: list[Sample], scores: NDArray[np.float64], best: Sample) -> SlideMap | None:
    """Of the slide that has the strongest tile."""
    if not isinstance(source := best.source, ScanImages) or source.scan.kind != "slide":
        return None
    slide = source.files.slide(source.scan.files[0])
    longest = max(slide.rows, slide.columns)
    side = _THUMBNAIL_SIDE / longest
    size = (max(1, round(slide.columns * side)), max(1, round(slide.rows * side)))
    thumbnail = slide.overview(-(-_THUMBNAIL_SIDE // longest)).resize(size)
    tiles = []
    for image, score in zip(images, scores.tolist(), strict=True):
        if image.source is source:
            row, column = slide.places[int(image.name)].tolist()
            tiles.append(((column + 0.5) * side, (row + 0.5) * side, side, score))
    return SlideMap(thumbnail, tiles)
