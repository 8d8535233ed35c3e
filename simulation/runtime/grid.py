"""Runs a ServerApp and its sites' ClientApp in this process, one message after another.

It stands in for Flower's engine where whole runs go side by side, and so uses internal names too.
"""

import itertools
from collections.abc import Iterable
from typing import cast

from flwr.app import Context, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.supercore.task_identity import TaskIdentity

_SERVER = 1
_FIRST_NODE = 2


def run_apps(server: ServerApp, client: ClientApp, sites: int) -> None:
    give_messages_an_identity()
    server(cast(Grid, _Grid(client, sites)), context(_SERVER, 0))


def give_messages_an_identity() -> None:
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = _SERVER


def context(node: int, partition: int) -> Context:
    return Context(1, node, {"partition-id": partition}, RecordDict(), {})


class _Grid:
    """As much of Flower's grid as a simulation's `Exchange` uses."""

    def __init__(self, client: ClientApp, sites: int) -> None:
        self._client, self._sites = client, sites
        self._waiting: dict[str, Message] = {}
        self._ids = map(str, itertools.count())

    def get_node_ids(self) -> Iterable[int]:
        return range(_FIRST_NODE, _FIRST_NODE + self._sites)

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        pushed = dict(zip(self._ids, messages, strict=False))
        self._waiting |= pushed
        return list(pushed)

    def pull_messages(self, ids: Iterable[str]) -> list[Message]:
        return [self._answer(each) for each in ids]

    def _answer(self, message_id: str) -> Message:
        message = self._waiting.pop(message_id)
        message.metadata.__dict__["_message_id"] = message_id
        node = message.metadata.dst_node_id
        return self._client(message, context(node, node - _FIRST_NODE))
