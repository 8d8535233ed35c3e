"""A third prompt mode, for `prompt_modes.py` alone: the lower layers cached, the upper in full."""

from contextlib import contextmanager
from unittest.mock import patch

import torch

from fedprompt.client.model.backbone import l2_normalize
from fedprompt.client.model.blocks import run_block
from fedprompt.client.model.image_encoder import ImageEncoder


@contextmanager
def upper_layers(count):
    """Takes the place of `full`. The lower layers' prompts are left unused."""
    cache = {}

    def prompted(encoder, samples, prompts, mode):
        with encoder.backbone.device.autocast():
            return features(encoder, samples, prompts)

    def features(encoder, samples, prompts):
        parts = encoder.backbone.image.parts
        if missing := [sample for sample in samples if sample.name not in cache]:
            with torch.no_grad():
                pixels = torch.stack([encoder.backbone.preprocess(s.open()) for s in missing])
                stream = parts.first_norm(parts.embed(pixels))[:, None]
                for block in parts.blocks[:-count]:
                    stream, _ = run_block(block, stream, stream.shape[2])
            cache.update(zip((sample.name for sample in missing), stream, strict=True))
        stream = torch.stack([cache[sample.name] for sample in samples])
        for index in range(-count, 0):
            kept = 1 if index == -1 else stream.shape[2]
            stream, _ = run_block(parts.blocks[index], stream, kept, prompts[None, :, index])
        return l2_normalize(parts.head(stream[:, 0])[None])

    def prefetch(encoder, batches, mode):
        return iter(batches)

    with patch.multiple(ImageEncoder, prompted=prompted, prefetch=prefetch):
        yield
