"""A frozen model, ready to take prompts: an image tower, and perhaps a text tower."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import normalize

from fedprompt.client.model import store
from fedprompt.client.model.device import Device
from fedprompt.client.model.image_tower import Extractor, ImageTower
from fedprompt.client.model.libraries.network import Network
from fedprompt.client.model.libraries.opening import open_network
from fedprompt.client.model.text_tower import Sentences, TextTower
from fedprompt.common.errors import InputError, first_line
from fedprompt.common.methods.spec import Capability
from fedprompt.common.settings.rules import MissingCapabilityError
from fedprompt.common.settings.study import BackboneSettings
from fedprompt.common.settings.wording import WordingSettings

_CPU = Device()
# The deviation of a fresh prompt, and about that of CLIP's word embeddings.
PROMPT_DEVIATION = 0.02


class Backbone:
    """Features from its methods are float32 and of unit length.

    The methods' rates were tuned on CLIP. So on other models a prompt is counted in a unit that
    makes a fresh one as large as the model's own tokens, and the same rate moves it as far.
    """

    def __init__(self, network: Network, settings: BackboneSettings, device: Device) -> None:
        self.name, self.network, self.model = settings.model, network, network.model
        self.image_size = size = settings.image_size or network.own_size
        if size != network.own_size and size % (network.patch_size or 1):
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
                _narrow_weights(self.model)
            self._text = network.text_tower()
            with self.device.autocast():
                self.extractor = self._extractor()
                self.feature_width = self.extractor.features(self._probe_image()).shape[1]
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # A library tells of a wrong size in many ways.
            raise InputError(
                f"The backbone {self.name!r} does not run on images of {size} pixels, or has "
                f"layers of an unknown kind: {first_line(error)}."
            ) from error
        self.visual_unit = self.text_unit = 1.0
        if self.takes_prompts and not network.is_tuned:
            self.visual_unit = self.image.token_size / PROMPT_DEVIATION
        if self.has_text and not network.is_tuned:
            self.text_unit = self.text.token_size / PROMPT_DEVIATION
        self._frozen_texts: dict[tuple[str, ...], Tensor] = {}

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
        return cls(open_network(settings.model, folder), settings, device)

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
            if not (unit(ours) - unit(theirs)).norm() < tolerance:
                raise InputError(
                    f"The backbone {self.name!r} cannot be used: its {tower} tower has layers of "
                    "an unknown kind, so our output is not its library's."
                )

    def text_features(self, sentences: Sentences, prompts: Tensor | None = None) -> Tensor:
        with self.device.autocast():
            tokens = None if prompts is None else self.text_unit * prompts
            return unit(self.text.encode(sentences, tokens))

    def lead_prompts(self, wording: WordingSettings, tokens: int) -> Tensor:
        """(tokens, width): the text prompts that leave a class's sentence as it is."""
        return self.text.lead_embeddings(wording, tokens) / self.text_unit

    def frozen_text(self, texts: Sequence[str], subject: str) -> Tensor:
        """(texts, features) without prompts, computed once."""
        key = tuple(texts)
        if key not in self._frozen_texts:
            sentences = self.text.tokenize(texts, [subject] * len(texts))
            self._frozen_texts[key] = self.text_features(sentences)[0]
        return self._frozen_texts[key]

    def zero_shot_text(self, classes: Sequence[str], wording: WordingSettings) -> Tensor:
        key = tuple(map(wording.text, classes))
        if key not in self._frozen_texts:
            sentences = self.text.class_sentences(classes, wording)
            self._frozen_texts[key] = self.text_features(sentences)[0]
        return self._frozen_texts[key]

    def logits(self, image_features: Tensor, text_features: Tensor) -> Tensor:
        return self.logit_scale * image_features @ text_features.mT

    def _probe_image(self) -> Tensor:
        ramp = torch.arange(3 * self.image_size**2, device=self.device.kind)
        return ramp.sin().view(1, 3, self.image_size, self.image_size)

    def _extractor(self) -> Extractor:
        if self.network.patch_size is None:
            return Extractor(self.network.encode_image)
        return ImageTower(self.network.vit_parts(self.image_size), 0 * self._probe_image())


def _narrow_weights(model: torch.nn.Module) -> None:
    """Autocast would convert a frozen weight anew at every use."""
    for module in model.modules():
        weight = module.weight if isinstance(module, torch.nn.Linear) else None
        if (weight := getattr(module, "in_proj_weight", weight)) is not None:
            weight.data = weight.data.bfloat16()


def unit(features: Tensor) -> Tensor:
    return normalize(features.float(), dim=-1)
