"""Flower's Ray backend, made safe to end while sites are at work.

On Ctrl-C Flower shuts Ray down under its own threads. One that is waiting for a site's reply may
then wait for ever, so the process never exits; one that calls Ray afterwards starts a new Ray, with
Ray's defaults. Here the threads leave Ray first, and do not come back. Nor do they wait for ever
for a worker that has stalled.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import ray
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce.backend import BackendConfig, raybackend

from fedprompt.common.errors import RunError
from fedprompt.simulation.runtime.heartbeat import StalledError, Watch, beating

_LOOK_UP_SECONDS = 0.2


@contextmanager
def interruptible() -> Iterator[None]:
    stalls: list[StalledError] = []
    try:
        with patch.object(raybackend, "RayBackend", partial(_Backend, stalls=stalls)):
            yield
    except RunError as error:
        if stalls:  # The ServerApp has only heard that a message failed.
            raise stalls[0] from error
        raise


class _BeatingApp(ClientApp):
    def __init__(self, app_fn: Callable[[], ClientApp]) -> None:
        super().__init__()
        self._app = app_fn()

    def __call__(self, message: Message, context: Context) -> Message:
        with beating():
            return self._app(message, context)


class _Backend(raybackend.RayBackend):
    def __init__(self, backend_config: BackendConfig, stalls: list[StalledError]) -> None:
        super().__init__(backend_config)
        self._stalls = stalls
        self._ending = False
        self._within_ray = 0
        self._changed = threading.Condition()

    def build(self, app_fn: Callable[[], ClientApp]) -> None:
        super().build(partial(_BeatingApp, app_fn))
        pool: Any = self.pool
        fetch = pool.fetch_result_and_return_actor_to_pool

        def fetch_unless_ending(future: Any) -> Any:
            watch = Watch()
            while not ray.wait([future], timeout=_LOOK_UP_SECONDS)[0]:
                self._require_running()
                watch.require_progress([future])
            return fetch(future)

        pool.fetch_result_and_return_actor_to_pool = fetch_unless_ending

    def process_message(self, message: Message, context: Context) -> tuple[Message, Context]:
        with self._changed:
            self._require_running()
            self._within_ray += 1
        try:
            return super().process_message(message, context)
        except StalledError as error:
            self._stalls.append(error)
            self._ending = True
            raise
        finally:
            with self._changed:
                self._within_ray -= 1
                self._changed.notify_all()

    def terminate(self) -> None:
        with self._changed:
            self._ending = True
            self._changed.wait_for(lambda: self._within_ray == 0)
        super().terminate()

    def _require_running(self) -> None:
        if self._ending:
            raise InterruptedError("The simulation is ending.")
