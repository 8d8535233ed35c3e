"""Studies on `tiny`, and a federation to run them in this process."""

import threading
from pathlib import Path

import numpy as np

from fedprompt.client.app import client_app
from fedprompt.client.model.pull import pull
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import flatten, given_values, resolve
from fedprompt.common.settings.rules import drop_unused
from fedprompt.server.app import server_app
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation.preparation import Planner
from fedprompt.simulation.sites import SimulatedSites
from local_grid import LocalGrid
from pictures import CLASSES

ROOT = Path(__file__).parents[2]
EXAMPLES = ROOT / "examples"
STORED = Path(__file__).with_name("format-1")
PAPERS = ("promptfl", "fedmgp", "capt", "fedmap")
METHODS = (*PAPERS, "hybrid", "vpt")
# Loading one takes as long as a study on it.
_TINY_BACKBONES = {}


def study(method, settings=None):
    values = {"method": method, "backbone.model": "tiny", "classes": CLASSES} | (settings or {})
    return resolve(given_values(None, values))


class Federation:
    def __init__(self, out, data, method, settings=None, seed=0):
        values = {"data.path": data, "partition.clients": 4, "rounds": 3} | (settings or {})
        # As in a comparison, one set of settings serves every method.
        chosen, planner = study(method, drop_unused(flatten(values), method)), Planner(Observer())
        if chosen.backbone.model == "tiny":
            pull("tiny")
            planner._backbones = _TINY_BACKBONES
        self.plan = planner.new(chosen)
        self.folder = RunFolder(out)
        out.mkdir()
        self.plan.write(self.folder)
        self.reconnect(seed)

    def reconnect(self, seed):
        info = self.plan.info
        sites = SimulatedSites(self.folder.path, info.id, info.study.compute)
        self.grid = LocalGrid(client_app(sites), len(self.plan.sites), seed)

    def run(self, observer=None):
        self.grid.serve(server_app(self.folder, observer or Observer(), threading.Event()))
        return self

    @property
    def prompts(self):
        return ModelFile.read(self.folder.model_path).prompts


def assert_same_prompts(first, second):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)
