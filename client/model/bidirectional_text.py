"""The text towers in which every token sees all others: BERT's and SigLIP's."""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from fedprompt.client.model.blocks import run_block
from fedprompt.client.model.text_tower import Sentences, TextParts, TextTower


class BertTextTower(TextTower):
    """A Hugging Face text encoder, such as BiomedCLIP's."""

    def __init__(self, text: Any, tokenizer: Any) -> None:
        self.text, self.blocks = text, text.transformer.encoder.layer
        embedding = text.transformer.get_input_embeddings()
        super().__init__(tokenizer, embedding, len(self.blocks), text.config.pad_token_id or 0)

    def encode(self, sentences: Sentences, prompts: Tensor | None = None) -> Tensor:
        embedded = self.embedding(sentences.ids)
        if prompts is None:
            return self._forward(embedded, sentences.mask)[None]
        groups, count = len(prompts), len(embedded)
        layers = prompts.expand(groups, count, -1, -1, -1).flatten(0, 1).unbind(1)
        with ExitStack() as hooks:
            for block, tokens in zip(self.blocks[1:], layers[1:], strict=False):
                hooks.enter_context(
                    block.register_forward_pre_hook(partial(_replace_prompts, tokens))
                )
            embedded = _insert_prompts(layers[0], embedded.repeat(groups, 1, 1))
            features = self._forward(embedded, sentences.mask.repeat(groups, 1))
        return features.reshape(groups, count, -1)

    def _forward(self, embedded: Tensor, mask: Tensor) -> Tensor:
        # Given a flat mask, transformers would wait for the GPU to see whether it hides anything.
        visible = mask.bool()[:, None, None].expand(-1, 1, mask.shape[1], -1)
        output = self.text.transformer(inputs_embeds=embedded, attention_mask=visible)
        features: Tensor = self.text.proj(self.text.pooler(output, mask))
        return features


def _insert_prompts(tokens: Tensor, hidden: Tensor) -> Tensor:
    after = 1 + tokens.shape[1]
    return torch.cat([hidden[:, :1], tokens.to(hidden.dtype), hidden[:, after:]], dim=1)


def _replace_prompts(
    tokens: Tensor, block: nn.Module, arguments: tuple[Any, ...]
) -> tuple[Any, ...]:
    return (_insert_prompts(tokens, arguments[0]), *arguments[1:])


class PaddedTextTower(TextTower):
    """SigLIP's text tower. It attends to the padding too, and pools the last token."""

    def __init__(self, parts: TextParts, tokenizer: Any, pad_id: int) -> None:
        super().__init__(tokenizer, parts.embedding, len(parts.blocks), pad_id)
        self.parts = parts
        self.start = int(self._ids("a")[0] != tokenizer.encode("a")[0])

    def encode(self, sentences: Sentences, prompts: Tensor | None = None) -> Tensor:
        length = self.tokenizer.context_length
        ids = pad(sentences.ids, (0, length - sentences.ids.shape[1]), value=self.pad_id)
        if prompts is None:
            prompts = self.embedding.weight.new_zeros(1, 1, 1, 0, self.width)
        layers = prompts.expand(-1, len(ids), -1, -1, -1).unbind(2)
        places = torch.arange(prompts.shape[3], device=ids.device) + self.start
        # (groups, sentences, tokens, width)
        stream = self.embedding(ids).expand(len(prompts), -1, -1, -1)
        stream = stream.index_copy(2, places, layers[0]) + self.parts.positions[:length]
        for index, block in enumerate(self.parts.blocks):
            if 0 < index < len(layers):
                stream = stream.index_copy(2, places, layers[index].to(stream.dtype))
            stream, _ = run_block(block, stream, length)
        return self.parts.head(stream[:, :, -1])
