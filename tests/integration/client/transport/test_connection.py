"""A real site and the coordinator's grid in one process, over TLS, with short deadlines."""

import errno
import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from types import SimpleNamespace

import grpc
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp
from typer.testing import CliRunner

from commands import wait_until
from fedprompt import api
from fedprompt.cli import progress as command
from fedprompt.cli.main import app
from fedprompt.client.deployment import service
from fedprompt.client.deployment.activity import ActivityRecorder
from fedprompt.client.transport import connection, diagnosis, health, reconnector
from fedprompt.client.transport.connection import Connection, KeyRefusedError
from fedprompt.common.errors import RevokedError
from fedprompt.common.observer import Observer
from fedprompt.common.wire.kits import LOOPBACK, ServerKit, SiteKit
from fedprompt.common.wire.messages import Failure, FailureReply, pack
from fedprompt.common.wire.transport import SerializedMessage
from fedprompt.server.exchange import Exchange
from fedprompt.server.transport import fleet
from fedprompt.server.transport.grid import FleetGrid
from ports import free_port
from relay import Relay


class Pair(Observer):
    """The site's work is an echo, which waits for `may_answer`."""

    def __init__(self, folder, relay_kind, host):
        self.port, self.state, self.notes = free_port(), folder / "state", []
        self.relay, self.folder = relay_kind(self.port), folder
        api.provision(folder / "kits", hosts=[host], port=self.relay.port, sites=["north", "south"])
        self.kit = ServerKit.read(folder / "kits/server")
        self.stop, self.may_answer, self.asked = threading.Event(), threading.Event(), []
        self.may_answer.set()
        self.app, self.starts, self.ended = ClientApp(), 0, None
        self.app.query()(self._echo)
        self.come_back()

    def _echo(self, message, context):
        self.asked.append(message.content["body"]["text"])
        self.may_answer.wait(30)
        return Message(message.content, reply_to=message)

    def note(self, text):
        self.notes.append(text)

    def come_back(self):
        self.grid = FleetGrid()
        self.read_keys()
        self.server = fleet.start_server(self.grid, self.kit, f"{LOOPBACK}:{self.port}")

    def read_keys(self):
        self.grid.set_keys(self.kit.sites(), self.kit.revoked_keys())

    def go_away(self):
        self.server.stop(0).wait()

    def start_site(self):
        def serve():
            kit, data = self.folder / "kits/north", self.folder / "data"
            try:
                api.serve_site(kit, data=data, state=self.state, observer=self, stop=self.stop)
            except api.InputError as error:
                self.ended = error

        self.site = threading.Thread(target=serve, daemon=True)
        self.site.start()

    def request(self, text):
        node = self.grid.find_node(self.kit.sites()["north"])
        return Message(RecordDict({"body": ConfigRecord({"text": text})}), node, "query")

    def ask(self, text, seconds=10):
        grid = self.grid
        wait_until(lambda: grid.online_by_site()["north"], 10)
        exchange = Exchange(
            grid, Observer(), threading.Event(), lambda: grid.sites, grid.reply_arrived
        )
        return [
            r.content["body"]["text"]
            for r in exchange.send("asking", [self.request(text)], seconds)
        ]

    def status(self):
        return api.site_status(self.state)


@pytest.fixture
def pair_of(tmp_path, monkeypatch):
    for module, name, value in (
        (connection, "_CALL_SECONDS", 1.5),
        (connection, "_SIGN_IN_SECONDS", 1.5),
        (connection, "_PAUSE_SECONDS", 0),
        (connection, "_PIECE_SECONDS", 0.2),
        (diagnosis, "_SECONDS", 0.5),
        (reconnector, "_HEARTBEAT_SECONDS", 0.1),
        (reconnector, "_TICK_SECONDS", 0.1),
        (reconnector, "_RETRY_SECONDS", 0.1),
        (fleet, "_HOLD_SECONDS", 0.3),
    ):
        monkeypatch.setattr(module, name, value)
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)

    @contextmanager
    def made(relay_kind=Relay, host=LOOPBACK):
        pair = Pair(tmp_path, relay_kind, host)

        def build(*_):
            pair.starts += 1
            return pair.app

        monkeypatch.setattr(service, "_build_app", build)
        try:
            yield pair
        finally:
            pair.stop.set()
            pair.may_answer.set()
            pair.site.join(10)
            pair.go_away()
            pair.relay.close()
        assert not pair.site.is_alive()

    return made


@pytest.fixture
def pair(pair_of):
    with pair_of() as pair:
        pair.start_site()
        assert pair.ask("first") == ["first"]
        yield pair


def test_the_grid_serves_any_flower_app(pair):
    (node,) = pair.grid.get_node_ids()
    content = RecordDict({"body": ConfigRecord({"text": "plain"})})
    request = pair.grid.create_message(content, "query", node, "")
    (reply,) = pair.grid.send_and_receive([request], timeout=10)
    assert (reply.metadata.src_node_id, reply.content["body"]["text"]) == (node, "plain")
    pair.may_answer.clear()
    assert pair.grid.send_and_receive([pair.request("late")], timeout=0.2) == []


def test_a_site_outlasts_an_outage_and_says_that_it_is_out_of_touch(pair):
    assert pair.status()["joined"]
    pair.go_away()
    wait_until(lambda: "does not answer" in (pair.status()["problem"] or ""), 10)
    status = pair.status()
    assert (status["running"], status["joined"]) == (True, False)
    assert status["problem_since"] == status["last_contact"] is not None
    time.sleep(2)  # Past every deadline.
    pair.come_back()
    assert pair.ask("again") == ["again"]
    wait_until(lambda: pair.status()["joined"], 5)


@pytest.mark.parametrize("fault", [Relay.silence, Relay.cut])
@pytest.mark.parametrize("is_working", [False, True])
def test_a_failed_connection_is_renewed_and_the_request_answered(pair, fault, is_working):
    def fail_under_the_work():
        wait_until(lambda: "second" in pair.asked, 10)
        fault(pair.relay)
        pair.may_answer.set()

    if is_working:
        pair.may_answer.clear()
        threading.Thread(target=fail_under_the_work).start()
    else:
        fault(pair.relay)
    assert pair.ask("second") == ["second"]
    if fault is Relay.silence:  # After a cut, gRPC may connect again by itself.
        assert sum("has joined" in note for note in pair.notes) >= 2


LARGE = "0123456789" * 100_000


def sessions(pair):
    return sum("has joined" in note for note in pair.notes)


@pytest.mark.parametrize("way", ["up", "down"])
def test_heartbeats_pass_a_message_that_takes_longer_than_their_deadline(pair, way):
    pair.relay.rates[way] = len(LARGE) / 4
    assert pair.ask(LARGE) == [LARGE]
    assert sessions(pair) == 1


@pytest.mark.parametrize("way", ["up", "down"])
@pytest.mark.parametrize("fault", [Relay.silence, Relay.cut])
def test_a_broken_transfer_goes_on_where_it_stopped(pair, way, fault):
    def fail_near_the_end():
        wait_until(lambda: pair.relay.carried[way] > 0.7 * len(LARGE), 10)
        fault(pair.relay)

    pair.relay.rates[way] = len(LARGE) / 2
    threading.Thread(target=fail_near_the_end).start()
    assert pair.ask(LARGE, 20) == [LARGE]
    assert sessions(pair) > 1 or fault is Relay.cut
    assert max(pair.relay.carried.values()) < 1.5 * len(LARGE)


def test_a_reply_that_is_arriving_is_waited_for_and_is_no_stall(pair, monkeypatch):
    stalls = []
    monkeypatch.setattr(service, "_WATCHDOG_SECONDS", 0.5)
    monkeypatch.setattr(service, "_MAX_IDLE_CHECKS", 2)
    monkeypatch.setattr(service, "time", SimpleNamespace(process_time=lambda: 0))
    monkeypatch.setattr(pair, "note", stalls.append)
    pair.relay.rates["up"] = len(LARGE) / 4
    assert pair.ask(LARGE, 2) == [LARGE]
    assert stalls == []


def test_a_reply_that_only_trickles_is_not_waited_for(pair, monkeypatch):
    monkeypatch.setattr("fedprompt.server.transport.grid.MIN_BYTES_PER_SECOND", len(LARGE))
    pair.relay.rates["up"] = len(LARGE) / 8
    assert pair.ask(LARGE, 1) == []


def test_a_site_that_knows_no_pieces_is_still_heard(pair, monkeypatch):
    call = Connection._call

    def as_before(self, method, request, seconds, headers=None):
        return call(self, method, request, seconds)

    monkeypatch.setattr(Connection, "_call", as_before)
    assert pair.ask("whole") == ["whole"]


def test_a_busy_site_stays_in_touch_and_reconnects(pair):
    pair.may_answer.clear()
    pair.grid.push_messages([pair.request("long")])
    wait_until(lambda: "long" in pair.asked, 10)
    pair.relay.silence()
    wait_until(lambda: sum("has joined" in note for note in pair.notes) >= 2, 10)
    wait_until(lambda: pair.status()["joined"], 5)


def test_a_study_that_ends_during_the_download_leaves_the_site_free(pair, monkeypatch):
    announced, withdrawn = SerializedMessage.from_header, []

    def withdrawing(heading, tree):
        if not withdrawn:
            withdrawn.append(pair.grid.withdraw_requests())
        return announced(heading, tree)

    monkeypatch.setattr(SerializedMessage, "from_header", withdrawing)
    pair.grid.push_messages([pair.request("withdrawn")])
    wait_until(lambda: withdrawn, 10)
    assert pair.ask("next") == ["next"]
    assert pair.asked == ["first", "next"]


def test_a_suspended_site_does_not_pass_for_healthy(pair, monkeypatch):
    monkeypatch.setattr(health.Health, "record_contact", lambda self: None)
    monkeypatch.setattr(health, "_RECENT_SECONDS", 0.5)
    wait_until(lambda: not pair.status()["joined"], 5)
    assert "not responding" in pair.status()["problem"]


def test_a_revoked_site_stops_and_a_restart_loads_nothing(pair):
    api.revoke("north", kit=pair.kit.path)
    pair.read_keys()
    for _ in range(2):
        pair.site.join(10)
        assert isinstance(pair.ended, RevokedError)
        assert "stops trying" in pair.status()["problem"]
        pair.ended = None
        pair.start_site()
    assert pair.starts == 1


def test_a_key_that_is_missing_for_a_while_is_not_taken_for_revoked(pair, monkeypatch):
    monkeypatch.setattr(reconnector, "_REFUSED_SECONDS", 0)
    pair.grid.set_keys({}, ())
    wait_until(lambda: "refuses the key" in (pair.status()["problem"] or ""), 10)
    time.sleep(0.5)
    pair.read_keys()
    assert pair.ask("back") == ["back"]


@pytest.mark.parametrize(("error", "wait"), [(RevokedError, None), (api.InputError, 300)])
def test_under_a_restart_policy_an_error_does_not_loop(monkeypatch, capsys, error, wait):
    waits = []
    event = SimpleNamespace(wait=waits.append)
    monkeypatch.setattr(command, "threading", SimpleNamespace(Event=lambda: event))
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)
    with pytest.raises(error), command.as_a_service(linger=True):
        raise error("The cause.")
    assert waits == [wait]
    assert "The cause. Idle until" in capsys.readouterr().err


def test_one_kit_cannot_be_in_two_places_nor_answer_for_another(pair):
    with pytest.raises(KeyRefusedError):
        Connection(SiteKit.read(pair.folder / "kits/north"), None)
    pair.may_answer.clear()
    (asked,) = pair.grid.push_messages([pair.request("for north")])
    request = pair.grid.pending_request(pair.grid.find_node(pair.kit.sites()["north"]))
    south, forger = Connection(SiteKit.read(pair.folder / "kits/south"), None), ClientApp()
    forger.query()(lambda message, _: Message(RecordDict(), reply_to=message))
    south.answer(request.to_message(), forger)
    south.close()
    assert pair.grid.pull_messages([asked]) == []


class Proxy(Relay):
    answer = b"403 Forbidden"

    def greet(self, near):
        self.request = near.recv(4096)
        near.sendall(b"HTTP/1.1 " + self.answer + b"\r\n\r\n")
        return self.answer.startswith(b"200")


def test_a_proxys_answer_is_reported_without_its_password(pair_of, monkeypatch):
    with pair_of(Proxy, "localhost") as pair:
        monkeypatch.setenv("https_proxy", f"http://nurse:secret@{LOOPBACK}:{pair.relay.port}")
        monkeypatch.setenv("ALL_PROXY", "socks5://localhost:1")
        monkeypatch.setenv("no_proxy", "[::1]")
        pair.start_site()
        wait_until(lambda: any("403 Forbidden" in note for note in pair.notes), 10)
        assert "named by https_proxy" in pair.status()["problem"]
        assert "secret" not in json.dumps([pair.notes, pair.status()])
        pair.relay.answer = b"200 OK"
        assert pair.ask("through") == ["through"]
        assert pair.relay.request.startswith(b"CONNECT localhost:")


@pytest.mark.parametrize(
    ("host", "exempt"),
    [
        *(("localhost", each) for each in ("", "*", "host", ".localhost", "a, LOCALHOST ")),
        *(("localhost", each) for each in ("localhost:PORT", "a,", "a, ", "a localhost")),
        *((LOOPBACK, each) for each in ("127.0.0.0/8", "127.9.9.9/8", "10.0.0.0/8", "127.0.0.*")),
        *((LOOPBACK, each) for each in (".0.1", "7.0.0.1", "127.0.0.0/255.0.0.0", "localhost")),
    ],
)
def test_no_proxy_is_read_as_grpc_reads_it(monkeypatch, host, exempt):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with (
        socket.create_server((LOOPBACK, 0)) as target,
        socket.create_server((LOOPBACK, 0)) as proxy,
    ):
        port = target.getsockname()[1]
        monkeypatch.setenv("https_proxy", f"http://{LOOPBACK}:{proxy.getsockname()[1]}")
        monkeypatch.setenv("no_proxy", exempt.replace("PORT", str(port)))
        options = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(f"{host}:{port}", options) as channel:
            call = channel.unary_unary("/any/call").future(b"", timeout=10)
            (reached,) = select.select([target, proxy], [], [], 10)[0]
            call.cancel()
    assert diagnosis._is_exempt(host) == (reached is target)


def test_a_damaged_key_among_the_revoked_hides_no_other(pair):
    api.revoke("south", kit=pair.kit.path)
    (pair.kit.key_folder(revoked=True) / "east.pub").write_text("damaged")
    pair.read_keys()
    assert (list(pair.grid.sites), len(pair.grid.revoked)) == (["north"], 1)


def test_status_tells_of_a_key_that_cannot_be_read(pair_of):
    with pair_of() as pair:
        SiteKit.read(pair.folder / "kits/north").key.write_text("damaged")
        pair.start_site()
        pair.site.join(10)
        assert pair.status()["problem"] == str(pair.ended)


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
