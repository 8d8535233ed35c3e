"""How much each part of an image speaks for a class.

On a ViT it is Grad-CAM (Selvaraju et al., 2017) on the patches' tokens, averaged with its variant
HiResCAM (Draelos and Carin, 2020) and over the upper layers. A backbone that does not show its
layers gets occlusion (Zeiler and Fergus, 2014).
"""

import math
from copy import copy
from itertools import product

import torch
from torch import Tensor

from fedprompt.client.data.dataset import Sample
from fedprompt.client.inference import model_classifier
from fedprompt.client.learners.base import Learner, Tensors, new_learner
from fedprompt.client.model.pixel_encoder import PixelEncoder, Pixels, turn_back

# Occlusion hides each square of two by two of so many cells a side.
_CELLS = 8
_OCCLUDED_A_PASS = 8


class EvidenceFinder:
    def __init__(self, learner: Learner, prompts: Tensors) -> None:
        self._backbone = backbone = copy(learner.backbone)
        self._streams: list[tuple[int, Tensor]] = []
        self._side = math.isqrt(backbone.extractor.patches)
        self._has_grid = backbone.takes_prompts and self._side**2 == backbone.extractor.patches
        if self._has_grid:
            backbone.extractor = copy(backbone.image)
            backbone.image.watch = lambda *seen: self._streams.append(seen)
        own = new_learner(learner.study, PixelEncoder(backbone, lambda x: x), learner.codebook)
        self._classifier = model_classifier(own, prompts)

    def find(self, pixels: Tensor, contrast: Tensor) -> Tensor:
        """(rows, columns) over the preprocessed `pixels` (3, side, side), in logits.

        `contrast` (classes,) weighs the logits into the score that is explained.
        """
        pixels, contrast = map(self._backbone.device.put, (pixels[None], contrast))
        found = self._by_gradient if self._has_grid else self._by_occlusion
        return found(pixels, contrast).detach().float().cpu()

    def _scores(self, pixels: Tensor, contrast: Tensor) -> Tensor:
        with self._backbone.device.autocast():
            logits = self._classifier([Sample(Pixels(pixels), "pixels")])
        return logits.float() @ contrast.float()

    @torch.enable_grad()
    def _by_gradient(self, pixels: Tensor, contrast: Tensor) -> Tensor:
        """A patch's token, less the average one, along the gradient.

        Grad-CAM takes the mean gradient of all patches, and so forgets where the model looks.
        HiResCAM takes each patch's own, and so misses a strong mark that saturates the norms.
        """
        self._streams.clear()
        score = self._scores(pixels.clone().requires_grad_(), contrast).sum()
        layers, streams = zip(*self._streams, strict=True)
        gradients = torch.autograd.grad(score, streams, materialize_grads=True)
        tower = self._backbone.image
        patches = slice(tower.parts.lead, tower.parts.lead + tower.patches)
        found = pixels.new_zeros(max(layers) + 1, self._side, self._side)
        for layer, stream, gradient in zip(layers, streams, gradients, strict=True):
            tokens, own_gradient = stream[:, :, patches].detach(), gradient[:, :, patches]
            weights = (own_gradient + own_gradient.mean(2, True)) / 2
            shares = (weights * (tokens - tokens.mean(2, True))).sum((1, 3))
            for view, own in enumerate(shares.view(-1, 1, 1, self._side, self._side)):
                found[layer] += turn_back(own, view)[0, 0]
        return found[len(found) // 3 :].mean(0)  # The first layers add little but noise.

    @torch.no_grad()
    def _by_occlusion(self, pixels: Tensor, contrast: Tensor) -> Tensor:
        """What the score loses, on average, when a cell is among those that are hidden."""
        edges = [pixels.shape[-1] * cell // _CELLS for cell in range(_CELLS + 1)]
        places = list(product(range(_CELLS - 1), repeat=2))
        hidden = pixels.repeat(len(places), 1, 1, 1)
        covers = pixels.new_zeros(len(places), _CELLS, _CELLS)
        for image, cover, (row, column) in zip(hidden, covers, places, strict=True):
            rows, columns = (slice(edges[start], edges[start + 2]) for start in (row, column))
            image[:, rows, columns] = pixels[0].mean((1, 2), keepdim=True)
            cover[row : row + 2, column : column + 2] = 1
        scores = torch.cat(
            [self._scores(part, contrast) for part in hidden.split(_OCCLUDED_A_PASS)]
        )
        losses = self._scores(pixels, contrast) - scores
        return (covers * losses[:, None, None]).sum(0) / covers.sum(0)
