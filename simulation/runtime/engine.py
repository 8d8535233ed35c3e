"""Runs a ServerApp and a ClientApp on Flower's Ray engine, quietly."""

import logging
import os
import site
import socket
import tempfile
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from queue import Queue
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from flwr.app import Message
from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce import vce_api
from flwr.serverapp import ServerApp
from flwr.simulation import run_simulation
from flwr.simulation.ray_transport import ray_actor
from flwr.supercore import telemetry
from flwr.supercore.date import now
from flwr.superlink.grid.inmemory_grid import InMemoryGrid
from ray._private import ray_constants

from fedprompt.client.model import store
from fedprompt.common.errors import InputError, RunError, first_line
from fedprompt.common.outside_calls import SWITCHES
from fedprompt.common.settings.study import Study
from fedprompt.simulation.runtime import cluster, ray_backend
from fedprompt.simulation.runtime.resources import Machine, Resources, resources_for

# Ray puts sockets below its folder, and a socket's whole path must stay under about 100 bytes.
_LONGEST_SCRATCH_PARENT = 20
_OBJECT_STORE_BYTES = 2**29
_DISPATCH_SECONDS = 0.02


@contextmanager
def ray_for(
    study: Study, sites: int, log: Path, shared: Sequence[Path] = ()
) -> Iterator[Resources]:
    """Starts Ray on loopback, or joins the study's cluster, whose nodes must see `shared`."""
    if ray.is_initialized():
        raise InputError("Ray is already running in this process, and a simulation starts its own.")
    # Read on import, which the calling program may have done before importing us.
    telemetry.FLWR_TELEMETRY_ENABLED = "0"
    with ExitStack() as stack:
        stack.enter_context(_logging_to(log))
        try:
            if study.compute.ray_address:
                yield _join(study, sites, shared)
            else:
                resources = resources_for(study, sites, [Machine.here(study.compute)])
                _start(Path(stack.enter_context(_scratch())), resources)
                yield resources
        except (RuntimeError, ConnectionError) as error:
            logging.getLogger("flwr").exception("The simulation failed")
            raise RunError(f"The simulation failed: {first_line(error)}. See {log}.") from error
        finally:
            ray.shutdown()


def run_apps(server: ServerApp, client: ClientApp, sites: int, resources: Resources) -> None:
    """To be called within `ray_for`."""
    claim: dict[str, Any] = {"num_cpus": resources.threads, "num_gpus": resources.gpu_share}
    fitting = ray_actor.pool_size_from_resources
    # Flower would take all of a cluster.
    limited = patch.object(
        ray_actor, "pool_size_from_resources", lambda c: min(fitting(c), resources.workers)
    )
    # Each worker is fed by a thread of this pool, whose default size is at most 32.
    fed = patch.object(
        vce_api, "ThreadPoolExecutor", partial(ThreadPoolExecutor, resources.workers)
    )
    with limited, fed, ray_backend.interruptible():
        run_simulation(server, client, sites, backend_config={"client_resources": claim})


@contextmanager
def linear_delivery() -> Iterator[None]:
    """Flower's own polling searches all messages for each node, which takes quadratic time."""
    pull = InMemoryGrid.pull_messages

    def pull_answered(grid: Any, message_ids: Iterable[str]) -> Iterable[Message]:
        answered, live = grid.state.message_ins_id_to_message_res_id, grid.state.message_ins_store
        return pull(grid, [each for each in message_ids if each in answered or each not in live])

    with (
        patch.object(vce_api, "add_messages_to_queue", _dispatch),
        patch.object(InMemoryGrid, "pull_messages", pull_answered),
    ):
        yield


def _dispatch(state: Any, queue: Queue[Message], nodes: object, stop: threading.Event) -> None:
    while not stop.wait(_DISPATCH_SECONDS if queue.empty() else 5 * _DISPATCH_SECONDS):
        with state.lock:
            for message in state.message_ins_store.values():
                if not message.metadata.delivered_at:
                    message.metadata.delivered_at = now().isoformat()
                    queue.put(message)


def _scratch() -> tempfile.TemporaryDirectory[str]:
    parent = tempfile.gettempdir()
    parent = parent if len(parent) <= _LONGEST_SCRATCH_PARENT else "/tmp"
    return tempfile.TemporaryDirectory(prefix="fp-", dir=parent, ignore_cleanup_errors=True)


def _worker_environment() -> dict[str, str]:
    return SWITCHES | {
        "FEDPROMPT_HOME": str(store.home()),
        "HF_HUB_OFFLINE": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }


def _start(scratch: Path, resources: Resources) -> None:
    # Unless its home holds this file, Ray asks the cloud providers' metadata addresses where it is.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    inherited = _worker_environment() | {
        "HOME": str(scratch),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "OMP_NUM_THREADS": str(resources.threads),
    }
    # Packages from `pip install --user` are found through HOME.
    if user_base := site.getuserbase():
        inherited["PYTHONUSERBASE"] = user_base
    ray_constants.ENABLE_RAY_CLUSTER = False
    with patch.dict(os.environ, inherited), warnings.catch_warnings(action="ignore"):
        try:
            ray.init(
                address="local",
                num_cpus=resources.workers * resources.threads,
                num_gpus=resources.gpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                log_to_driver=False,
                configure_logging=False,
                _temp_dir=str(scratch),
            )
        except Exception as error:  # Its own deadline, met on a busy machine, raises just that.
            raise RuntimeError(f"Ray did not start: {first_line(error)}") from error


def _join(study: Study, sites: int, shared: Sequence[Path]) -> Resources:
    address = study.compute.ray_address or ""
    host = require_listening(address)
    ray_constants.ENABLE_RAY_CLUSTER = host not in ("127.0.0.1", "localhost")
    try:
        with warnings.catch_warnings(action="ignore"):
            ray.init(
                address,
                runtime_env={"env_vars": _worker_environment()},
                log_to_driver=False,
                configure_logging=False,
            )
    except (RuntimeError, ConnectionError, ValueError) as error:
        raise InputError(
            f"Cannot join the Ray cluster at {address}: {first_line(error)}. Run this on one of "
            "its nodes, with the same versions of Ray and Python."
        ) from error
    return cluster.resources(study, sites, shared)


def require_listening(address: str) -> str:
    """Ray would keep trying for many minutes. Returns the host."""
    try:
        parts = urlsplit(f"//{address}")
        if not parts.hostname or not parts.port or parts.path:
            raise ValueError(address)
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()
    except ValueError as error:
        raise InputError(
            f"--ray-address takes HOST:PORT of a Ray head, not {address!r}."
        ) from error
    except OSError as error:
        raise InputError(f"No Ray cluster answers at {address}: {first_line(error)}.") from error
    return parts.hostname


@contextmanager
def _logging_to(path: Path) -> Iterator[None]:
    handler = logging.FileHandler(path, encoding="utf-8", errors="backslashreplace")
    handler.setLevel(logging.INFO)
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s"))
    loggers = [logging.getLogger(name) for name in ("flwr", "ray")]
    before = [(logger.handlers, logger.propagate) for logger in loggers]
    for logger in loggers:
        logger.handlers, logger.propagate = [handler], False
    try:
        yield
    finally:
        for logger, (handlers, propagate) in zip(loggers, before, strict=True):
            logger.handlers, logger.propagate = handlers, propagate
        handler.close()
