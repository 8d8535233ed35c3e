"""A frozen open_clip model, ready to take prompts."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import open_clip
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import normalize

from fedprompt.client.model import store
from fedprompt.client.model.architecture import load_open_clip, unsupported
from fedprompt.client.model.bert_text import BertTextTower
from fedprompt.client.model.causal_text import CausalTextTower
from fedprompt.client.model.device import Device
from fedprompt.client.model.fingerprint import fingerprint
from fedprompt.client.model.image_tower import ImageTower
from fedprompt.client.model.text_tower import Sentences, TextTower
from fedprompt.client.model.vit_parts import patch_size, set_image_size, vit_parts
from fedprompt.common.errors import InputError
from fedprompt.common.settings.study import BackboneSettings
from fedprompt.common.settings.wording import WordingSettings

_CPU = Device()


class Backbone:
    """Features from its methods are float32 and of unit length."""

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        config: dict[str, Any],
        settings: BackboneSettings,
        device: Device,
    ) -> None:
        self.name, self.model = settings.model, model
        self.image_size: int = settings.image_size or model.visual.image_size[0]
        try:
            if self.image_size % (patch := patch_size(model.visual)):
                raise InputError(
                    f"backbone.image_size = {self.image_size} is not a multiple of {patch}, "
                    f"the patch size of {self.name!r}."
                )
            self.fingerprint = fingerprint(model, tokenizer, config, self.image_size)
            set_image_size(model.visual, self.image_size)
            self.device = device.suited_to(sum(p.numel() for p in model.visual.parameters()))
            if self.device.mixed_precision:
                _narrow_weights(model)
            model.to(device.kind)
            self.text = _text_tower(model, tokenizer)
            self.image = ImageTower(vit_parts(model.visual), self._probe_image())
        except AttributeError as error:
            raise unsupported(self.name, "its layers are of an unknown kind") from error
        self.logit_scale = float(model.logit_scale.exp())
        preprocessing = model.visual.preprocess_cfg | {"size": self.image_size}
        self.preprocess: Callable[[Image.Image], Tensor] = open_clip.transform.image_transform_v2(
            open_clip.transform.PreprocessCfg(**preprocessing), is_train=False
        )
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
        return cls(*load_open_clip(settings.model, folder), settings, device)

    def require_fingerprint(self, expected: str | None) -> None:
        if expected not in (None, self.fingerprint):
            raise InputError(
                f"The backbone {self.name!r} here has the fingerprint {self.fingerprint}, but the "
                f"study names {expected}: its weights or preprocessing differ."
            )

    @torch.no_grad()
    def verify(self) -> None:
        """Refuses an exotic architecture that our towers would run wrongly without an error."""
        pixels, text = self._probe_image(), "a photo of a cell."
        sentences = self.text.tokenize([text], [repr(text)])
        tokens = self.text.tokenizer([text]).to(self.device.kind)
        with self.device.autocast():
            features = self.image.frozen_pass(pixels).features
            pairs = {
                "image": (features, self.model.encode_image(pixels)),
                "text": (self.text.encode(sentences)[0], self.model.encode_text(tokens)),
            }
        tolerance = 0.1 if self.device.mixed_precision else 0.01
        for tower, (ours, theirs) in pairs.items():
            if not (unit(ours) - unit(theirs)).norm() < tolerance:
                raise unsupported(self.name, f"its {tower} tower has layers of an unknown kind")

    def text_features(self, sentences: Sentences, prompts: Tensor | None = None) -> Tensor:
        with self.device.autocast():
            return unit(self.text.encode(sentences, prompts))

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


def _text_tower(model: Any, tokenizer: Any) -> TextTower:
    text = getattr(model, "text", model)
    kind = CausalTextTower if hasattr(text, "token_embedding") else BertTextTower
    return kind(text, tokenizer)


def _narrow_weights(model: torch.nn.Module) -> None:
    """Autocast would convert a frozen weight anew at every use."""
    for module in model.modules():
        weight = module.weight if isinstance(module, torch.nn.Linear) else None
        if (weight := getattr(module, "in_proj_weight", weight)) is not None:
            weight.data = weight.data.bfloat16()


def unit(features: Tensor) -> Tensor:
    return normalize(features.float(), dim=-1)
