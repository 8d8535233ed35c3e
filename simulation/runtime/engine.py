"""Starts Ray for a simulation, or joins a cluster, quietly."""

import logging
import os
import signal
import site
import socket
import tempfile
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants, utils
from ray.exceptions import AuthenticationError

from fedprompt.client.model import store
from fedprompt.common.errors import InputError, RunError, first_line
from fedprompt.common.outside_calls import SWITCHES
from fedprompt.common.settings.study import Study
from fedprompt.simulation.runtime import cluster
from fedprompt.simulation.runtime.nodes import NodeRequirements
from fedprompt.simulation.runtime.resources import Machine, Resources, resources_for

# Ray puts sockets below its folder, and a socket's whole path must stay under about 100 bytes.
_LONGEST_SCRATCH_PARENT = 20
_OBJECT_STORE_BYTES = 2**29
_GIVE_TOKEN = (
    "set RAY_AUTH_MODE=token, and give the cluster's token in RAY_AUTH_TOKEN, RAY_AUTH_TOKEN_PATH "
    "or ~/.ray/auth_token"
)


@contextmanager
def ray_for(
    study: Study, sites: int, log: Path, needs: NodeRequirements | None = None
) -> Iterator[Resources]:
    """Starts Ray on loopback, or joins the study's cluster, whose nodes must meet the `needs`."""
    if ray.is_initialized():
        raise InputError("Ray is already running in this process, and a simulation starts its own.")
    with ExitStack() as stack:
        stack.enter_context(_logging_to(log))
        try:
            if study.compute.ray_address:
                yield _join(study, sites, needs or NodeRequirements())
            else:
                resources = resources_for(study, sites, [Machine.here(study.compute)])
                _start(Path(stack.enter_context(_scratch())), resources)
                yield resources
        except AuthenticationError as error:
            raise InputError(f"Ray's token is missing or wrong. For it, {_GIVE_TOKEN}.") from error
        except (RuntimeError, ConnectionError) as error:
            logging.getLogger("flwr").exception("The simulation failed")
            raise RunError(f"The simulation failed: {first_line(error)}. See {log}.") from error
        finally:
            with _signals_deferred():
                ray.shutdown()
                stack.close()


@contextmanager
def _signals_deferred() -> Iterator[None]:
    """Ray would leave processes and folders behind if it were interrupted starting or ending."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    heeded = [
        n for n in (signal.SIGINT, signal.SIGTERM) if is_main and callable(signal.getsignal(n))
    ]
    before = {n: signal.signal(n, lambda number, _: received.append(number)) for n in heeded}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def _init(**options: Any) -> None:
    """Leaves SIGTERM to the program. Ray would answer it with a dump of its C++ stack."""
    ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER = True
    install, utils.set_sigterm_handler = utils.set_sigterm_handler, lambda sigterm_handler: None
    try:
        with warnings.catch_warnings(action="ignore"):
            ray.init(log_to_driver=False, configure_logging=False, **options)
    finally:
        utils.set_sigterm_handler = install


def _scratch() -> tempfile.TemporaryDirectory[str]:
    parent = tempfile.gettempdir()
    parent = parent if len(parent) <= _LONGEST_SCRATCH_PARENT else "/tmp"
    return tempfile.TemporaryDirectory(prefix="fp-", dir=parent, ignore_cleanup_errors=True)


def _worker_environment() -> dict[str, str]:
    return SWITCHES | {
        "HF_HUB_OFFLINE": "1",
        "TOKENIZERS_PARALLELISM": "false",
    }


def _start(scratch: Path, resources: Resources) -> None:
    # Unless its home holds this file, Ray asks the cloud providers' metadata addresses where it is.
    (scratch / "ray_bootstrap_config.yaml").write_text("{}\n")
    inherited = _worker_environment() | {
        "FEDPROMPT_HOME": str(store.home()),
        "HOME": str(scratch),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "OMP_NUM_THREADS": str(resources.threads),
    }
    # Packages from `pip install --user` are found through HOME.
    if user_base := site.getuserbase():
        inherited["PYTHONUSERBASE"] = user_base
    ray_constants.ENABLE_RAY_CLUSTER = False
    with _signals_deferred(), _environment(inherited):
        try:
            _init(
                address="local",
                num_cpus=resources.workers * resources.threads,
                num_gpus=resources.gpus,
                object_store_memory=_OBJECT_STORE_BYTES,
                include_dashboard=False,
                _temp_dir=str(scratch),
            )
        except Exception as error:  # Its own deadline, met on a busy machine, raises just that.
            raise RuntimeError(f"Ray did not start: {first_line(error)}") from error


@contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    """Sets variables for the processes that Ray starts meanwhile."""
    before = dict(os.environ)
    os.environ.update(values)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def _join(study: Study, sites: int, needs: NodeRequirements) -> Resources:
    address = study.compute.ray_address or ""
    host = require_listening(address)
    ray_constants.ENABLE_RAY_CLUSTER = host not in ("127.0.0.1", "localhost")
    try:
        _init(address=address, runtime_env={"env_vars": _worker_environment()})
    except (RuntimeError, ConnectionError, ValueError) as error:
        # Ray reports a token that the cluster refuses as a failed connection.
        raise InputError(
            f"Cannot join the Ray cluster at {address}: {first_line(error)}. Run this on one of "
            "its nodes, with the same versions of Ray and Python. If it has a token, "
            f"{_GIVE_TOKEN}."
        ) from error
    return cluster.plan_resources(study, sites, needs)


def require_listening(address: str) -> str:
    """Returns the host. Ray itself would keep trying a dead address for many minutes."""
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
