"""A site notices that it is stuck or at fault, and its status says so."""

import errno
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest
from flwr.app import Message
from typer.testing import CliRunner

from commands import wait_until
from fedprompt import api
from fedprompt.cli.main import app
from fedprompt.client.deployment import service
from fedprompt.client.deployment.activity import ActivityRecorder
from fedprompt.client.transport import health
from fedprompt.common.observer import Observer
from fedprompt.common.wire.kits import LOOPBACK
from fedprompt.common.wire.messages import Failure, FailureReply, pack
from ports import free_port


def test_a_suspended_site_does_not_pass_for_healthy(pair, monkeypatch):
    monkeypatch.setattr(health.Health, "record_contact", lambda self: None)
    monkeypatch.setattr(health, "_RECENT_SECONDS", 0.5)
    wait_until(lambda: not pair.status()["joined"], 5)
    assert "not responding" in pair.status()["problem"]


def test_a_site_that_stands_still_while_it_starts_exits(tmp_path):
    api.provision(tmp_path, hosts=[LOOPBACK], port=free_port(), sites=["north"])
    code = """
import sys, time
from fedprompt import api
from fedprompt.client.deployment import service
service._WATCHDOG_SECONDS, service._MAX_IDLE_CHECKS, service._EXIT_SECONDS = 0.2, 2, 1
service._build_app = lambda *_: time.sleep(100)
api.serve_site("north", data="data", state="state")
"""
    ended = subprocess.run([sys.executable, "-P", "-c", code], cwd=tmp_path, timeout=60)
    assert ended.returncode == 1
    assert api.site_status(tmp_path / "state")["problem"] == service.STALLED


@pytest.mark.parametrize("is_computing", [False, True])
def test_only_work_that_stands_still_is_given_up(monkeypatch, tmp_path, is_computing):
    clock = iter(range(10**6))
    used = SimpleNamespace(process_time=lambda: next(clock) * is_computing)
    monkeypatch.setattr(service, "time", used)
    monkeypatch.setattr(service, "_WATCHDOG_SECONDS", 0.001)
    given_up = threading.Event()
    with service._watchdog(lambda why: given_up.set(), ActivityRecorder(tmp_path, Observer())):
        assert given_up.wait(0.3 if is_computing else 10) != is_computing


@pytest.mark.parametrize(
    ("progress", "minutes", "checks"),
    [
        ({}, 0.25, 30),
        ({}, 120, 120),
        ({5: (1, 3)}, 30, 5 + 15),
        ({5: (1, 3)}, 1, 5 + 10),
        ({5: (3, 3)}, 30, 5 + 30),
        (dict.fromkeys(range(0, 400, 14), (1, 3)), 30, None),
    ],
)
def test_busy_work_is_given_up_once_it_cannot_be_in_time(
    monkeypatch, tmp_path, progress, minutes, checks
):
    activity, seen, ended = ActivityRecorder(tmp_path, Observer()), [], threading.Event()
    clock = SimpleNamespace(check=-1)

    def process_time():
        clock.check += 1
        if clock.check in progress:
            activity.advanced("training", *progress[clock.check])
        if clock.check == 400:
            ended.set()
        return clock.check

    def on_stall(why):
        seen.append((clock.check, why))
        ended.set()

    monkeypatch.setattr(service, "time", SimpleNamespace(process_time=process_time))
    monkeypatch.setattr(service, "_WATCHDOG_SECONDS", 0.001)
    with service._watchdog(on_stall, activity, minutes):
        assert ended.wait(10)
        assert seen == ([(checks, service.SPINNING)] if checks else [])


def test_a_site_that_hangs_holding_the_interpreter_s_lock_exits(tmp_path):
    api.provision(tmp_path, hosts=[LOOPBACK], port=free_port(), sites=["north"])
    code = """
from fedprompt import api
from fedprompt.client.deployment import service
service._FROZEN_SECONDS = 0.5
service._build_app = lambda *_: sum(range(10**15))
api.serve_site("north", data="data", state="state")
"""
    command = [sys.executable, "-P", "-c", code]
    ended = subprocess.run(command, cwd=tmp_path, timeout=60, capture_output=True, text=True)
    assert (ended.returncode, "in load_site" in ended.stderr) == (1, True)


def test_status_tells_of_a_full_disk_while_it_lasts(pair, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    def exit_code():
        return CliRunner().invoke(app, ["status", "--state", str(pair.state)]).exit_code

    assert exit_code() == 0
    with monkeypatch.context() as patch:
        patch.setattr(health.storage, "write_atomically", full)
        wait_until(lambda: pair.status()["fault"] == health.UNWRITABLE, 5)
        assert exit_code() == 1
    wait_until(lambda: exit_code() == 0, 5)


def test_status_tells_of_a_request_that_failed_until_one_succeeds(pair, monkeypatch):
    with monkeypatch.context() as patch:
        failure = pack(FailureReply(failure=Failure.STATE))
        patch.setattr(pair.app, "_call", lambda message, _: Message(failure, reply_to=message))
        assert len(pair.grid.send_and_receive([pair.request("large")], timeout=10)) == 1
    wait_until(lambda: "disk may be full" in (pair.status()["fault"] or ""), 5)
    assert pair.ask("again") == ["again"]
    wait_until(lambda: pair.status()["fault"] is None, 5)
