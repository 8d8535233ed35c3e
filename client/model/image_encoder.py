"""Turns images into features, with or without prompts, doing the frozen work only once."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Literal

import torch
from PIL import Image
from torch import Tensor

from fedprompt.client.data.dataset import Sample, images_of
from fedprompt.client.model.backbone import Backbone, l2_normalize
from fedprompt.client.model.frozen_cache import FrozenCache
from fedprompt.client.model.pooling import for_each_image, pool_cases
from fedprompt.client.model.prefetch import DIHEDRAL, Prefetcher
from fedprompt.common.errors import InputError
from fedprompt.common.settings.study import PromptMode

# "features", "context", "pooled" (the features, then every layer's patch mean), or "layers-DEPTH".
# They are part of the cache's keys. Prompts in the mode "pooled" read the last kind, not the third.
_Kind = str
_LAYERS = "layers-"
# A frozen pass always has this many images. The last bits of a matrix product depend on its
# shape, and a result must not depend on which other images happened to miss the cache.
_PASS_SIZE = {"cpu": 4, "cuda": 32}
# Part of every key. Raise it when the meaning or the layout of an entry changes.
_ENTRY_VERSION = 1
# Their Gram matrix then takes 100 MB of a message.
MOST_FEATURES = 5000


@dataclass(frozen=True)
class LayerPooling:
    """Asks for `Extractor.pool_layers` up to a layer, averaged over turned and mirrored views."""

    depth: int
    views: int = 1

    def with_views(self, samples: Sequence[Sample]) -> list[Sample]:
        return [
            replace(sample, view=view, augmentation=DIHEDRAL) if view else sample
            for sample in samples
            for view in range(self.views)
        ]


# What is wanted of images: prompts in some mode, pooled layers, or with `None` their features.
Need = Literal["full", "read-only"] | LayerPooling | None


class ImageEncoder:
    """Runs a backbone on samples. Features are float32 and on the backbone's device."""

    def __init__(self, backbone: Backbone, cache: FrozenCache | None = None) -> None:
        self.backbone = backbone
        self.cache = cache
        self._prefetcher = Prefetcher(backbone.preprocess)
        self._digests: dict[Sample, str] = {}
        # The latest batch's frozen results, for several models that score it one after another.
        self._latest: dict[Sample, dict[_Kind, Tensor]] = {}
        self.pass_size = _PASS_SIZE[backbone.device.kind]

    def begin_run(self) -> None:
        """Forgets the images so far, for an encoder that serves one study after another."""
        self._digests.clear()
        self._latest = {}
        if self.cache:
            self.cache.begin_run()

    def features(self, samples: Sequence[Sample]) -> Tensor:
        """(cases, features) of the frozen model."""
        put = self.backbone.device.put
        return pool_cases(
            samples, lambda own: put(torch.stack(self._frozen(own, "features"))).float()
        )

    def prompted(self, samples: Sequence[Sample], prompts: Tensor, mode: PromptMode) -> Tensor:
        """(groups, cases, features), for prompts as `ImageTower` takes them."""
        if any(sample.images for sample in samples):
            each = for_each_image(prompts, samples)
            return pool_cases(samples, lambda images: self.prompted(images, each, mode))
        tower, device = self.backbone.image, self.backbone.device
        tokens = self.backbone.visual_unit * prompts
        if mode == "pooled":
            vectors = self.pool_layers(samples, LayerPooling(tower.layers))
            with device.autocast():
                return l2_normalize(tower.pooled(vectors, tokens))
        if mode == "read-only":
            context = list(map(device.put, self._frozen(samples, "context")))
            features = self.features(samples) if tower.parts.pools_patches else None
            with device.autocast():
                return l2_normalize(tower.read_only(context, tokens, features))
        pixels = device.put(torch.stack([self._prefetcher(sample) for sample in samples]))
        with device.autocast():
            return l2_normalize(tower.full(pixels, tokens))

    def with_patch_means(
        self, samples: Sequence[Sample], prompts: Tensor | None, mode: PromptMode, count: int
    ) -> Tensor:
        """(1, images, features + count * width): features, then the means of `count` layers.

        A layer's mean is that of its frozen patches' attention values, at unit length.
        """
        tower, device = self.backbone.image, self.backbone.device
        layers = tower.spaced_layers(count)
        if prompts is not None and mode == "read-only":
            features, context = (
                self.prompted(samples, prompts, mode),
                self._frozen(samples, "context"),
            )
            means = device.put(torch.stack([_patch_means(entry[layers]) for entry in context]))
        else:
            pooled = device.put(torch.stack(self._frozen(samples, "pooled")))
            frozen, means = pooled.tensor_split([-tower.layers * tower.width], dim=1)
            means = means.unflatten(1, (tower.layers, -1))[:, layers]
            features = (
                frozen.float()[None] if prompts is None else self.prompted(samples, prompts, mode)
            )
        return torch.cat([features, l2_normalize(means).flatten(1)[None]], dim=-1)

    def pool_layers(self, samples: Sequence[Sample], wanted: LayerPooling) -> Tensor:
        """(images, all their vectors joined). Each vector had unit length in each view."""
        entries = torch.stack(self._frozen(wanted.with_views(samples), _kind(wanted)))
        return (
            self.backbone.device.put(entries).float().view(len(samples), wanted.views, -1).mean(1)
        )

    def deepest(self, samples: Sequence[Sample], need: Need) -> Tensor:
        """The last frozen vector that `need` computes anyway, so that it costs no other pass."""
        tower = self.backbone.extractor
        if isinstance(need, LayerPooling) and need.depth < tower.layers:
            layers = partial(self.pool_layers, wanted=LayerPooling(need.depth))
            return pool_cases(samples, layers)[:, -tower.width :]
        return self.features(samples)

    def prefetch(
        self, batches: Sequence[Sequence[Sample]], need: Need
    ) -> Iterator[Sequence[Sample]]:
        """Gives out the batches, and decodes the next one's images meanwhile, unless cached."""
        try:
            for index, batch in enumerate(batches):
                coming = images_of(case for near in batches[index : index + 2] for case in near)
                coming = need.with_views(coming) if isinstance(need, LayerPooling) else coming
                self._prefetcher.expect(s for s in coming if self._needs_pixels(s, need))
                yield batch
        finally:
            self._prefetcher.expect(())

    def keep_pixels(self, sample: Sample, image: Image.Image, need: Need) -> None:
        """For an image that has been decoded for another purpose, and is wanted later."""
        views = need.with_views([sample]) if isinstance(need, LayerPooling) else [sample]
        self._prefetcher.keep(views, image)

    def require_pixels(self, case: Sample) -> None:
        """Raises `UnreadableImageError` now, and not in the middle of a batch."""
        for image in images_of([case]):
            self._prefetcher(image)

    def frozen_pass(self, samples: Sequence[Sample], need: Need) -> None:
        """For timing: of at most `pass_size` images, whatever the cache holds."""
        self._run_frozen([self._prefetcher(sample) for sample in samples], _kind(need))

    def is_cached(self, sample: Sample, need: Need) -> bool:
        if sample not in self._digests:
            self._digests[sample] = self._digest(self._prefetcher(sample))
        return not self._needs_pixels(sample, need)

    def entry_bytes(self, need: Need) -> int:
        """About what the cache holds of one image."""
        tower = self.backbone.extractor
        if isinstance(need, LayerPooling):
            inner = need.depth * tower.vectors_per_layer * tower.width
            return 2 * need.views * (inner + self.backbone.feature_width)
        context = 2 * tower.layers * tower.patches * tower.width if need == "read-only" else 0
        return 2 * (context or self.backbone.feature_width)

    def _needs_pixels(self, sample: Sample, need: Need) -> bool:
        if need == "full" or self.cache is None or sample not in self._digests:
            return True
        return not self.cache.has(self._key(sample, _kind(need)))

    def _frozen(self, samples: Sequence[Sample], kind: _Kind) -> list[Tensor]:
        """Rounded through fp16 whether it was cached or not, so that both give the same result."""
        if not all(sample in self._latest for sample in samples):
            self._latest = {sample: {} for sample in samples}
        latest = self._latest
        decoded: dict[Sample, Tensor] = {}
        for sample in (sample for sample in samples if kind not in latest[sample]):
            if self.cache is not None and sample not in self._digests:
                decoded[sample] = self._prefetcher(sample)
                self._digests[sample] = self._digest(decoded[sample])
            if self.cache and (value := self.cache.get(self._key(sample, kind))) is not None:
                latest[sample][kind] = value
        missing = [sample for sample in dict.fromkeys(samples) if kind not in latest[sample]]
        for start in range(0, len(missing), self.pass_size):
            chunk = missing[start : start + self.pass_size]
            pixels = [decoded[s] if s in decoded else self._prefetcher(s) for s in chunk]
            for name, values in self._run_frozen(pixels, kind).items():
                for sample, value in zip(chunk, values[: len(chunk)].cpu(), strict=True):
                    latest[sample][name] = value
                    if self.cache:
                        self.cache.put(self._key(sample, name), value)
        return [latest[sample][kind] for sample in samples]

    def _run_frozen(self, pixels: list[Tensor], kind: _Kind) -> dict[_Kind, Tensor]:
        """That kind of result, and any that comes with it."""
        device, filled = self.backbone.device, pixels + pixels[:1] * (self.pass_size - len(pixels))
        batch = device.put(torch.stack(filled))
        with device.autocast():
            if kind == "features":
                return {kind: l2_normalize(self.backbone.extractor.features(batch)).half()}
            if kind.startswith(_LAYERS):
                tower, depth = self.backbone.extractor, int(kind.removeprefix(_LAYERS))
                found = list(map(l2_normalize, tower.pool_layers(batch, depth)))
                last = {"features": found[-1].half()} if depth >= tower.layers else {}
                return {kind: torch.cat(found, dim=1).half()} | last
            frozen = self.backbone.image.frozen_pass(batch)
        features = l2_normalize(frozen.features).half()
        if kind == "context":
            return {"features": features, kind: frozen.context}
        means = torch.stack([_patch_means(entry).flatten() for entry in frozen.context])
        return {"features": features, kind: torch.cat([features, means], dim=1)}

    def _digest(self, pixels: Tensor) -> str:
        origin = f"{_ENTRY_VERSION} {self.backbone.feature_id} {self.backbone.device}"
        return hashlib.sha256(origin.encode() + pixels.numpy().tobytes()).hexdigest()

    def _key(self, sample: Sample, kind: _Kind) -> str:
        return f"{self._digests[sample]}.{kind}"


def _kind(need: Need) -> _Kind:
    if isinstance(need, LayerPooling):
        return f"{_LAYERS}{need.depth}"
    return "context" if need else "features"


def _patch_means(context: Tensor) -> Tensor:
    """(layers, width), of one image's context."""
    return context[:, 1].float().mean(2).flatten(1).half()


class LayerFeatures:
    """Frozen features from several layers. Middle ones keep the texture that the last has dropped.

    Each layer's vectors weigh the same, and together they have unit length.
    """

    def __init__(
        self, encoder: ImageEncoder, key: str, layers: Sequence[int] | Literal["auto"], views: int
    ) -> None:
        self._encoder, tower = encoder, encoder.backbone.extractor
        last = max(1, tower.layers)
        # For each layer, the widths of its vectors.
        widths = [[tower.width] * tower.vectors_per_layer] * (last - 1)
        widths.append([encoder.backbone.feature_width])

        def width(numbers: Sequence[int]) -> int:
            return sum(sum(widths[number - 1]) for number in numbers)

        if layers == "auto":
            layers = sorted({max(1, last * quarters // 4) for quarters in (2, 3, 4)})
            while width(layers) > MOST_FEATURES and len(layers) > 1:
                layers = layers[1:]
        self.layers = sorted({*layers})
        if self.layers[-1] > last:
            raise InputError(f"{key} has {self.layers[-1]}, but the backbone's last is {last}.")
        self.width, self.need = width(self.layers), LayerPooling(self.layers[-1], views)
        if self.width > MOST_FEATURES:
            raise InputError(
                f"{key} = {self.layers} makes {self.width:,} features, and the limit is "
                f"{MOST_FEATURES:,}. Choose fewer layers."
            )
        self.widths = tuple(own for number in self.layers for own in widths[number - 1])
        starts = [0, *accumulate(map(sum, widths))]
        self._vectors = [
            slice(starts[number - 1] + index * own, starts[number - 1] + (index + 1) * own)
            for number in self.layers
            for index, own in enumerate(widths[number - 1])
        ]

    def __call__(self, samples: Sequence[Sample]) -> Tensor:
        """(images, width)"""
        joined = self._encoder.pool_layers(samples, self.need)
        vectors = [l2_normalize(joined[:, place]) for place in self._vectors]
        return torch.cat(vectors, dim=1).div_(len(vectors) ** 0.5)
