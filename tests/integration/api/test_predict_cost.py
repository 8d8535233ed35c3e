"""`predict` imports only the libraries that its model uses, and decodes an image once."""

import subprocess
import sys
from collections import Counter

import pytest

from fedprompt import api
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.learners.base import to_arrays
from fedprompt.client.model import image_tower, prefetch
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.prediction import load_learner
from fedprompt.common.files.model_file import ModelFile
from learning import make_learner
from studies import study

PROGRAM = """
import sys
from fedprompt import api

assert len(list(api.load_run(sys.argv[1]).model().predict(sys.argv[2]))) == 1
unused = {"timm", "transformers", "torch._dynamo", "scipy.optimize", "matplotlib", "ray"}
assert not unused & set(sys.modules), unused & set(sys.modules)

# What was put off still works.
import open_clip
import torch

vision = {"timm_model_name": "test_vit", "timm_pool": "token", "image_size": 160}
model = open_clip.CustomTextCLIP(8, vision, {"layers": 1, "width": 8, "heads": 1})
assert isinstance(model.visual, open_clip.timm_model.TimmModel)
assert isinstance(model.visual, open_clip.model.TimmModel)
assert model.encode_image(torch.zeros(1, 3, 160, 160)).shape == (1, 8)
assert torch.compiler.disable.__module__ == "torch.compiler"
assert sys.modules["timm.layers"].__file__
"""


def test_libraries_are_imported_when_a_model_needs_them(runs, pictures):
    image = next(path for path in sorted((pictures / "test").rglob("*")) if path.is_file())
    command = [sys.executable, "-P", "-c", PROGRAM, runs / "fedmap", image]
    subprocess.run(command, check=True, timeout=120)


@pytest.mark.parametrize("has_room", [True, False])
def test_an_image_is_decoded_again_only_if_memory_is_short(runs, pictures, monkeypatch, has_room):
    model, opened, decode = api.load_run(runs / "fedmap").model(), [], Files.open
    expected = list(model.predict(pictures / "test"))
    monkeypatch.setattr(Files, "open", lambda own, name: opened.append(name) or decode(own, name))
    if not has_room:
        monkeypatch.setattr(prefetch, "_KEPT_BYTES", 0)
    assert list(model.predict(pictures / "test")) == expected
    assert [*Counter(opened).values()] == [1 if has_room else 2] * len(expected)


def test_loading_oneshot_takes_one_pass_over_an_image_and_none_over_text(tiny, monkeypatch):
    learner, blocks, run_block = make_learner(tiny, study("oneshot")), [], image_tower.run_block
    model = ModelFile(to_arrays(learner.first_prompts()), learner.study, None, 1)
    monkeypatch.delattr(Backbone, "text_features")
    monkeypatch.setattr(
        image_tower, "run_block", lambda *a, **k: blocks.append(a[0]) or run_block(*a, **k)
    )
    assert blocks == load_learner(model).backbone.image.parts.blocks
