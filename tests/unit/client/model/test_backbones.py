import copy
import json
import shutil
import zipfile

import open_clip
import pytest
import safetensors.torch
import torch

from fedprompt import api
from fedprompt.client.model import built_in, download, store
from fedprompt.client.model.backbone import Backbone
from fedprompt.common.errors import InputError
from fedprompt.common.settings.study import BackboneSettings
from models import CLIP_SHAPE, load, write_biomedclip, write_clip


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDPROMPT_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def test_tiny_never_changes(tiny):
    """Stored runs find their backbone by this value."""
    assert tiny.fingerprint == "09af7ae68485058eb76c909e8cbf4b884cc3a7494bcb5d1df8fcbc6c8da38051"


def test_the_fingerprint_covers_weights_and_preprocessing_but_not_the_place(tmp_path):
    base = write_clip(tmp_path / "base")
    variants = [
        load(base),
        load(base, image_size=16),
        load(write_clip(tmp_path / "weights", seed=1)),
        load(write_clip(tmp_path / "mean", preprocess={"mean": [0.5, 0.5, 0.5]})),
        load(write_clip(tmp_path / "gelu", CLIP_SHAPE | {"quick_gelu": False})),
    ]
    assert len({backbone.fingerprint for backbone in variants}) == len(variants)
    assert load(shutil.copytree(base, tmp_path / "copy")).fingerprint == variants[0].fingerprint


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vit-minilmm", "Unknown backbone .* Did you mean 'vit-minilm'"),
        ("facebook/dinov2-small", "Did you mean 'hf:facebook/dinov2-small'"),
        ("timm:resnet18.a1_in1", "timm has no model .* Did you mean 'resnet18.a1_in1k'"),
        ("timm:maker/model", "Did you mean 'timm:hf-hub:maker/model'"),
        ("ViT-B-16", "needs the tag .* openai"),
        ("ViT-B-16:openia", "Did you mean 'openai'"),
        ("local-dir:/no/such/folder", "does not exist"),
    ],
)
def test_unusable_backbones_are_refused_before_any_download(name, message, monkeypatch):
    monkeypatch.setattr(download, "download_pretrained", lambda *_, **__: pytest.fail("downloaded"))
    with pytest.raises(InputError, match=message):
        api.pull(name)


def test_a_failed_download_is_explained_and_leaves_nothing(home, monkeypatch):
    def refuse(*_, **__):
        raise ConnectionError("no route")

    monkeypatch.setattr(download, "download_pretrained", refuse)
    with pytest.raises(
        InputError, match=r"'ViT-B-16:openai': the hub cannot be reached \(no route"
    ):
        api.pull("ViT-B-16:openai")
    assert not list((home / "backbones").iterdir())


def test_openai_weights_get_quick_gelu(home, tmp_path, monkeypatch):
    original = write_clip(tmp_path / "original")
    without = copy.deepcopy(CLIP_SHAPE) | {"quick_gelu": False}
    monkeypatch.setattr(open_clip, "get_model_config", lambda _: without)
    monkeypatch.setattr(
        download, "download_pretrained", lambda *_, **__: str(original / store.WEIGHTS)
    )
    api.pull("ViT-B-16:openai")
    pulled = Backbone.load(BackboneSettings(model="ViT-B-16:openai"))
    assert pulled.fingerprint == load(original).fingerprint


def test_a_hub_backbone_loads_later_without_its_sources(home, tmp_path, monkeypatch):
    hub = write_biomedclip(tmp_path / "hub")
    expected = load(hub).fingerprint
    torch.save(safetensors.torch.load_file(hub / store.WEIGHTS), hub / "weights.bin")
    monkeypatch.setattr(download, "hf_hub_download", lambda _, name, **__: hub / name)
    monkeypatch.setattr(
        download, "download_pretrained_from_hf", lambda *_, **__: str(hub / "weights.bin")
    )
    api.pull("hf-hub:maker/biomed")
    shutil.rmtree(hub)
    assert Backbone.load(BackboneSettings(model="hf-hub:maker/biomed")).fingerprint == expected


def test_a_site_loads_only_what_is_installed(home):
    with pytest.raises(InputError, match=r"not installed\. Run: fedprompt pull tiny"):
        Backbone.load(BackboneSettings(model="tiny"))


def test_a_folder_without_weights_is_not_run_with_random_ones(tmp_path):
    (write_clip(tmp_path) / store.WEIGHTS).unlink()
    with pytest.raises(InputError, match="has no open_clip_model"):
        load(tmp_path)


def test_layers_that_our_tower_would_skip_are_noticed(tmp_path):
    config = copy.deepcopy(CLIP_SHAPE)
    config["vision_cfg"]["scale_attn"] = True
    with pytest.raises(InputError, match="image tower has layers of an unknown kind"):
        api.pull(f"local-dir:{write_clip(tmp_path, config)}")


def test_export_and_import_carry_a_backbone(tiny, home, tmp_path, monkeypatch):
    file = tmp_path / "tiny.zip"
    api.pull("tiny", export_to=file)
    with pytest.raises(InputError, match="already exists"):
        api.pull("tiny", export_to=file)
    monkeypatch.setenv("FEDPROMPT_HOME", str(tmp_path / "hospital"))
    with pytest.raises(InputError, match="holds the backbone 'tiny', not 'vit-minilm'"):
        api.pull("vit-minilm", import_from=file)
    assert api.pull(import_from=file) == api.pull("tiny", import_from=file) == "tiny"
    assert Backbone.load(BackboneSettings(model="tiny")).fingerprint == tiny.fingerprint


@pytest.mark.parametrize("damage", ["cut", "flipped", "outside"])
def test_a_bad_export_is_refused(home, tmp_path, monkeypatch, damage):
    file = tmp_path / "tiny.zip"
    api.pull("tiny", export_to=file)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content[:5000] if damage == "cut" else content)
    if damage == "outside":
        with zipfile.ZipFile(file, "w") as archive:
            manifest = {"format": 1, "name": "tiny", "files": {"../x.json": ""}}
            archive.writestr(store.MANIFEST, json.dumps(manifest))
            archive.writestr("../x.json", "{}")
    monkeypatch.setenv("FEDPROMPT_HOME", str(tmp_path / "hospital"))
    with pytest.raises(InputError, match="is not a whole file"):
        api.pull(import_from=file)
    assert not list((tmp_path / "hospital/backbones").iterdir())


def test_the_text_projection_of_vit_minilm_leads_each_name_to_its_classifier_row():
    random = torch.Generator().manual_seed(0)
    embeddings = torch.randn(400, 16, generator=random, dtype=torch.float64) + 1
    classifier = torch.nn.functional.normalize(embeddings) @ torch.randn(
        16, 24, generator=random, dtype=torch.float64
    )
    fitted = built_in._fit_projection(torch.nn.functional.normalize(embeddings), classifier)
    projection = built_in.UnitProjection(16, 24)
    projection.load_state_dict({k.removeprefix("text.proj."): v for k, v in fitted.items()})
    rows = (classifier - classifier.mean(0)).float()
    assert torch.cosine_similarity(projection(embeddings.float()), rows).min() > 0.98
