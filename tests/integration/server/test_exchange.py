"""Deadlines, restarts and keys, against a grid whose sites answer as the test says."""

import shutil
import threading
from types import SimpleNamespace

import pytest
from flwr.app import Error, Message, RecordDict

from fedprompt.api.flower import _SuperLinkExchange
from fedprompt.common.errors import RunError
from fedprompt.common.observer import Observer
from fedprompt.common.queries.evaluation import EvaluateQuery, EvaluateReply
from fedprompt.common.queries.greeting import Hello, HelloQuery
from fedprompt.common.queries.training import TrainQuery
from fedprompt.common.wire import messages
from fedprompt.common.wire.messages import pack, unpack
from fedprompt.common.wire.transport import node_context, set_task_identity
from fedprompt.server.app import server_app
from fedprompt.server.exchange import Exchange
from rounds import floats
from studies import Federation, assert_same_prompts

CONTENT = pack(EvaluateReply(round=1, confusions={}))
KEYS = {"north": b"2", "south": b"3"}


class ScriptedGrid:
    def __init__(self, on_pull):
        set_task_identity()
        self.sessions, self.sent, self.on_pull = {2: "first", 3: "first", 4: "first"}, [], on_pull

    def get_nodes(self):
        return [
            SimpleNamespace(node_id=node, public_key=str(node).encode(), last_activated_at=session)
            for node, session in self.sessions.items()
        ]

    def push_messages(self, requests):
        for request in requests:
            request.metadata.__dict__["_message_id"] = str(len(self.sent))
            self.sent.append(request)
        return [request.metadata.message_id for request in requests]

    def pull_messages(self, ids):
        return [Message(CONTENT, reply_to=request) for request in self.on_pull(self)]


def answered(grid, seconds=1):
    exchange = Exchange(grid, Observer(), threading.Event(), lambda: KEYS)
    replies = list(
        exchange.send("training", [Message(CONTENT, n, "train") for n in (2, 3, 4)], seconds)
    )
    return [reply.metadata.reply_to_message_id for reply in replies]


def test_a_repeated_reply_counts_once_and_a_late_site_is_left_out():
    grid = ScriptedGrid(lambda grid: [grid.sent[0]] * 2)
    assert answered(grid) == ["0"]
    assert [(m.metadata.dst_node_id, m.metadata.ttl) for m in grid.sent] == [(2, 1), (3, 1)]


def test_a_restarted_site_is_asked_again_and_its_stale_reply_dropped():
    def on_pull(grid):
        grid.sessions[3] = "second"
        return grid.sent if len(grid.sent) == 3 else []

    assert answered(ScriptedGrid(on_pull), seconds=600) == ["0", "2"]


def test_nobody_waits_for_a_site_that_is_gone():
    def on_pull(grid):
        grid.sessions.pop(3, None)
        return grid.sent[:1]

    assert answered(ScriptedGrid(on_pull), seconds=600) == ["0"]


def test_a_name_is_bound_to_its_key(tmp_path, pictures):
    federation = Federation(tmp_path / "run", pictures, "promptfl", {"rounds": 1})

    def tamper(site, request, reply):
        if site == 0:
            hello = unpack(reply.content, Hello)[0].model_copy(update={"site": "site-2"})
            return Message(pack(hello), reply_to=request)
        return reply

    federation.grid.tamper = tamper
    (record,) = run_with_keys(federation)
    assert (record["not_admitted"], record["accepted"]) == ({"site-1": "wrong-name"}, 3)
    assert record["bytes_received"] > 3 * 4 * record["upload_values"]


def test_both_ends_hold_a_message_to_the_size_limit(monkeypatch):
    body, arrays = EvaluateReply(round=1, confusions={}), {"text": floats([0] * 1000)}
    content = pack(body, arrays)
    monkeypatch.setattr(messages, "MOST_BYTES", 4000)
    for attempt in (lambda: pack(body, arrays), lambda: unpack(content, EvaluateReply)):
        with pytest.raises(ValueError, match="a message may hold"):
            attempt()


def run_with_keys(federation, observer=None):
    grid = federation.grid
    grid.get_nodes = lambda: [
        SimpleNamespace(node_id=node, public_key=grid.partitions[node], last_activated_at="")
        for node in grid.get_node_ids()
    ]
    keys = {f"site-{number + 1}": number for number in range(4)}
    stop = threading.Event()
    server_app(federation.folder, observer or Observer(), stop, site_keys=lambda: keys)(
        grid, node_context(1)
    )
    return federation.folder.rounds()


@pytest.mark.parametrize("during", [HelloQuery, TrainQuery])
def test_a_site_that_connects_while_the_others_are_busy_counts(tmp_path, pictures, during):
    settings = {"rounds": 1, "min_sites": 3 + (during is HelloQuery), "join_timeout": 0}
    federation = Federation(tmp_path / "run", pictures, "capt", settings)
    federation.grid.offline = {3}

    def tamper(site, request, reply):
        if messages.holds(request.content, during):
            federation.grid.offline = set()
            if during is TrainQuery and site == 0:
                return Message(RecordDict(), reply_to=request)
        return reply

    federation.grid.tamper = tamper
    assert run_with_keys(federation)[0]["accepted"] == settings["min_sites"]


def test_a_site_that_lost_its_state_starts_anew(tmp_path, pictures):
    federation = Federation(tmp_path / "run", pictures, "fedmgp", {"join_timeout": 0})

    class Lose(Observer):
        def round_finished(self, record):
            federation.grid.offline = {0} if record["round"] == 1 else set()
            if record["round"] == 2:
                shutil.rmtree(tmp_path / "run/sites/site-1")

    assert [record["accepted"] for record in run_with_keys(federation, Lose())] == [4, 3, 4]


@pytest.mark.parametrize("kind", [HelloQuery, TrainQuery, EvaluateQuery])
@pytest.mark.parametrize("which", [0, -1])
def test_every_step_waits_for_sites_that_it_cannot_do_without(tmp_path, pictures, kind, which):
    """The first or the last request of a kind is lost, and all sites are away for a moment."""
    settings = {"rounds": 1, "min_sites": 4, "join_timeout": 0}
    calm, disturbed = (Federation(tmp_path / name, pictures, "capt", settings) for name in "ab")
    run_with_keys(calm)
    sent = [request for _, request, _ in calm.grid.traffic]
    lost = [number for number, each in enumerate(sent) if messages.holds(each.content, kind)][which]
    grid, pull = disturbed.grid, disturbed.grid.pull_messages

    def pull_or_vanish(ids):
        replies = pull(ids)
        if len(grid.traffic) > lost and grid.pull_messages is pull_or_vanish:
            grid.offline, grid.pull_messages = {0, 1, 2, 3}, pull
            threading.Timer(1, grid.offline.clear).start()
            return []
        return replies

    grid.pull_messages = pull_or_vanish
    (record,) = run_with_keys(disturbed)
    assert grid.pull_messages == pull
    assert_same_prompts(disturbed.prompts, calm.prompts)
    assert record["validation"] == calm.folder.rounds()[0]["validation"]
    assert disturbed.folder.summary()["sites"] == calm.folder.summary()["sites"]


def test_under_flwr_run_a_lost_node_gets_no_advice_for_simulate():
    grid = ScriptedGrid(None)
    grid.get_node_ids = lambda: [2]
    grid.pull_messages = lambda ids: [Message(Error(5), reply_to=grid.sent[0])]
    exchange = _SuperLinkExchange(grid, Observer(), threading.Event())
    with pytest.raises(RunError, match=r"A SuperNode .* code 5") as caught:
        list(exchange.send("training", [Message(CONTENT, 2, "train")], 1))
    assert "--" not in str(caught.value)
