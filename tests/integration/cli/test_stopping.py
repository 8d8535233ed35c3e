"""A signal ends a simulation with advice, whatever a library does to the exception."""

import signal
import sys
import time
from contextlib import suppress

import pytest
import typer

from fedprompt.cli.stopping import stopping_cleanly


@pytest.fixture(autouse=True)
def handlers(monkeypatch):
    monkeypatch.setattr(sys, "unraisablehook", sys.unraisablehook)
    numbers = (signal.SIGINT, signal.SIGTERM)
    before = {number: signal.signal(number, signal.default_int_handler) for number in numbers}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


def swallowed(number):
    with suppress(KeyboardInterrupt):
        signal.raise_signal(number)


def replaced(number):
    try:
        signal.raise_signal(number)
    except KeyboardInterrupt:
        raise ImportError("half a module") from None


def in_a_finalizer(number):
    type("Doomed", (), {"__del__": lambda self: signal.raise_signal(number)})()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("send", [signal.raise_signal, swallowed, replaced, in_a_finalizer])
def test_a_signal_stops_the_work_and_a_second_spares_the_clean_up(capsys, send, number):
    done = []
    with pytest.raises(typer.Exit) as ended, stopping_cleanly(lambda: "Go on so."):
        try:
            send(number)
            for _ in range(200):
                time.sleep(0.05)
            done.append("work")
        finally:
            signal.raise_signal(number)
            done.append("clean-up")
    assert (done, ended.value.exit_code) == (["clean-up"], 128 + number)
    assert capsys.readouterr().err == "Stopped. Go on so.\n"


def test_other_errors_pass_and_the_handlers_come_back():
    with pytest.raises(ValueError, match="own"), stopping_cleanly(str):
        raise ValueError("own")
    assert signal.getsignal(signal.SIGTERM) is signal.default_int_handler
