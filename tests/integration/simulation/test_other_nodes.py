"""Sites that are served from copies of their folders, by workers that keep getting lost."""

import itertools
import threading
from unittest.mock import Mock

import pytest
from ray import cloudpickle

from fedprompt.client.app import client_app
from fedprompt.common.observer import Observer
from fedprompt.server.app import server_app
from fedprompt.simulation.runtime.ray_grid import RayGrid
from fedprompt.simulation.runtime.workers import Ended, Loss
from fedprompt.simulation.sites import SimulatedSites
from ray_study import prompts
from studies import Federation, assert_same_prompts


class FlakyNode:
    """A pool of one worker on another node. Every third job is done, but its result is lost."""

    def __init__(self):
        self.worker, self.ended, self.jobs = Mock(is_remote=True), [], itertools.count(1)

    def __len__(self):
        return 1

    def idle(self):
        return [] if self.ended else [self.worker]

    def at_work(self):
        return self.ended

    def start(self, worker, job, work):
        result = cloudpickle.loads(cloudpickle.dumps(job))()
        is_lost = next(self.jobs) % 3 == 0
        self.ended = [Ended(work, loss=Loss.NODE_LEFT) if is_lost else Ended(work, result)]

    def wait(self, seconds):
        ended, self.ended = self.ended, []
        return ended


@pytest.mark.parametrize("settings", [{}, {"secure_aggregation": True}], ids=["plain", "masked"])
def test_the_model_is_that_of_one_process(pictures, tmp_path, settings):
    settings = settings | {"rounds": 2}
    alone = Federation(tmp_path / "alone", pictures, "fedmgp", settings).run()
    folder = Federation(tmp_path / "spread", pictures, "fedmgp", settings).folder
    sites = SimulatedSites.of(folder, 1)
    grid = RayGrid(client_app(sites), 4, FlakyNode(), sites)
    grid.serve(server_app(folder, Observer(), threading.Event()))
    assert_same_prompts(prompts(folder.path), alone.prompts)
    assert len(list(folder.path.glob("sites/*/*/round-2.safetensors"))) == 4
