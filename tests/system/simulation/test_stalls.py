"""Workers that stop, hang, die or never start, on a real Ray with shortened deadlines."""

import os
import signal
import threading
import time
from unittest.mock import Mock

import psutil
import pytest
import ray
import torch
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

from commands import is_gone, wait_until
from fedprompt.common.errors import RunError, StalledError
from fedprompt.common.observer import Observer
from fedprompt.server.exchange import Exchange
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation.comparison import running
from fedprompt.simulation.runtime import engine, heartbeat, workers
from fedprompt.simulation.runtime.ray_grid import RayGrid
from fedprompt.simulation.runtime.workers import Loss, WorkerPool
from studies import study

ONE_WORKER = study("fedmap", {"compute.workers": 1, "compute.threads": 1})
TWO_WORKERS = study("fedmap", {"compute.workers": 2, "compute.threads": 1})


def asking(client, pool, sites):
    exchange = Exchange(RayGrid(client, sites, pool), Observer(), threading.Event())
    return lambda kind: [
        *exchange.send(kind, [Message(RecordDict(), n, kind) for n in exchange.nodes()], 0)
    ]


def test_slow_work_goes_on_and_work_that_two_workers_hang_on_ends_the_run(monkeypatch, tmp_path):
    client, observer, pids = ClientApp(), Mock(), tmp_path / "pids"

    @client.query()
    def meet(message, context):
        heartbeat.BEAT_SECONDS = 0.5
        (tmp_path / f"{context.node_id}.here").touch()
        while len(list(tmp_path.glob("*.here"))) < 2:
            time.sleep(0.05)
        return Message(RecordDict(), reply_to=message)

    @client.train()
    def work_slowly(message, context):
        end = time.process_time() + 2.5
        while time.process_time() < end:
            torch.nn.Identity()(None)
        return Message(RecordDict(), reply_to=message)

    @client.evaluate()
    def spin_then_stop(message, context):
        with pids.open("a") as file:
            print(os.getpid(), file=file)
        is_first = len(pids.read_text().split()) == 1
        while is_first:
            pass
        os.kill(os.getpid(), signal.SIGSTOP)

    with engine.ray_for(TWO_WORKERS, 2, tmp_path / "log") as resources:
        pool = WorkerPool(resources, observer, None)
        assert len(asking(client, pool, 2)("query")) == 2
        for name, seconds in {"BEAT": 0.5, "BUSY": 1.2, "PATIENCE": 6}.items():
            monkeypatch.setattr(heartbeat, f"{name}_SECONDS", seconds)
        monkeypatch.setattr(pool, "_survey", list)  # No third worker needs to start.
        assert len(asking(client, pool, 1)("train")) == 1
        observer.note.assert_not_called()
        with pytest.raises(StalledError, match=r"Two workers have hung.*can be resumed"):
            asking(client, pool, 1)("evaluate")
        spun, stopped = (call.args[0] for call in observer.note.call_args_list)
        assert "has computed for 1.2 s without progress" in spun
        assert "has done nothing for 6 s" in stopped
        for pid in map(int, pids.read_text().split()):
            wait_until(lambda p=pid: not psutil.pid_exists(p) or is_gone(psutil.Process(p)), 30)


def test_a_ray_that_does_not_start_in_time_is_named(monkeypatch, tmp_path):
    monkeypatch.setattr(ray, "init", Mock(side_effect=Exception("The node timed out.")))
    with (
        pytest.raises(RunError, match="Ray did not start: The node timed out"),
        engine.ray_for(ONE_WORKER, 1, tmp_path / "log"),
    ):
        pass


def test_all_workers_are_fed_at_once_and_work_that_kills_them_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setitem(workers._MOST_LOSSES, Loss.DIED, 2)
    client = ClientApp()

    @client.train()
    def meet(message, context):
        (tmp_path / f"{context.node_id}.here").touch()
        while len(list(tmp_path.glob("*.here"))) < 2:
            time.sleep(0.05)
        return Message(RecordDict(), reply_to=message)

    def die(folder, threads):
        (folder.path / f"{os.getpid()}.died").touch()
        os._exit(1)

    client.evaluate()(lambda message, context: os._exit(1))
    monkeypatch.setattr(running, "_run_in_worker", die)
    with engine.ray_for(TWO_WORKERS, 2, tmp_path / "log") as resources:
        pool = WorkerPool(resources, Observer(), None)
        assert len(asking(client, pool, 2)("train")) == 2
        ((_, problem),) = running._run_side_by_side([RunFolder(tmp_path)], pool, 1, Observer())
        assert "workers died" in problem
        assert len(list(tmp_path.glob("*.died"))) == 2
        monkeypatch.setitem(workers._MOST_LOSSES, Loss.DIED, 1)
        with pytest.raises(RunError, match="worker process has died"):
            asking(client, pool, 1)("evaluate")
