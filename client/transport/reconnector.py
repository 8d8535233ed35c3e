"""Keeps a site connected. It has a thread of its own, and so goes on while the site trains."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from typing import Self

import grpc

from fedprompt.client.transport.connection import Connection, KeyRefusedError
from fedprompt.client.transport.diagnosis import diagnose_failure
from fedprompt.client.transport.health import Health
from fedprompt.common.errors import InputError
from fedprompt.common.observer import Observer
from fedprompt.common.wire.kits import SiteKit

_HEARTBEAT_SECONDS = 5
_RETRY_SECONDS = 1
_TICK_SECONDS = 0.5
# The coordinator may not have read a new key yet, and an earlier session must time out.
_REFUSED_SECONDS = 70
_EXIT_SECONDS = 3


class Reconnector:
    def __init__(
        self,
        kit: SiteKit,
        connect: Callable[[], Connection],
        health: Health,
        observer: Observer,
        stop: threading.Event,
    ) -> None:
        self._kit, self._connect, self._health, self._observer = kit, connect, health, observer
        self._stop, self._closed = stop, threading.Event()
        self._has_joined = False
        self._next: Future[Connection] = Future()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *error: object) -> None:
        self._closed.set()
        self._thread.join(_EXIT_SECONDS)

    def wait_for_connection(self) -> Connection | None:
        """`None` once the site is stopped. Raises the error that ends the site, if one does."""
        while not self._is_stopped():
            with suppress(TimeoutError):
                if not (connection := self._next.result(_TICK_SECONDS)).lost.is_set():
                    return connection
                time.sleep(0.05)  # The thread is about to notice.
        return None

    def _is_stopped(self) -> bool:
        return self._stop.is_set() or self._closed.is_set()

    def _run(self) -> None:
        try:
            while connection := self._join():
                self._next.set_result(connection)
                try:
                    self._send_heartbeats(connection)
                finally:
                    self._next = Future()
                    connection.close(sign_out=self._is_stopped())
                if not self._is_stopped() and not connection.is_renewed:
                    self._report_and_pause("The connection to the coordinator was lost.")
        except BaseException as error:
            self._next.set_exception(error)

    def _send_heartbeats(self, connection: Connection) -> None:
        due = 0.0
        with suppress(grpc.RpcError):
            while not self._is_stopped() and not connection.lost.is_set():
                if time.monotonic() >= due:
                    connection.send_heartbeat()
                    self._health.record_contact()
                    due = time.monotonic() + _HEARTBEAT_SECONDS
                connection.lost.wait(_TICK_SECONDS)

    def _join(self) -> Connection | None:
        """A wrong key, clock or certificate ends a site that is starting.

        A site that has joined before goes on trying, since nobody is there to restart it.
        """
        kit, refused_since = self._kit, None
        while not self._is_stopped():
            try:
                connection = self._connect()
            except KeyRefusedError as error:
                refused_since = refused_since or time.monotonic()
                problem, is_mistake = (
                    str(error),
                    time.monotonic() - refused_since > _REFUSED_SECONDS,
                )
            except grpc.RpcError as error:
                (problem, is_mistake), refused_since = diagnose_failure(kit, error), None
            else:
                self._has_joined = True
                self._observer.note(f"{kit.name} has joined the coordinator at {kit.address}.")
                return connection
            if is_mistake and not self._has_joined:
                raise InputError(problem)
            self._report_and_pause(problem)
        return None

    def _report_and_pause(self, problem: str) -> None:
        if problem != self._health.problem:
            self._observer.note(f"{problem} Trying again.")
            self._health.record_problem(problem)
        self._closed.wait(_RETRY_SECONDS)
