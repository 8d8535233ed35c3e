"""The frozen text encoder with prompts in place of a sentence's first words."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fedprompt.client.model.blocks import Block, TensorFn
from fedprompt.common.errors import InputError
from fedprompt.common.settings.wording import USUAL_SENTENCE, WordingSettings

# Lengthens the words before a class, to make room for the prompts.
_FILLER = "a "


@dataclass(frozen=True)
class Sentences:
    ids: Tensor  # (sentences, length), only as long as the longest
    mask: Tensor
    lengths: tuple[int, ...]
    common: int  # how many tokens all begin with, never counting a sentence's last


@dataclass(frozen=True)
class TextParts:
    embedding: nn.Embedding
    positions: Tensor
    blocks: list[Block]
    head: TensorFn  # a sentence's pooled token to its features


class TextTower(ABC):
    # How many special tokens begin a sentence. The prompts follow them.
    start = 1

    def __init__(self, tokenizer: Any, embedding: nn.Embedding, layers: int, pad_id: int) -> None:
        self.tokenizer, self.embedding = tokenizer, embedding
        self.layers, self.pad_id = layers, pad_id

    @property
    def width(self) -> int:
        return self.embedding.embedding_dim

    @property
    def token_size(self) -> float:
        """The root mean square of the embeddings of some common words."""
        words = self.embedding.weight[self.tokenizer.encode(USUAL_SENTENCE.format("cell"))]
        return float(words.square().mean().sqrt())

    def tokenize(self, texts: Sequence[str], subjects: Sequence[str]) -> Sentences:
        """`subjects` say what each text is, for the message if it is too long. Nothing is cut."""
        return self._sentences(list(map(self._ids, texts)), subjects)

    def class_sentences(
        self, classes: Sequence[str], wording: WordingSettings, tokens: int = 0, cut: bool = False
    ) -> Sentences:
        """With room for so many prompt tokens at their beginning.

        With `cut`, no other word stands between those and the class.
        """
        if tokens + 4 > self.tokenizer.context_length:
            raise InputError(
                f"{tokens} text tokens leave no room for a class name: the backbone's text "
                f"tower holds {self.tokenizer.context_length}."
            )
        lead = len(self.tokenizer.encode(wording.prefix))
        if cut or tokens >= lead:  # No article is left, and "an" may take more tokens than "a".
            wording = wording.model_copy(update={"fit_article": False})
        rows = [self._ids(_FILLER * (tokens - lead) + wording.text(name)) for name in classes]
        if cut and tokens < lead:
            rows = [row[: self.start + tokens] + row[self.start + lead :] for row in rows]
        own = "" if wording.sentence == USUAL_SENTENCE else ", with wording.sentence,"
        return self._sentences(rows, [f"The class name {name!r}{own}" for name in classes])

    def lead_embeddings(self, wording: WordingSettings, tokens: int) -> Tensor:
        """(tokens, width), of the words whose place the prompts of `class_sentences` take."""
        lead = len(self.tokenizer.encode(wording.prefix))
        ids = self.tokenizer.encode(_FILLER * (tokens - lead) + wording.prefix)
        return self.embedding.weight[ids[:tokens]]

    def _ids(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=True))

    def _sentences(self, ids: Sequence[list[int]], subjects: Sequence[str]) -> Sentences:
        lengths = tuple(map(len, ids))
        for length, subject in zip(lengths, subjects, strict=True):
            if length > self.tokenizer.context_length:
                raise InputError(
                    f"{subject} is too long: its sentence takes {length} tokens, and the "
                    f"backbone's text tower holds {self.tokenizer.context_length}."
                )
        rows, device = list(map(torch.tensor, ids)), self.embedding.weight.device
        mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True)
        padded = pad_sequence(rows, batch_first=True, padding_value=self.pad_id)
        common = int((padded == padded[0]).all(0)[: min(lengths) - 1].cumprod(0).sum())
        return Sentences(padded.to(device), mask.to(device), lengths, common)

    @abstractmethod
    def encode(self, sentences: Sentences, prompts: Tensor | None = None) -> Tensor:
        """(groups, sentences, features) for prompts (groups, 1 or sentences, depth, n, width)."""
