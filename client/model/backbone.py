"""A frozen model, ready to take prompts: an image tower, and perhaps a text tower."""

import json
import logging
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedprompt.client.model import store
from fedprompt.client.model.bidirectional_text import PaddedTextTower
from fedprompt.client.model.device import Device
from fedprompt.client.model.image_tower import Extractor, ImageTower
from fedprompt.client.model.libraries.deferred import BY_OPEN_CLIP, BY_TORCHVISION, deferring
from fedprompt.client.model.libraries.network import Network
from fedprompt.client.model.text_tower import Sentences, TextTower
from fedprompt.common.errors import InputError, first_line
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.methods.spec import Capability
from fedprompt.common.settings.rules import MissingCapabilityError
from fedprompt.common.settings.study import BackboneSettings
from fedprompt.common.settings.wording import WordingSettings

_CPU = Device()
# The deviation of a fresh prompt, and about that of CLIP's word embeddings.
PROMPT_DEVIATION = 0.02
_CLOSE_COSINE = 0.98


class Backbone:
    """Features from its methods are float32 and of unit length.

    The methods' rates were tuned on CLIP. So on other models a prompt is counted in a unit that
    makes a fresh one as large as the model's own tokens, and the same rate moves it as far.
    """

    def __init__(self, network: Network, settings: BackboneSettings, device: Device) -> None:
        self.name, self.network, self.model = settings.model, network, network.model
        self.image_size = size = settings.image_size or network.native_size
        if size != network.native_size and size % (network.patch_size or 1):
            raise InputError(
                f"backbone.image_size = {size} is not a multiple of {network.patch_size}, "
                f"the patch size of {self.name!r}."
            )
        self.fingerprint, self.logit_scale = network.fingerprint(size), network.logit_scale
        self.device = device.suited_to(sum(p.numel() for p in network.visual.parameters()))
        try:
            self.preprocess = network.resize(size)
            self.model.requires_grad_(False).to(device.kind)
            if self.device.mixed_precision:
                _cast_weights_to_bf16(self.model)
            self._text = network.text_tower()
            with self.device.autocast():
                self.extractor = self._extractor()
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # A library tells of a wrong size in many ways.
            raise InputError(
                f"The backbone {self.name!r} does not run on images of {size} pixels, or has "
                f"layers of an unknown kind: {first_line(error)}."
            ) from error
        self.feature_width = self.extractor.feature_width
        # Equal exactly where the features are. The fingerprint is of the files alone.
        self.feature_id = " ".join([self.fingerprint, *network.corrections])
        self.visual_unit, self.text_unit = units = self._prompt_units(settings.corrections)
        self.corrections = network.corrections
        if units != self._prompt_units(corrected=False):
            self.corrections += ("takes prompts at the scale of its architecture",)
        self._text_cache: dict[tuple[str, ...], Tensor] = {}

    @classmethod
    def load(cls, settings: BackboneSettings, device: Device = _CPU) -> "Backbone":
        """Loads an installed backbone. It never downloads one."""
        folder = store.find(settings.model)
        if folder is None:
            raise InputError(
                f"The backbone {settings.model!r} is not installed. "
                f"Run: fedprompt pull {settings.model}"
            )
        return cls.from_folder(folder, settings, device)

    @classmethod
    def from_folder(
        cls, folder: Path, settings: BackboneSettings, device: Device = _CPU
    ) -> "Backbone":
        """Loads the backbone in `folder`, whichever library it is for."""
        return cls(open_network(settings.model, folder, settings.corrections), settings, device)

    @property
    def has_text(self) -> bool:
        return self._text is not None

    @property
    def takes_prompts(self) -> bool:
        return isinstance(self.extractor, ImageTower)

    @property
    def capabilities(self) -> set[Capability]:
        present = {Capability.TEXT: self.has_text, Capability.PROMPTS: self.takes_prompts}
        return {capability for capability, has in present.items() if has}

    @property
    def text(self) -> TextTower:
        if self._text is None:
            raise MissingCapabilityError(self.name, Capability.TEXT, self.capabilities)
        return self._text

    @property
    def image(self) -> ImageTower:
        if not isinstance(self.extractor, ImageTower):
            raise MissingCapabilityError(self.name, Capability.PROMPTS, self.capabilities)
        return self.extractor

    def notes(self) -> list[str]:
        """A sentence on its corrections, if it has any."""
        if not self.corrections:
            return []
        return [
            f"The backbone {' and '.join(self.corrections)}. Studies of 0.2.0 did not have this "
            "(backbone.corrections)."
        ]

    def require_fingerprint(self, expected: str | None) -> None:
        if expected not in (None, self.fingerprint):
            raise InputError(
                f"The backbone {self.name!r} here has the fingerprint {self.fingerprint}, but the "
                f"study names {expected}: its weights or preprocessing differ."
            )

    @torch.no_grad()
    def verify(self) -> None:
        """Refuses an exotic architecture that our towers would run wrongly without an error."""
        pixels, texts = self._probe_image(), ["a photo of a cell."]
        with self.device.autocast():
            pairs = {"image": (self.extractor.features(pixels), self.network.encode_image(pixels))}
            if self.has_text:
                ours = self.text.encode(self.text.tokenize(texts, [repr(texts[0])]))[0]
                pairs["text"] = (ours, self.network.encode_text(texts))
        tolerance = 0.1 if self.device.mixed_precision else 0.01
        for tower, (ours, theirs) in pairs.items():
            if not (l2_normalize(ours) - l2_normalize(theirs)).norm() < tolerance:
                raise InputError(
                    f"The backbone {self.name!r} cannot be used: its {tower} tower has layers of "
                    "an unknown kind, so fedprompt does not get the same output from it as its "
                    "own library does."
                )

    def text_features(self, sentences: Sentences, prompts: Tensor | None = None) -> Tensor:
        """(groups, sentences, features), for prompts as `TextTower.encode` takes them."""
        with self.device.autocast():
            tokens = None if prompts is None else self.text_unit * prompts
            return l2_normalize(self.text.encode(sentences, tokens))

    def lead_prompts(self, wording: WordingSettings, tokens: int) -> Tensor:
        """(tokens, width): the text prompts that leave a class's sentence as it is."""
        return self.text.lead_embeddings(wording, tokens) / self.text_unit

    def frozen_text(self, texts: Sequence[str], subject: str) -> Tensor:
        """(texts, features) without prompts, computed once."""
        key = tuple(texts)
        if key not in self._text_cache:
            sentences = self.text.tokenize(texts, [subject] * len(texts))
            self._text_cache[key] = self.text_features(sentences)[0]
        return self._text_cache[key]

    def zero_shot_text(self, classes: Sequence[str], wording: WordingSettings) -> Tensor:
        """(classes, features) of each class's sentence without prompts, computed once."""
        key = tuple(map(wording.text, classes))
        if key not in self._text_cache:
            sentences = self.text.class_sentences(classes, wording)
            self._text_cache[key] = self.text_features(sentences)[0]
        return self._text_cache[key]

    def logits(self, image_features: Tensor, text_features: Tensor) -> Tensor:
        """(..., images, classes), from (..., images, features) and (..., classes, features)."""
        return self.logit_scale * image_features @ text_features.mT

    def _prompt_units(self, corrected: bool) -> tuple[float, float]:
        """Of visual and of text prompts. A ViT with a norm before its first block is CLIP's."""
        scales_visual = scales_text = not self.network.is_causal_open_clip
        if corrected and self.takes_prompts and not self.network.is_tuned:
            scales_visual = isinstance(self.image.parts.first_norm, torch.nn.Identity)
        if corrected:
            scales_text = isinstance(self._text, PaddedTextTower)
        return (
            self.image.token_size / PROMPT_DEVIATION if self.takes_prompts and scales_visual else 1,
            self.text.token_size / PROMPT_DEVIATION if self.has_text and scales_text else 1,
        )

    def _probe_image(self) -> Tensor:
        ramp = torch.arange(3 * self.image_size**2, device=self.device.kind)
        return ramp.sin().view(1, 3, self.image_size, self.image_size)

    def _extractor(self) -> Extractor:
        blank_image = 0 * self._probe_image()
        if self.network.patch_size is None:
            return Extractor(self.network.encode_image, blank_image)
        return ImageTower(self.network.vit_parts(self.image_size), blank_image)


def _cast_weights_to_bf16(model: torch.nn.Module) -> None:
    """Autocast would convert a frozen weight anew at every use."""
    for module in model.modules():
        weight = module.weight if isinstance(module, torch.nn.Linear) else None
        if (weight := getattr(module, "in_proj_weight", weight)) is not None:
            weight.data = weight.data.bfloat16()


def l2_normalize(features: Tensor) -> Tensor:
    """The same shape in float32, with unit length along the last axis."""
    return normalize(features.float(), dim=-1)


def class_anchors(backbone: Backbone, codebook: Codebook | None, classes: Sequence[str]) -> Tensor:
    """(classes, features): the normalised mean of each class's descriptions' frozen features."""
    descriptions = codebook.descriptions if codebook else {}
    anchors = []
    for name in classes:
        if name not in descriptions:
            raise InputError(f"The codebook has no entry for {name!r}.")
        subject = f"A description of the class {name!r}"
        anchors.append(backbone.frozen_text(descriptions[name], subject).mean(0))
    return normalize(torch.stack(anchors))


def find_close_anchors(backbone: Backbone, codebook: Codebook) -> list[str]:
    """A sentence for each pair of classes that can hardly be told apart, the closest first."""
    classes = list(codebook.descriptions)
    anchors = class_anchors(backbone, codebook, classes)
    cosines = (anchors @ anchors.T).triu(1)
    pairs = [(float(cosines[a, b]), a, b) for a, b in (cosines > _CLOSE_COSINE).nonzero().tolist()]
    return [
        f"The anchors of {classes[a]!r} and {classes[b]!r} nearly coincide (cosine {cosine:.3f}), "
        "so the backbone can hardly tell their descriptions apart. In the codebook, describe "
        "what sets them apart."
        for cosine, a, b in sorted(pairs, reverse=True)
    ]


def open_network(name: str, folder: Path, corrected: bool = False) -> Network:
    """Tells a folder's format, and has that library load it. No file in it is ever run."""
    try:
        store.require_undamaged(name, folder)
        with quiet_libraries():
            network = _load_network(folder, corrected)
    except Exception as error:  # open_clip, timm and transformers raise many kinds.
        missing = f" ({error.filename})" if isinstance(error, OSError) and error.filename else ""
        raise InputError(
            f"Cannot load the backbone {name!r} from {folder}: {first_line(error)}{missing}."
        ) from error
    network.model.eval().requires_grad_(False)
    return network


def _load_network(folder: Path, corrected: bool) -> Network:
    """Each library takes seconds to import, so only the backbone's own is imported."""
    for path in folder.glob("*.safetensors"):  # safetensors calls an unreadable file missing.
        path.open("rb").close()
    if (folder / store.CONFIG).exists():
        with deferring(BY_OPEN_CLIP):
            from fedprompt.client.model.libraries.from_open_clip import OpenClipNetwork
        return OpenClipNetwork.load(folder)
    if not (folder / store.HUB_CONFIG).exists():
        raise ValueError(f"it has neither {store.CONFIG} nor {store.HUB_CONFIG}")
    for path in folder.glob("*config.json"):  # The libraries do not say which one, or why.
        try:
            json.loads(path.read_text("utf-8"))
        except ValueError as error:
            raise ValueError(f"{path.name} is not plain JSON in UTF-8 ({error})") from error
    config = json.loads((folder / store.HUB_CONFIG).read_bytes())
    if "architecture" in config:
        with deferring(BY_TORCHVISION):
            from fedprompt.client.model.libraries.from_timm import TimmNetwork
        return TimmNetwork(folder, config, corrected)
    with deferring(BY_TORCHVISION):
        import transformers

        from fedprompt.client.model.libraries.from_transformers import TransformersNetwork
    transformers.logging.disable_progress_bar()
    return TransformersNetwork(folder, config)


@contextmanager
def quiet_libraries() -> Iterator[None]:
    """Hides load reports, such as "initialized randomly" just before the weights are loaded."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(previous)
