"""Ray's workers. One that dies, hangs or loses its node is replaced, and new nodes are used."""

import logging
import math
import time
from collections import Counter
from collections.abc import Generator, Hashable
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple, cast

import ray
from flwr.simulation.ray_transport.ray_actor import ClientAppActor
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from fedprompt.client.model import store
from fedprompt.common import own_process
from fedprompt.common.errors import StalledError, first_line
from fedprompt.common.observer import Observer
from fedprompt.simulation.runtime import heartbeat, nodes, progress
from fedprompt.simulation.runtime.nodes import Growth, Job
from fedprompt.simulation.runtime.resources import Resources

# What looked like a busy hang may be one long operation, so from then on workers get more time.
_MORE_PATIENCE = 6


class Loss(Enum):
    """Why a job has no result."""

    NODE_LEFT = auto()
    DIED = auto()
    HUNG = auto()


_MOST_LOSSES = {Loss.NODE_LEFT: math.inf, Loss.DIED: 3, Loss.HUNG: 2}


class Ended(NamedTuple):
    work: Any
    result: Any = None
    # With a loss, the job is worth another try. With a problem, it has raised that itself.
    loss: Loss | None = None
    problem: BaseException | None = None


class Losses(Counter[tuple[Hashable, Loss]]):
    def is_last(self, work: Hashable, loss: Loss) -> bool:
        """Counts one, and tells whether the work itself seems to be the cause."""
        self[work, loss] += 1
        return self[work, loss] >= _MOST_LOSSES[loss]


def _run(actor: object, job: Job) -> Any:
    own_process.claim()
    with heartbeat.sending_heartbeats():
        return job()


@dataclass(eq=False)
class Worker:
    actor: Any
    node: str
    is_remote: bool
    # What it must do before it takes work.
    setup: Generator[Job, Any, None] | None
    task: Any = None
    work: Any = None
    detector: heartbeat.StallDetector = field(default_factory=heartbeat.StallDetector)


@dataclass
class _Node:
    name: str
    # How many workers it gets. Until the first has found the node fit, that is the only one.
    room: int = 1
    is_checked: bool = False


class WorkerPool:
    """Use it within `ray_for`. It has no threads, so Ctrl-C simply ends it."""

    def __init__(self, resources: Resources, observer: Observer, growth: Growth | None) -> None:
        """Without `growth` there is one node, this machine, with the workers of `resources`."""
        self._resources, self._observer, self._growth = resources, observer, growth
        self._most = growth.most_workers if growth else resources.workers
        self._own_node = ray.get_runtime_context().get_node_id()
        self._nodes: dict[str, _Node] = {}
        self._workers: list[Worker] = []
        self._failed_starts = Losses()
        self._refusal = ""
        self._patience = 1
        self._unserved_seconds = 0.0
        self._has_surveyed = False
        self._survey()
        self._checked = time.monotonic()

    def __len__(self) -> int:
        return len(self._workers)

    def idle(self) -> list[Worker]:
        return [worker for worker in self._workers if worker.task is None]

    def at_work(self) -> list[Any]:
        return [worker.work for worker in self._workers if worker.work is not None]

    def start(self, worker: Worker, job: Job, work: Any) -> None:
        """`work` says what the job is for, and comes back from `wait`."""
        worker.task, worker.work = worker.actor.__ray_call__.remote(_run, job), work
        worker.detector = heartbeat.StallDetector()

    def wait(self, seconds: float) -> list[Ended]:
        """Returns when a worker is done, or after `seconds`. Call it while any work is left."""
        busy = {worker.task: worker for worker in self._workers if worker.task is not None}
        if not busy:
            time.sleep(seconds)
        done = ray.wait(list(busy), timeout=seconds)[0] if busy else []
        try:
            ended = [self._finish(busy[task]) for task in done]
            if time.monotonic() - self._checked >= heartbeat.BEAT_SECONDS:
                ended += self._survey() + self._end_hung_workers()
                self._require_a_worker()
                self._checked = time.monotonic()
        except RayError as error:
            raise StalledError(f"Ray's head does not answer: {first_line(error)}.") from error
        return [each for each in ended if each.work is not None]

    def _finish(self, worker: Worker) -> Ended:
        task, work, worker.task = worker.task, worker.work, None
        try:
            result = ray.get(task)
        except RayTaskError as error:
            logging.getLogger("flwr").exception("A worker's job has failed")
            worker.work = None
            if worker.setup:
                self._refuse(worker, nodes.explain(error))
            return Ended(work, problem=error.cause)
        except RayError:
            logging.getLogger("flwr").exception("A worker has died")
            if worker.node not in {node["NodeID"] for node in nodes.alive()}:
                return self._drop(worker, Loss.NODE_LEFT)
            self._probe_idle_workers(worker)
            return self._drop(worker, Loss.DIED, "has died")
        worker.work = None
        if worker.setup:
            self._go_on_with_setup(worker, result)
        return Ended(work, result)

    def _probe_idle_workers(self, dead: Worker) -> None:
        """Ray lists a lost node as alive for a while, and each worker there would lose the job."""
        for worker in self.idle():
            if worker.node == dead.node and worker is not dead:
                self.start(worker, progress.mark, None)

    def _go_on_with_setup(self, worker: Worker, result: Any) -> None:
        assert worker.setup
        if job := _next(worker.setup, result):
            self.start(worker, job, None)
        else:
            worker.setup = None

    def _drop(self, worker: Worker, loss: Loss, what: str = "") -> Ended:
        """Ends one of this pool's own actors. The next survey starts another."""
        self._workers.remove(worker)
        ray.kill(worker.actor)
        node = self._nodes[worker.node]
        if worker.setup and self._failed_starts.is_last(worker.node, loss):
            node.room = 0
            self._refusal = f"The workers on {node.name} do not start: the latest {what}."
            self._observer.note(self._refusal)
        elif worker.work is not None and what:
            self._observer.note(f"A worker on {node.name} {what}. It is replaced.")
        return Ended(worker.work, loss=loss)

    def _refuse(self, worker: Worker, why: str) -> None:
        self._drop(worker, Loss.NODE_LEFT)
        node = self._nodes[worker.node]
        node.room, self._refusal = 0, f"The Ray node {node.name} is not used. {why}"
        self._observer.note(self._refusal)

    def _survey(self) -> list[Ended]:
        """Drops the workers of nodes that have left, and starts workers where there is room."""
        alive = {node["NodeID"]: node for node in nodes.alive()}
        ended = [self._drop(w, Loss.NODE_LEFT) for w in [*self._workers] if w.node not in alive]
        for key in self._nodes.keys() - alive.keys():
            name = self._nodes.pop(key).name
            self._observer.note(f"The Ray node {name} has left. The run goes on without it.")
        if len(self._workers) < self._most:
            free = available_resources_per_node()
            for key in sorted(alive, key=lambda key: key != self._own_node):
                self._fill(alive[key], free.get(key, {}))
        self._has_surveyed = True
        return ended

    def _fill(self, listed: dict[str, Any], free: dict[str, float]) -> None:
        key, resources = listed["NodeID"], self._resources
        first = _Node(nodes.name(listed), 1 if self._growth else self._most, not self._growth)
        node = self._nodes.setdefault(key, first)
        own = [worker for worker in self._workers if worker.node == key]
        node.room = min(node.room, self._places(listed["Resources"]))
        wanted = node.room - len(own)
        if self._growth:  # Other jobs may hold cores, and what is free is reported late.
            wanted = min(wanted, self._places(free) - sum(bool(w.setup) for w in own))
        for _ in range(min(wanted, self._most - len(self._workers))):
            actor = cast(Any, ClientAppActor).options(
                num_cpus=resources.threads,
                num_gpus=resources.gpu_share,
                scheduling_strategy=NodeAffinitySchedulingStrategy(key, soft=False),
            )
            is_remote = key != self._own_node
            setup = self._setup(node, is_remote, is_new=self._has_surveyed and node is first)
            self._workers.append(worker := Worker(actor.remote(), key, is_remote, setup))
            self._go_on_with_setup(worker, None)

    def _places(self, held: dict[str, float]) -> int:
        share = self._resources.gpu_share
        on_gpus = int(held.get("GPU", 0)) * int(1 / share) if share else math.inf
        if share and held.get("GPU", 0) % 1 >= share:
            on_gpus += 1
        return int(min(held.get("CPU", 0) // self._resources.threads, on_gpus))

    def _setup(self, node: _Node, is_remote: bool, is_new: bool) -> Generator[Job, Any, None]:
        yield partial(nodes.choose_home, store.home(), is_remote)
        if self._growth and not node.is_checked:
            node.room = yield from self._growth.prepare(node.name, is_remote, self._observer)
            node.is_checked = True
            if is_new:
                self._observer.note(f"The Ray node {node.name} has joined.")

    def _end_hung_workers(self) -> list[Ended]:
        ended, limit = [], heartbeat.PATIENCE_SECONDS
        busy_limit = heartbeat.BUSY_SECONDS * self._patience
        for worker in [worker for worker in self._workers if worker.task is not None]:
            worker.detector.hear(heartbeat.latest_beat(worker.task))
            if worker.detector.idle_seconds >= limit:
                ended.append(self._drop(worker, Loss.HUNG, f"has done nothing for {limit} s"))
            elif worker.detector.busy_seconds >= busy_limit and not worker.setup:
                what = f"has computed for {busy_limit} s without progress"
                ended.append(self._drop(worker, Loss.HUNG, what))
                self._patience = _MORE_PATIENCE
        return ended

    def _require_a_worker(self) -> None:
        self._unserved_seconds += heartbeat.BEAT_SECONDS
        if self._workers:
            self._unserved_seconds = 0
        elif self._refusal and not any(node.room for node in self._nodes.values()):
            raise StalledError(self._refusal)
        elif self._unserved_seconds >= heartbeat.PATIENCE_SECONDS:
            raise StalledError(
                f"There has been no worker for {heartbeat.PATIENCE_SECONDS} s: the cluster's nodes "
                f"have left, or other jobs hold their cores or GPUs. {self._refusal}".strip()
            )


def _next(steps: Generator[Job, Any, None], result: Any) -> Job | None:
    try:
        return steps.send(result)
    except StopIteration:
        return None
