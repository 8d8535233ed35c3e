"""Serves the metrics over HTTP."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prometheus_client import CollectorRegistry, start_http_server

from fedprompt.common.errors import InputError, first_line
from fedprompt.common.observer import Observer
from fedprompt.common.wire.kits import LOOPBACK, address
from fedprompt.server.monitoring.collector import RunsCollector

DEFAULT_PORT = 9192


@contextmanager
def serving_metrics(
    runs: Path, listen: str | None, port: int, observer: Observer
) -> Iterator[None]:
    """On loopback unless `listen` says otherwise: the endpoint has no password."""
    listen = listen or LOOPBACK
    if not runs.is_dir():
        raise InputError(f"{runs} is not a folder. Give the one that holds the run folders.")
    if not 0 < port < 2**16:
        raise InputError(f"The metrics port must be from 1 to 65535, not {port}.")
    registry = CollectorRegistry()
    registry.register(RunsCollector(runs, observer))
    place = address(listen, port)
    try:
        server, thread = start_http_server(port, listen, registry)
    except (OSError, UnicodeError) as error:
        raise InputError(f"Cannot serve metrics on {place}: {first_line(error)}.") from error
    try:
        observer.note(f"Serving metrics on http://{place}/metrics")
        yield
    finally:
        server.shutdown()
        server.server_close()
        thread.join()
