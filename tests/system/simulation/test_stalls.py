"""Workers that stop, hang or never start, on a real Ray with shortened deadlines."""

import os
import signal
import threading
import time
from contextlib import closing
from unittest.mock import Mock

import psutil
import pytest
import ray
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from commands import is_gone, wait_until
from fedprompt.common.errors import RunError
from fedprompt.common.observer import Observer
from fedprompt.server.exchange import Exchange
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation.comparison import running
from fedprompt.simulation.runtime import engine, heartbeat
from fedprompt.simulation.runtime.grid import RayGrid
from fedprompt.simulation.runtime.heartbeat import StalledError
from studies import study

ONE_WORKER = study("fedmap", {"compute.workers": 1, "compute.threads": 1})
SHORT_SECONDS = 6


def test_long_work_goes_on_and_a_stopped_worker_ends_the_run(monkeypatch, tmp_path):
    server, client, replies = ServerApp(), ClientApp(), []

    @server.main()
    def ask(grid, context):
        exchange = Exchange(grid, Observer(), threading.Event())
        while not (nodes := list(exchange.nodes())):
            exchange.pause()
        for kind in ("query", "train", "evaluate"):
            replies.extend(exchange.send(kind, [Message(RecordDict(), nodes[0], kind)], 0))
            monkeypatch.setattr(heartbeat, "PATIENCE_SECONDS", SHORT_SECONDS)

    def work_for(seconds, then=lambda: None):
        def answer(message, context):
            (tmp_path / "pid").write_text(str(os.getpid()))
            end = time.monotonic() + seconds
            while time.monotonic() < end:
                time.sleep(0.05)
            then()
            return Message(RecordDict(), reply_to=message)

        return answer

    client.query()(work_for(0))
    client.train()(work_for(2 * SHORT_SECONDS))
    client.evaluate()(work_for(3, lambda: os.kill(os.getpid(), signal.SIGSTOP)))
    with (
        pytest.raises(StalledError, match="done nothing for 6 s"),
        engine.ray_for(ONE_WORKER, 1, tmp_path / "log") as resources,
    ):
        RayGrid(client, 1, resources).serve(server)
    assert len(replies) == 2
    pid = int((tmp_path / "pid").read_text())
    wait_until(lambda: not psutil.pid_exists(pid) or is_gone(psutil.Process(pid)), 30)


def test_a_comparison_ends_if_a_worker_hangs_or_cannot_start(monkeypatch, tmp_path):
    def hang(folder, threads):
        with heartbeat.sending_heartbeats():
            (folder.path / "begun").touch()
            threading.Event().wait()

    def shorten_once_begun(states):
        if (tmp_path / "begun").exists():
            monkeypatch.setattr(heartbeat, "PATIENCE_SECONDS", SHORT_SECONDS)

    monkeypatch.setattr(running, "_run_in_worker", hang)
    observer = Mock(sites_at_work=shorten_once_begun)
    with engine.ray_for(ONE_WORKER, 1, tmp_path / "log") as resources:
        # The first one keeps the only core, as another job would.
        for words in ("done nothing", "No worker has taken up its work"):
            outcomes = running._run_side_by_side([RunFolder(tmp_path)], resources, observer)
            with pytest.raises(StalledError, match=words), closing(outcomes):
                next(outcomes)
    assert not ray.is_initialized()


def test_a_ray_that_does_not_start_in_time_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(ray, "init", Mock(side_effect=Exception("The node timed out.")))
    with (
        pytest.raises(RunError, match="Ray did not start: The node timed out"),
        engine.ray_for(ONE_WORKER, 1, tmp_path / "log"),
    ):
        pass


def test_a_task_may_queue_behind_one_that_works(monkeypatch):
    beats = iter(range(10**6))
    monkeypatch.setattr(heartbeat, "_BEAT_SECONDS", 1e-9)
    monkeypatch.setattr(heartbeat, "PATIENCE_SECONDS", 3e-9)
    monkeypatch.setattr(heartbeat, "_latest_beat", lambda t: b"%d" % next(beats) if t else None)
    watch = heartbeat.StallDetector()
    for _ in range(10):
        watch.require_progress([0, 1])
    with pytest.raises(StalledError, match="No worker"):
        for _ in range(10):
            watch.require_progress([0])


def test_all_workers_are_fed_at_once_and_a_dead_one_is_an_error(tmp_path):
    client, chosen = ClientApp(), study("fedmap", {"compute.workers": 2, "compute.threads": 1})

    @client.train()
    def meet(message, context):
        (tmp_path / f"{context.node_id}.here").touch()
        while len(list(tmp_path.glob("*.here"))) < 2:
            time.sleep(0.05)
        return Message(RecordDict(), reply_to=message)

    client.evaluate()(lambda message, context: os._exit(1))
    with engine.ray_for(chosen, 2, tmp_path / "log") as resources:
        exchange = Exchange(RayGrid(client, 2, resources), Observer(), threading.Event())

        def ask(kind):
            return [
                *exchange.send(kind, [Message(RecordDict(), n, kind) for n in exchange.nodes()], 0)
            ]

        assert len(ask("train")) == 2
        with pytest.raises(RunError, match="worker process has died"):
            ask("evaluate")
