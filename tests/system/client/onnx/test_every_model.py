"""Every method and every family of backbones gives in ONNX Runtime what `predict` gives.

Tracing takes seconds however small the model, so each family is paired with one method.
"""

import pytest

from exports import assert_exports_alike
from families import EXTRACTORS, VITS
from fedprompt import api
from packages import with_packages
from sites import seed_the_noise
from studies import Federation

FULL, READ_ONLY, POOLED = ({"backbone.prompt_mode": m} for m in ("full", "read-only", "pooled"))
MEASURED = {"anchors": "measured"}
# A method, its settings, and perhaps whose personal model it is.
CASES = {
    "vit": ("probe", {"probe.patch_layers": 2}),
    "deit": ("probe", {"probe.patch_layers": 0, "probe.layers": [1]}),
    "dinov2": ("oneshot", {"oneshot.views": 8}),
    "dinov2-registers": ("oneshot", {"privacy.epsilon": 30}),
    "dinov3": ("local", READ_ONLY, "site-1"),
    "clip": ("fedmgp", READ_ONLY, "site-2"),
    "clip-vision": ("vpt", FULL | MEASURED),
    "siglip": ("capt", FULL),
    "siglip2": ("promptfl", {}),
    "timm-vit": ("hybrid", FULL | {"hybrid.patch_layers": 1}),
    "timm-mean": ("hybrid", READ_ONLY | {"hybrid.patch_layers": 1}),
    "timm-deit": ("oneshot", {}),
    "timm-siglip": ("oneshot", {"oneshot.views": 2}),
    "timm-dinov3": ("hybrid", FULL | MEASURED),
    "timm-eva": ("vpt", POOLED | MEASURED),
    "uni": ("fedmap", POOLED | MEASURED, "site-1"),
    "virchow": ("oneshot", {}),
    "h-optimus": ("probe", {}),
    "h0": ("oneshot", {}),
    "open-clip-mean": ("fedmap", FULL),
    "open-clip-siglip": ("fedmgp", FULL),
    "resnet": ("hybrid", {}),
    "swin": ("probe", {}),
    "timm-convnext": ("oneshot", {"oneshot.views": 4}),
    "open-clip-resnet": ("zeroshot", {}),
}


def trained(folder, pictures, method, settings):
    small = {"rounds": 1, "partition.clients": 2}
    return api.load_run(Federation(folder, pictures, method, small | settings).run().folder.path)


@pytest.mark.parametrize("kind", VITS | EXTRACTORS)
def test_a_method_on_a_family(pictures, tmp_path, monkeypatch, kind):
    seed_the_noise(monkeypatch)
    # So that a private `oneshot` projects these few features.
    monkeypatch.setattr("fedprompt.client.learners.linear._PRIVATE_FEATURES", 64)
    method, settings, *site = CASES[kind]
    backbone = {"backbone.model": f"local-dir:{(VITS | EXTRACTORS)[kind](tmp_path / 'backbone')}"}
    run = trained(tmp_path / "run", pictures, method, settings | backbone)
    file = assert_exports_alike(run.model(*site), tmp_path)
    assert tmp_path.name.encode() not in file.read_bytes()


def test_a_method_of_another_package(example_package, pictures, tmp_path):
    with with_packages(example_package):
        assert_exports_alike(trained(tmp_path / "run", pictures, "fedprox", {}).model(), tmp_path)
