"""Keys that are revoked, missing, damaged or used twice."""

import time
from types import SimpleNamespace

import pytest
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

from commands import wait_until
from fedprompt import api
from fedprompt.cli import progress as command
from fedprompt.client.transport import reconnector
from fedprompt.client.transport.connection import Connection, KeyRefusedError
from fedprompt.common.errors import RevokedError
from fedprompt.common.wire.kits import SiteKit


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
