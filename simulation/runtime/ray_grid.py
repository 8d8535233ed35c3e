"""The grid that runs a simulation's sites on Ray."""

import math
import tempfile
import time
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from flwr.app import Context, Error, Message
from flwr.clientapp import ClientApp
from flwr.common.constant import ErrorCode

from fedprompt.client.app import client_app
from fedprompt.common.errors import RunError, StalledError, first_line
from fedprompt.simulation.runtime import mirror, progress
from fedprompt.simulation.runtime.grid import SimulationGrid
from fedprompt.simulation.runtime.workers import Ended, Loss, Losses, Worker, WorkerPool
from fedprompt.simulation.sites import SimulatedSites, state_folder

# How long `pull_messages` keeps the workers busy before its caller gets to show progress.
_PULL_SECONDS = 0.5
# A call to a worker costs as much as a small site's training, so quick requests go in batches.
_BATCH_SECONDS = 0.2
_LARGEST_BATCH = 64

_Request = tuple[Message, Context]


class _Answers(NamedTuple):
    replies: list[_Request]
    seconds: float
    # From another node, what has changed in each site's folder.
    changes: dict[str, mirror.Files]


class RayGrid(SimulationGrid):
    """It takes the place of Flower's own delivery to Ray's actors.

    That searches all messages for each node, claims a whole cluster, and waits for ever for a
    worker. Only a pool with workers on other nodes needs `sites`.
    """

    def __init__(
        self, client: ClientApp, count: int, pool: WorkerPool, sites: SimulatedSites | None = None
    ) -> None:
        super().__init__(client, count)
        self._pool, self._sites = pool, sites
        self._losses = Losses()
        self._batch_size = 1
        # The workers on other nodes that have the run's own files.
        self._briefed: set[Worker] = set()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        self._batch_size = 1  # The last kind of request says nothing about this one.
        return super().push_messages(messages)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        until = time.monotonic() + _PULL_SECONDS
        self._start_batches()
        while (self.waiting or self._pool.at_work()) and time.monotonic() < until:
            ended = self._pool.wait(_PULL_SECONDS)
            replies = [reply for each in ended for reply in self._replies(each)]
            self._start_batches()
            yield from replies

    def _start_batches(self) -> None:
        for worker in self._pool.idle():
            if not self.waiting:
                return
            size = min(self._batch_size, math.ceil(len(self.waiting) / len(self._pool)))
            batch, self.waiting = self.waiting[:size], self.waiting[size:]
            requests = [(request, self._context_for(request)) for request in batch]
            job = partial(_answer, self.client, requests)
            if worker.is_remote and (sites := self._sites):
                names = (sites.name_of(context) for _, context in requests)
                states = {name: mirror.read(state_folder(sites.run, name)) for name in names}
                files = {} if worker in self._briefed else sites.run_files()
                self._briefed.add(worker)
                job = partial(_answer_elsewhere, sites, files, states, requests)
            self._pool.start(worker, job, batch)

    def _replies(self, ended: Ended) -> list[Message]:
        batch: list[Message] = ended.work
        if ended.problem:  # Our ClientApp never raises, so this came before or after it.
            raise RunError(f"A worker has failed: {first_line(ended.problem)}.")
        if ended.loss:
            return self._repeat(batch, ended.loss)
        answers: _Answers = ended.result
        for site, files in answers.changes.items():
            assert self._sites
            mirror.write(state_folder(self._sites.run, site), files, durable=True)
        for request, (_, context) in zip(batch, answers.replies, strict=True):
            self.contexts[request.metadata.dst_node_id] = context
        fitting = int(_BATCH_SECONDS * len(batch) / max(answers.seconds, 1e-6))
        self._batch_size = max(1, min(fitting, 4 * len(batch), _LARGEST_BATCH))
        return [reply for reply, _ in answers.replies]

    def _repeat(self, batch: list[Message], loss: Loss) -> list[Message]:
        """A site gives a repeated request the same answer, so the model stays the same."""
        spent = [r for r in batch if self._losses.is_last(r.metadata.message_id, loss)]
        if spent and loss is Loss.HUNG:
            raise StalledError(
                "Two workers have hung on the same site's work. Look for a disk that does not "
                "answer, a faulty GPU, or an endless loop in an added method."
            )
        if spent:
            return [Message(Error(ErrorCode.UNKNOWN), reply_to=request) for request in batch]
        self.waiting, self._batch_size = batch + self.waiting, 1
        return []


def _answer(app: ClientApp, requests: list[_Request]) -> _Answers:
    start, replies = time.perf_counter(), []
    for message, context in requests:
        replies.append((app(message, context), context))
        progress.mark()
    return _Answers(replies, time.perf_counter() - start, {})


def _answer_elsewhere(
    sites: SimulatedSites,
    run_files: mirror.Files,
    states: dict[str, mirror.Files],
    requests: list[_Request],
) -> _Answers:
    with tempfile.TemporaryDirectory(prefix="fedprompt-") as scratch:
        copy = Path(scratch)
        mirror.write(copy, run_files, durable=False)
        if run_files:
            sites.load_from(copy)
        for site, files in states.items():
            mirror.write(state_folder(copy, site), files, durable=False)
        answers = _answer(client_app(partial(sites, states=copy)), requests)
        changes = {s: mirror.changes(state_folder(copy, s), files) for s, files in states.items()}
    return answers._replace(changes=changes)
