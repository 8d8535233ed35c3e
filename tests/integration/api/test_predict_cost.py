"""`predict` imports only the libraries that its model uses, and decodes an image once."""

import subprocess
import sys
from collections import Counter
from importlib.metadata import EntryPoint

import pytest

from fedprompt import api
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.learners.base import to_arrays
from fedprompt.client.model import image_tower, prefetch
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.libraries.deferred import deferring
from fedprompt.client.prediction import load_learner
from fedprompt.common import own_process
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.methods import registry
from learning import make_learner
from studies import study

COMMAND = """
import gc, sys
from fedprompt.cli.main import main

usual = gc.get_threshold()
try:
    main()
except SystemExit as end:
    assert not end.code
unused = {"timm", "transformers", "torch._dynamo", "scipy.optimize", "matplotlib", "ray"}
assert not unused & set(sys.modules), unused & set(sys.modules)
gc.collect(0), gc.collect(0)
assert gc.get_threshold() == usual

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
USERS_PROGRAM = """
import gc, sys
from fedprompt import api

usual = gc.get_threshold()
assert len(list(api.load_run(sys.argv[2]).model().predict(sys.argv[3]))) == 1
assert gc.get_threshold() == usual

import open_clip
import torch

assert open_clip.model.TimmModel is open_clip.timm_model.TimmModel
assert issubclass(open_clip.model.HFTextEncoder, torch.nn.Module)
"""


@pytest.mark.parametrize("program", [COMMAND, USERS_PROGRAM], ids=["command", "API"])
def test_imports_are_put_off_only_in_our_own_process(runs, pictures, program):
    image = next(path for path in sorted((pictures / "test").rglob("*")) if path.is_file())
    command = [sys.executable, "-P", "-c", program, "predict", runs / "fedmap", image]
    subprocess.run(command, check=True, timeout=120)


def test_nothing_is_put_off_beside_an_added_method(monkeypatch):
    def is_put_off():
        with deferring({"not_imported": "name"}):
            return "not_imported" in sys.modules

    monkeypatch.setattr(own_process, "is_claimed", lambda: True)
    assert is_put_off()
    added = EntryPoint("fedprox", "fedprox:FEDPROX", registry.GROUP)
    monkeypatch.setattr(registry, "entry_points", lambda group: [added])
    assert not is_put_off()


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
