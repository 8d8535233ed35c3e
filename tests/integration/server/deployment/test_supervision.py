"""The coordinator with a stand-in for its working process, and short deadlines."""

import errno
import os
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from commands import wait_until
from fedprompt import api
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.kits import LOOPBACK, ServerKit
from fedprompt.server.deployment import coordinator, runner
from fedprompt.server.deployment.child import Child, Heartbeat
from fedprompt.server.deployment.control_files import ControlFiles
from ports import free_port


@pytest.fixture
def kit(tmp_path):
    api.provision(tmp_path / "kits", hosts=[LOOPBACK], port=free_port(), sites=["north"])
    return ServerKit.read(tmp_path / "kits/server")


@pytest.fixture
def supervising(kit, tmp_path, monkeypatch):
    monkeypatch.setattr(coordinator, "_TICK_SECONDS", 0.01)
    monkeypatch.setattr(coordinator, "_START_SECONDS", 0.1)

    @contextmanager
    def supervised(*said, note=None):
        """Each working process says `said`, and then nothing. `EOFError` is its death."""
        notes, stop = [], threading.Event()

        def child(*_):
            words = iter(said)

            def receive(seconds):
                if (word := next(words, None)) is EOFError:
                    raise EOFError
                return word or time.sleep(seconds)

            return SimpleNamespace(receive=receive, has_failed=lambda: False, kill=lambda: None)

        monkeypatch.setattr(coordinator, "Child", child)
        observer = SimpleNamespace(note=note or notes.append)
        service = coordinator.Coordinator(kit, tmp_path / "runs", None, observer, 0)
        (thread := threading.Thread(target=service.serve, args=[stop])).start()
        try:
            yield notes
        finally:
            stop.set()
            thread.join(10)

    return supervised


def test_a_process_that_never_finishes_starting_is_replaced(supervising):
    with supervising() as notes:
        wait_until(lambda: len(notes) >= 2, 10)
    assert set(notes) == {"The working process has stopped responding. Starting it again."}


def test_a_log_on_a_full_disk_does_not_end_the_coordinator(supervising):
    note = Mock(side_effect=OSError(errno.ENOSPC, "No space left on device"))
    with supervising("north is online.", note=note):
        wait_until(lambda: note.call_count >= 3, 10)


def test_a_study_that_keeps_killing_its_process_is_given_up(supervising, tmp_path):
    control = ControlFiles(tmp_path / "runs")
    control.state.mkdir(parents=True)
    control.folder("greedy").path.mkdir()
    control.enqueue("greedy")
    with supervising(Heartbeat("greedy"), EOFError) as notes:
        wait_until(lambda: not control.queue(), 10)
    assert control.progress("greedy")["state"] == "failed"
    assert notes.index("The study greedy has failed. The study's process keeps being killed.") == 10


@pytest.mark.parametrize(("silent_seconds", "heartbeats"), [(0, 3), (1000, 0)])
def test_a_stuck_study_sends_no_heartbeat(kit, tmp_path, monkeypatch, silent_seconds, heartbeats):
    control, said, ticks = ControlFiles(tmp_path / "runs"), [], iter([True, True, True, False])
    control.open(kit)
    server = SimpleNamespace(wait_for_termination=lambda _: next(ticks))
    monkeypatch.setattr(runner.fleet, "start_server", lambda *_: server)
    working = runner._Runner(control, kit, said.append)
    working._study = runner._RunningStudy("slow", control, working._grid)
    working._study.last_active -= silent_seconds
    working.serve("nowhere")
    assert said.count(Heartbeat("slow")) == heartbeats


def test_a_survey_that_hangs_is_given_up_with_its_process(kit, tmp_path, monkeypatch):
    control, said, ticks = ControlFiles(tmp_path / "runs"), [], iter([True, True, True, False])
    control.open(kit)
    control.request_survey("key", Study(), "chair")
    server, ended = SimpleNamespace(wait_for_termination=lambda _: next(ticks)), threading.Event()
    monkeypatch.setattr(runner.fleet, "start_server", lambda *_: server)
    monkeypatch.setattr(runner._Runner, "_take_survey", lambda *_: ended.wait(10))
    monkeypatch.setattr(runner, "_STUCK_SECONDS", 0)
    runner._Runner(control, kit, said.append).serve("nowhere")
    ended.set()
    assert Heartbeat(None) not in said
    assert (control.survey_request(), control.survey()["error"]) == ({}, "It did not end.")


def test_a_child_ends_with_a_parent_that_left_a_message_unread(tmp_path, monkeypatch):
    code = "import time\ndef main(pipe):\n    pipe.send('unread')\n    time.sleep(600)\n"
    (tmp_path / "hanging.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    child = Child("hanging:main", [], tmp_path / "log")
    try:
        assert child._pipe.poll(60)
        child._pipe.close()
        assert child._process.wait(10) == 1
    finally:
        child.kill()
