"""On OpenAI's own weights, where they are installed."""

import open_clip
import pytest
import torch

from fedprompt.client.model import store
from fedprompt.client.model.backbone import Backbone, l2_normalize
from fedprompt.common.settings.study import BackboneSettings
from fedprompt.common.settings.wording import WordingSettings
from learning import samples_of

NAME = "ViT-B-32:openai"
# Looked up before the tests' private home takes over. It is only read.
FOLDER = store.find(NAME)
pytestmark = pytest.mark.skipif(FOLDER is None, reason=f"needs `fedprompt pull {NAME}`")


def test_zero_shot_logits_equal_open_clips_in_both_modes(pictures):
    backbone, names = (
        Backbone.from_folder(FOLDER, BackboneSettings(model=NAME)),
        ["sky", "red wine"],
    )
    model, tower = backbone.model, backbone.image
    pixels = torch.stack([backbone.preprocess(s.open()) for s in samples_of(pictures, every=60)])
    tokens = open_clip.tokenize([f"a photo of a {name}." for name in names])
    expected = model.get_logits(pixels, tokens)[0]
    text, none = backbone.zero_shot_text(names, WordingSettings()), torch.zeros(1, 1, 0, 768)
    cached = tower.read_only(tower.frozen_pass(pixels).context, none)
    for features in (tower.full(pixels, none), cached):
        found = backbone.logits(l2_normalize(features[0]), text)
        torch.testing.assert_close(found, expected, atol=0.01, rtol=0)
