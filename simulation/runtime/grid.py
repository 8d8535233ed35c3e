"""The grids of a simulation: one that runs the sites in this process, and one on Ray."""

import itertools
import logging
import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import ray
from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.simulation.ray_transport.ray_actor import BasicActorPool, ClientAppActor
from ray.exceptions import RayError

from fedprompt.common.wire.transport import BaseGrid, node_context
from fedprompt.simulation.runtime.heartbeat import StallDetector, sending_heartbeats
from fedprompt.simulation.runtime.resources import Resources

# How long `pull_messages` keeps the workers busy before its caller gets to show progress.
_PULL_SECONDS = 0.5


class SimulationGrid(BaseGrid):
    """Runs the sites in this process, one after another."""

    def __init__(self, client: ClientApp, sites: int) -> None:
        super().__init__()
        self.client = client
        # For each node, the number of its site.
        self.partitions = {SUPERLINK_NODE_ID + 1 + number: number for number in range(sites)}
        self.waiting: list[Message] = []
        self.contexts: dict[int, Context] = {}
        self._ids = map(str, itertools.count())

    def get_node_ids(self) -> Iterable[int]:
        return self.partitions

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = list(messages)
        for message in pushed:
            message.metadata.__dict__["_message_id"] = next(self._ids)
        self.waiting += pushed
        return [message.metadata.message_id for message in pushed]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        """The replies to all that was pushed. Each is made when the one before has been taken."""
        requests, self.waiting = self.waiting, []
        return map(self.answer, requests)

    def answer(self, request: Message) -> Message:
        return self.client(request, self._context_for(request))

    def _context_for(self, request: Message) -> Context:
        """Its state holds only a key for masking. A site keeps all else in its folder."""
        node = request.metadata.dst_node_id
        context = self.contexts.setdefault(node, node_context(node))
        context.node_config["partition-id"] = self.partitions[node]
        return context


class RayGrid(SimulationGrid):
    """Runs the sites on the Ray actors of Flower's simulation engine. Use it within `ray_for`.

    It takes the place of Flower's own delivery, which searches all messages for each node, claims a
    whole cluster, and waits for ever for a worker. It has no threads, so Ctrl-C simply ends it.
    """

    def __init__(self, client: ClientApp, sites: int, resources: Resources) -> None:
        super().__init__(client, sites)
        actor: Any = ClientAppActor
        claim = {"num_cpus": resources.threads, "num_gpus": resources.gpu_share}
        self._pool = BasicActorPool(actor, claim, {})
        self._pool.add_actors_to_pool(min(self._pool.actors_capacity, resources.workers))
        self._running: dict[Any, Message] = {}
        self._stalls = StallDetector()

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        until = time.monotonic() + _PULL_SECONDS
        self._start_tasks()
        while self._running and time.monotonic() < until:
            for task in ray.wait(list(self._running), timeout=_PULL_SECONDS)[0]:
                reply = self._fetch_reply(task)
                self._start_tasks()
                yield reply
            self._stalls.require_progress(self._running)

    def _start_tasks(self) -> None:
        app = partial(_answer_in_worker, self.client)
        while self.waiting and self._pool.is_actor_available():
            request = self.waiting.pop(0)
            job: Any = (lambda: app, request, "", self._context_for(request))
            task = self._pool.submit(lambda actor, *job: actor.run.remote(*job), job)
            self._running[task] = request

    def _fetch_reply(self, task: Any) -> Message:
        request = self._running.pop(task)
        try:
            reply, context = self._pool.fetch_result_and_return_actor_to_pool(task)
            self.contexts[request.metadata.dst_node_id] = context
            return reply
        except RayError:
            logging.getLogger("flwr").exception("A worker has failed")
            return Message(Error(ErrorCode.UNKNOWN), reply_to=request)


def _answer_in_worker(app: ClientApp, message: Message, context: Context) -> Message:
    with sending_heartbeats():
        return app(message, context)
