"""What the rest of the package needs of a model, whichever library has loaded it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from PIL import Image
from torch import Tensor, nn

from fedprompt.client.model.image_tower import ViTParts
from fedprompt.client.model.text_tower import TextTower

Preprocess = Callable[[Image.Image], Tensor]


class Network(ABC):
    model: nn.Module
    visual: nn.Module
    # The side of the images that its own files ask for, and of a patch if it is a ViT that we know.
    native_size: int
    patch_size: int | None
    # Without a text tower it is only a unit for the class weights. This is CLIP's.
    logit_scale = 100.0
    # Whether settings were tuned on its tokens as they are, although it is no CLIP.
    is_tuned = False
    # Without `backbone.corrections`, only such a model has its prompts at CLIP's scale.
    is_causal_open_clip = False
    # How its features depart from what its files say, in a phrase each.
    corrections: tuple[str, ...] = ()

    @abstractmethod
    def fingerprint(self, size: int) -> str:
        """Taken before `resize`, whose last bits depend on the processor."""

    @abstractmethod
    def resize(self, size: int) -> Preprocess:
        """Readies the model for images of that side."""

    @abstractmethod
    def encode_image(self, pixels: Tensor) -> Tensor:
        """(images, features), by the library's own code."""

    @abstractmethod
    def vit_parts(self, size: int) -> ViTParts:
        """Only where there is a `patch_size`."""

    def text_tower(self) -> TextTower | None:
        return None

    def encode_text(self, texts: Sequence[str]) -> Tensor:
        """(texts, features), by the library's own code."""
        raise TypeError("there is no text tower")
