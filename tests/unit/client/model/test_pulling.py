"""`hf:` and `timm:` backbones, from a stand-in for the hub that lives in this process."""

import hashlib
import json
import os

import httpx2
import pytest
import safetensors.torch
import torch
import transformers
from huggingface_hub.utils import _http

from families import EXTRACTORS, VITS
from fedprompt import api
from fedprompt.cli.inputs import backbones
from fedprompt.client.model import store
from fedprompt.client.model.backbone import Backbone
from fedprompt.common.settings.study import BackboneSettings
from models import load


class Hub:
    """Each folder under `root` is a repository."""

    def __init__(self, root):
        self.root, self.downloaded, self.refusal = root, [], None

    def __call__(self, request):
        if self.refusal:
            return self.refusal(request)
        parts = request.url.path.removeprefix("/api/models").strip("/").split("/")
        folder = self.root.joinpath(*parts[:2])
        if not folder.is_dir():
            return httpx2.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if parts[2] == "tree":
            listed = [
                {"type": "file", "path": file.name, "size": 1, "oid": "0"}
                for file in folder.iterdir()
            ]
            return httpx2.Response(200, json=listed)
        if not (file := folder / parts[-1]).exists():
            return httpx2.Response(404, headers={"X-Error-Code": "EntryNotFound"})
        content = file.read_bytes()
        headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(content).hexdigest()}
        self.downloaded += [file.name] * (request.method == "GET")
        return httpx2.Response(200, headers=headers, content=content)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.setenv("FEDPROMPT_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    hub = Hub(tmp_path / "hub")
    _http.set_client_factory(lambda: httpx2.Client(transport=httpx2.MockTransport(hub)))
    yield hub
    _http.set_client_factory(_http.default_client_factory)


def installed(name):
    return Backbone.load(BackboneSettings(model=name))


@pytest.mark.parametrize(
    ("kind", "repository", "name"),
    [
        ("siglip", "maker/model", "hf:maker/model"),
        ("resnet", "maker/model", "hf:maker/model@v2"),
        ("virchow", "maker/model", "timm:hf-hub:maker/model"),
        ("timm-convnext", "timm/convnext_atto.d2_in1k", "timm:convnext_atto.d2_in1k"),
    ],
)
def test_a_model_is_the_same_in_its_folder_pulled_and_imported(
    hub, tmp_path, monkeypatch, kind, repository, name
):
    source = (VITS | EXTRACTORS)[kind](hub.root / repository)
    (source / "modeling.py").write_text("raise SystemExit")
    api.pull(name, export_to=tmp_path / "model.zip")
    assert "modeling.py" not in hub.downloaded
    assert {file.stat().st_mode & 0o777 for file in store.find(name).iterdir()} == {0o644}
    assert list((store.home() / "backbones").iterdir()) == [store.find(name)]
    pulled = installed(name).fingerprint
    hub.refusal = lambda request: pytest.fail("it called out")
    monkeypatch.setenv("FEDPROMPT_HOME", str(tmp_path / "hospital"))
    assert api.pull(import_from=tmp_path / "model.zip") == name
    assert installed(name).fingerprint == pulled == load(source).fingerprint


def unreachable(request):
    raise httpx2.ConnectError("no route")


def gated(request):
    return httpx2.Response(401, headers={"X-Error-Code": "GatedRepo"})


@pytest.mark.parametrize(
    "name", ["hf:maker/model", "timm:hf-hub:maker/model", "hf-hub:maker/model"]
)
@pytest.mark.parametrize(
    ("refusal", "message"),
    [
        (gated, "gated.*HF_TOKEN"),
        (lambda request: httpx2.Response(403), "403.*gated.*HF_TOKEN"),
        (None, "no such model"),
        (unreachable, "cannot be reached"),
    ],
)
def test_each_failure_has_its_own_message(hub, name, refusal, message):
    hub.refusal = refusal
    with pytest.raises(api.InputError, match=message):
        api.pull(name)
    assert not list((store.home() / "backbones").iterdir())


@pytest.mark.parametrize("kind", ["novel", "vit"])
def test_a_model_that_needs_its_own_code_is_refused_before_its_weights_come(hub, kind):
    source = VITS["vit"](hub.root / "maker/model")
    config = {"model_type": kind, "auto_map": {"AutoModel": "modeling.Novel"}}
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(api.InputError, match="own code, which fedprompt never runs"):
        api.pull("hf:maker/model")
    assert hub.downloaded == ["config.json"]


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("kind", ["vit", "timm-vit"])
def test_a_pickle_is_read_only_if_it_holds_nothing_but_tensors(hub, tmp_path, kind):
    source = VITS[kind](hub.root / "maker/model")
    expected, safe = load(source).fingerprint, source / "model.safetensors"
    weights = safetensors.torch.load(safe.read_bytes())
    safe.unlink()
    torch.save(weights | {"extra": MakesAFolder(tmp_path / "ran")}, source / "pytorch_model.bin")
    for name in ("hf:maker/model", f"local-dir:{source}"):
        with pytest.raises(api.InputError, match="holds more than tensors"):
            api.pull(name)
    assert not (tmp_path / "ran").exists()
    torch.save(weights, source / "pytorch_model.bin")
    assert installed(api.pull("hf:maker/model")).fingerprint == expected
    assert not list(store.find("hf:maker/model").glob("*.bin"))
    name = api.pull(f"local-dir:{source}", export_to=tmp_path / "model.zip")
    source.rename(tmp_path / "gone")
    assert api.pull(import_from=tmp_path / "model.zip") == name
    assert installed(name).fingerprint == expected


def edit(**changes):
    return lambda content: json.dumps(json.loads(content) | changes).encode()


@pytest.mark.parametrize(
    ("kind", "file", "change", "message"),
    [
        ("dinov2-registers", "config.json", edit(model_type="dinov2"), "fit .*register_tokens"),
        ("vit", "config.json", edit(num_hidden_layers=2), "does not fit its weights"),
        ("vit", "config.json", edit(intermediate_size=8), "does not fit its weights"),
        ("vit", "preprocessor_config.json", edit(do_resize=False), "does not resize"),
        ("vit", "config.json", lambda text: b"\xef\xbb\xbf" + text, "config.json .*BOM"),
        ("timm-vit", "config.json", lambda text: text[:20], "config.json is not plain JSON"),
        ("timm-vit", "config.json", edit(model_args={}), "VisionTransformer: .*[a-z]"),
        ("vit", "model.safetensors", lambda _: b"version 1\noid sha256:0", "pointer of git-lfs"),
    ],
)
def test_a_folder_whose_files_do_not_agree_is_refused(tmp_path, kind, file, change, message):
    path = VITS[kind](tmp_path / "model") / file
    path.write_bytes(change(path.read_bytes()))
    with pytest.raises(api.InputError, match=message):
        load(tmp_path / "model")


def test_a_fine_tuned_clip_gives_its_image_tower(tmp_path):
    config = transformers.AutoConfig.from_pretrained(folder := VITS["clip"](tmp_path / "model"))
    transformers.CLIPForImageClassification(config).save_pretrained(folder)
    backbone = load(folder)
    backbone.verify()
    assert backbone.takes_prompts
    assert not backbone.has_text


def test_the_list_of_backbones_tells_what_each_can_do_or_why_it_does_not_load(hub, capsys):
    for kind in ("dinov2", "resnet"):
        (VITS | EXTRACTORS)[kind](hub.root / "maker" / kind)
        api.pull(f"hf:maker/{kind}")
    (store.find("hf:maker/resnet") / "model.safetensors").write_bytes(b"cut")
    backbones()
    shown = capsys.readouterr().out
    assert "32 px, takes prompts, no text tower" in shown
    assert installed("hf:maker/dinov2").fingerprint in shown
    assert "Cannot load the backbone 'hf:maker/resnet'" in shown
    assert "hf:microsoft/rad-dino (untried" in shown
