"""A real site and the coordinator's grid in one process, over TLS, with short deadlines."""

import os
import threading
from contextlib import contextmanager

import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.clientapp import ClientApp

from commands import wait_until
from fedprompt import api
from fedprompt.client.deployment import service
from fedprompt.client.transport import connection, diagnosis, reconnector
from fedprompt.common.observer import Observer
from fedprompt.common.wire.kits import LOOPBACK, ServerKit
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
