"""A site stays in touch with its coordinator through outages and over slow lines."""

import threading
import time
from types import SimpleNamespace

import pytest
from flwr.app import ConfigRecord, RecordDict

from commands import wait_until
from fedprompt.client.deployment import service
from fedprompt.client.transport.connection import Connection
from fedprompt.common.wire.transport import SerializedMessage
from relay import Relay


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
