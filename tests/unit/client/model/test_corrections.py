"""What new studies do otherwise than a backbone's files say, and what older studies keep."""

import json

import numpy as np
import pytest
import timm
import torch
from PIL import Image

from exports import untrained, write_images
from families import TIMM_VIT, VIRCHOW, VITS, write_timm
from fedprompt import api
from fedprompt.client.model.frozen_cache import FrozenCache
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.common import migrations
from fedprompt.common.files import storage
from learning import samples_of
from models import load, write_biomedclip, write_clip

PIXELS = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))


def described(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    entries = config["pretrained_cfg"] | changes
    config["pretrained_cfg"] = {key: value for key, value in entries.items() if value is not None}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def before_and_after(folder):
    old, new = load(folder), load(folder, corrections=True)
    new.verify()
    assert old.fingerprint == new.fingerprint
    assert old.notes() == []
    return old, new


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


def test_h_optimus_sees_the_whole_tile(tmp_path):
    mean = [0.707223, 0.578729, 0.703617]
    old, new = before_and_after(described(VITS["h-optimus"](tmp_path), mean=mean, crop_pct=None))
    tile = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    expected = torch.tensor((tile / 255 - mean) / 0.3).float().permute(2, 0, 1)
    close(new.preprocess(Image.fromarray(tile)), expected)
    assert not torch.allclose(old.preprocess(Image.fromarray(tile)), expected, atol=0.1)
    assert "whole tile" in new.notes()[0]


def test_virchow_joins_the_mean_of_its_patches(tmp_path, pictures):
    old, new = before_and_after(folder := VITS["virchow"](tmp_path / "model"))
    tokens = timm.create_model(f"local-dir:{folder}", pretrained=True, **VIRCHOW).eval()(PIXELS)
    expected = torch.cat([tokens[:, 0], tokens[:, 5:].mean(1)], dim=1)
    frozen, no_prompts = new.image.frozen_pass(PIXELS, torch.float), torch.zeros(1, 1, 0, 32)
    close(frozen.features, expected)
    close(new.image.full(PIXELS, no_prompts)[0], expected)
    close(new.image.read_only(frozen.context, no_prompts, frozen.features)[0], expected)
    close(old.extractor.features(PIXELS), tokens[:, 0])
    cache, samples = FrozenCache(tmp_path / "cache", 10**8), samples_of(pictures, every=30)
    widths = [ImageEncoder(each, cache).features(samples).shape[1] for each in (old, new)]
    assert widths == [32, 64]


@pytest.mark.parametrize(("tag", "is_quick"), [("openai", True), ("laion2b", False)])
def test_weights_that_were_trained_with_quick_gelu_run_with_it(tmp_path, tag, is_quick):
    plain = "vit_base_patch32_clip_224"
    old, new = before_and_after(described(write_timm(plain, TIMM_VIT, tmp_path), tag=tag))
    twin = "vit_base_patch32_clip_quickgelu_224" if is_quick else plain
    for backbone, architecture in ((old, plain), (new, twin)):
        model = timm.create_model(architecture, num_classes=0, **TIMM_VIT).eval()
        model.load_state_dict(backbone.model.state_dict())
        close(backbone.extractor.features(PIXELS), model(PIXELS))
    assert (old.feature_id != new.feature_id) == is_quick


@pytest.mark.parametrize(
    ("write", "before", "after"),
    [
        # Whether visual and text prompts are scaled to the model's own tokens.
        (write_clip, (False, False), (False, False)),
        (VITS["clip"], (True, True), (False, False)),
        (
            lambda to: write_timm("vit_base_patch32_clip_224", TIMM_VIT, to),
            (True, False),
            (False, False),
        ),
        (VITS["timm-vit"], (True, False), (True, False)),
        (write_biomedclip, (False, False), (True, False)),
        (VITS["siglip"], (True, True), (True, True)),
    ],
)
def test_the_scale_of_prompts_goes_by_the_architecture(tmp_path, write, before, after):
    both = before_and_after(write(tmp_path / "model"))
    assert [(each.visual_unit != 1, each.text_unit != 1) for each in both] == [before, after]
    assert bool(both[1].notes()) == (before != after)


def test_a_model_of_0_2_predicts_without_corrections_and_a_new_one_with_them(tmp_path):
    settings = {"backbone.model": f"local-dir:{VITS['clip'](tmp_path / 'clip')}"}
    new, old = (
        untrained("promptfl", settings | more) for more in ({}, {"backbone.corrections": False})
    )
    assert new.study.backbone.corrections
    old.write(path := tmp_path / "model.safetensors")
    arrays, header = storage.read_tensors(path, migrations.MODEL)
    del header["study"]["backbone"]["corrections"]
    storage.write_tensors(path, arrays, header, migrations.MODEL)
    images = write_images(tmp_path / "images", 32, 32, 1)
    stored, without, corrected = (
        next(model.predict(images)).logits
        for model in (api.load_model(path), api.Model(old), api.Model(new))
    )
    assert stored == without != corrected
