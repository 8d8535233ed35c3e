"""What the pool of workers concludes from heartbeats and nodes, without a Ray."""

import shutil
from unittest.mock import Mock

import pytest
from ray.exceptions import RayError

from fedprompt.client.data.cohort import Cohort
from fedprompt.common.errors import InputError, StalledError
from fedprompt.common.observer import Observer
from fedprompt.simulation.preparation import plan_new
from fedprompt.simulation.runtime import heartbeat, mirror, nodes, workers
from fedprompt.simulation.runtime.heartbeat import Beat, StallDetector
from fedprompt.simulation.runtime.nodes import NodeRequirements
from fedprompt.simulation.runtime.resources import Resources
from studies import study


@pytest.mark.parametrize(
    ("beat", "idle", "busy"),
    [
        (lambda n: Beat(), 200, 0),  # It has stopped, or never began.
        (lambda n: Beat(0, 0.02 * n), 200, 0),  # It polls for what never comes.
        (lambda n: Beat(0, 2 * n), 0, 200),
        (lambda n: Beat(0, 32 * n), 0, 200),  # Sixteen threads count as one.
        (lambda n: Beat(0, 0.02 * n, 1.98 * n), 0, 2),  # It waits for a core of a crowded machine.
        (lambda n: Beat(n, 2 * n), 0, 0),
        (lambda n: Beat(n, 0), 0, 0),  # It waits for a GPU.
    ],
)
def test_only_time_without_progress_counts(beat, idle, busy):
    detector = StallDetector()
    for number in range(1, 101):
        detector.hear(beat(number))
    assert (detector.idle_seconds, detector.busy_seconds) == pytest.approx((idle, busy))


def test_a_cluster_without_nodes_ends_the_run(monkeypatch):
    monkeypatch.setattr(workers, "ray", Mock())
    monkeypatch.setattr(workers, "available_resources_per_node", dict)
    monkeypatch.setattr(nodes, "alive", list)
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 1e-4)
    monkeypatch.setattr(heartbeat, "PATIENCE_SECONDS", 1e-3)
    pool = workers.WorkerPool(Resources(1, 1), Observer(), Mock(most_workers=1))
    with pytest.raises(StalledError, match="no worker"):
        for _ in range(20):
            pool.wait(1e-3)


def test_a_job_is_not_lost_again_on_a_node_that_only_seems_alive(monkeypatch):
    ray, listed = Mock(), {"NodeID": "lost", "Resources": {"CPU": 3}}
    ray.wait = lambda tasks, timeout: (tasks, [])
    actors = Mock()
    actors.options().remote = lambda: Mock(__ray_call__=Mock(remote=lambda *_: object()))
    monkeypatch.setattr(workers, "ray", ray)
    monkeypatch.setattr(workers, "ClientAppActor", actors)
    monkeypatch.setattr(workers, "NodeAffinitySchedulingStrategy", Mock())
    monkeypatch.setattr(workers, "available_resources_per_node", dict)
    monkeypatch.setattr(nodes, "alive", lambda: [listed])
    monkeypatch.setattr(nodes, "name", lambda node: node["NodeID"])
    monkeypatch.setattr(heartbeat, "BEAT_SECONDS", 1000)
    pool = workers.WorkerPool(Resources(workers=3, threads=1), Observer(), None)
    pool.wait(0)
    assert len(pool.idle()) == 3
    ray.get.side_effect = RayError
    pool.start(pool.idle()[0], print, "job")
    assert pool.wait(0) == [workers.Ended("job", loss=workers.Loss.DIED)]
    assert not pool.idle()
    assert (pool.wait(0), len(pool)) == ([], 0)


def test_what_a_node_lacks_is_named(tmp_path):
    compute = study("fedmap", {}).compute
    for needs, words in [
        (NodeRequirements([tmp_path / "images"]), "lacks .*images"),
        (NodeRequirements(version="0.0.1"), "Install 0.0.1 there"),
        (NodeRequirements(shared=tmp_path / "mark"), "does not share"),
    ]:
        with pytest.raises(InputError, match=words):
            nodes.inspect_here(compute, needs)


def test_a_node_with_another_copy_of_the_data_is_not_used(pictures, tmp_path):
    data = shutil.copytree(pictures, tmp_path / "data")
    plan = plan_new(study("fedmap", {"data.path": str(data)}), Observer())
    cohort = Cohort.from_samples(plan.sites, plan.novel)
    nodes._require_same_images(plan.info.study, cohort)
    shutil.copy(*sorted(data.glob("train/blue/*"))[:2])
    with pytest.raises(InputError, match="differs from the run's data"):
        nodes._require_same_images(plan.info.study, cohort)


def test_a_folder_follows_its_copy(tmp_path):
    own, copy = tmp_path / "own", tmp_path / "copy"
    mirror.write(own, {"key": b"k", "study/round-1": b"1", "log": b"a"}, durable=False)
    mirror.write(copy, sent := mirror.read(own), durable=False)
    done = {"study/round-1": None, "study/round-2": b"2", "log": b"ab"}
    mirror.write(copy, done, durable=False)
    assert mirror.changes(copy, sent) == done
    mirror.write(own, done, durable=True)
    assert mirror.read(own) == mirror.read(copy)
