"""A site behind a proxy."""

import json
import os
import select
import socket

import grpc
import pytest

from commands import wait_until
from fedprompt.client.transport import diagnosis
from fedprompt.common.wire.kits import LOOPBACK
from relay import Relay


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
