"""The baseline: a training step as research code takes it, on a CLIP from open_clip.

All 77 text positions, a whole pass for each group through the library's own blocks, the whole
batch at once, and nothing cached. It shares the learners' losses, which cost next to nothing.
"""

from functools import cache

import torch
from torch.nn.functional import normalize


@cache
def token_ids(backbone, sentences):
    return backbone.text.tokenizer(list(sentences)).to(backbone.device.kind)


def text_features(model, ids, prompts):
    """`prompts` are (1 or sentences, depth, tokens, width)."""
    hidden, after = model.token_embedding(ids), 1 + prompts.shape[2]
    for index, block in enumerate(model.transformer.resblocks):
        if index < prompts.shape[1]:
            fresh = prompts[:, index].expand(len(ids), -1, -1)
            hidden = torch.cat([hidden[:, :1], fresh, hidden[:, after:]], dim=1)
        if index == 0:
            hidden = hidden + model.positional_embedding
        hidden = block(hidden, attn_mask=model.attn_mask)
    last = model.ln_final(hidden)[torch.arange(len(ids)), ids.argmax(1)]
    return normalize((last @ model.text_projection).float())


def image_features(model, pixels, prompts):
    """`prompts` are (depth, tokens, width)."""
    visual = model.visual
    patches = visual.conv1(pixels).flatten(2).transpose(1, 2)
    hidden = torch.cat([visual.class_embedding.expand(len(pixels), 1, -1), patches], dim=1)
    hidden, own = hidden + visual.positional_embedding, hidden.shape[1]
    for index, block in enumerate(visual.transformer.resblocks):
        if index < len(prompts):
            hidden = torch.cat([hidden[:, :own], prompts[index].expand(len(pixels), -1, -1)], dim=1)
        hidden = block(visual.ln_pre(hidden) if index == 0 else hidden)
    return normalize((visual.ln_post(hidden[:, 0]) @ visual.proj).float())


def losses(learner, state, batch, received):
    study, backbone, prompts = learner.study, learner.backbone, state.prompts
    model, device = backbone.model, backbone.device

    def text(tokens, lead="a photo of a"):
        sentences = tuple(f"{lead} {study.wording.words(name)}." for name in study.classes)
        return text_features(model, token_ids(backbone, sentences), tokens)

    pixels = torch.stack([backbone.preprocess(sample.open()) for sample in batch.samples])
    pixels, encoded = pixels.to(device.kind), dict(prompts)
    with device.autocast():
        if study.method == "capt":
            general, own = prompts["general"], prompts["class_tokens"]
            both = torch.cat([general.expand(len(own), -1, -1), own], dim=1)
            encoded = {
                "visual": (general @ prompts["mapper_down"] @ prompts["mapper"])[None],
                "general_text": text(general[None, None], lead="a"),
                "text": text(both[:, None]),
            }
        elif "text" in prompts:
            encoded["text"] = torch.stack([text(g[None]) for g in prompts["text"]])
        if "visual" in encoded:
            features = torch.stack([image_features(model, pixels, g) for g in encoded["visual"]])
        else:
            with torch.no_grad():
                features = normalize(model.encode_image(pixels).float())[None]
    learner.observe(state, features.detach(), batch.labels)
    return learner.image_losses(encoded, features, batch.labels, state, received)
