"""The grid that runs a simulation's sites in this process."""

import itertools
from collections.abc import Iterable, Iterator

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID

from fedprompt.common.wire.transport import BaseGrid, node_context
from fedprompt.simulation.runtime import progress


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
        progress.mark()
        return self.client(request, self._context_for(request))

    def _context_for(self, request: Message) -> Context:
        """Its state holds only a key for masking. A site keeps all else in its folder."""
        node = request.metadata.dst_node_id
        context = self.contexts.setdefault(node, node_context(node))
        context.node_config["partition-id"] = self.partitions[node]
        return context
