"""Serves the metrics over HTTP. A scrape finds the runs, and reads those that have changed."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.metrics_core import Metric
from prometheus_client.registry import Collector

from fedprompt.common.errors import InputError, first_line
from fedprompt.common.observer import Observer
from fedprompt.common.wire.kits import LOOPBACK, address
from fedprompt.server.diagnostics.base import MetricSample
from fedprompt.server.history import MALFORMED, Accumulated, History
from fedprompt.server.monitoring.metrics import PREFIX, STATES, Activity, all_metrics, samples
from fedprompt.server.round_log import Follower, Record
from fedprompt.server.run_folder import RunFolder, find_runs

DEFAULT_PORT = 9192

_Value = tuple[str, dict[str, str], float]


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


class RunsCollector(Collector):
    def __init__(self, runs: Path, observer: Observer) -> None:
        self._runs, self._observer = runs.resolve(), observer
        self._cache: dict[Path, tuple[object, list[_Value]]] = {}
        # The rounds of the studies under way, so that each is parsed and added up once.
        self._rounds: dict[Path, tuple[Follower, list[Record], Accumulated]] = {}
        self._trouble: dict[Path, str] = {}
        self._one_scrape_at_a_time = threading.Lock()

    def collect(self) -> list[Metric]:
        families = {name: _family(name, text) for name, text in all_metrics().items()}
        with self._one_scrape_at_a_time:
            paths = list(find_runs(self._runs))
            self._cache = {path: self._cache[path] for path in paths if path in self._cache}
            self._rounds = {path: self._rounds[path] for path in paths if path in self._rounds}
            for path in paths:
                # Not the study's name, which the runs of a comparison share.
                place = "/".join(path.relative_to(self._runs).parts) or path.name
                study = {"study": _as_utf8(place)}
                for name, labels, value in self._values(path):
                    families[name].add_sample(PREFIX + name, study | labels, value)
        return [family for family in families.values() if family.samples]

    def _values(self, path: Path) -> list[_Value]:
        """One damaged run must not hide the others."""
        folder = RunFolder(path)
        try:
            activity = Activity.of(folder)
            version = activity, _file_versions(path)
            if path not in self._cache or self._cache[path][0] != version:
                unread = Follower(folder.round_log), list[Record](), Accumulated()
                follower, rounds, accumulated = self._rounds.pop(path, unread)
                kept, new = follower.news()
                rounds[kept:] = new
                accumulated = accumulated if kept else {}
                summary, failure = folder.summary(), folder.failure()
                history = History(folder.info(), rounds, summary, failure, accumulated=accumulated)
                if activity.state(history) == "running":
                    self._rounds[path] = follower, rounds, accumulated
                found = [*_states(activity.state(history)), *samples(history, activity)]
                self._cache[path] = version, _encode_samples(found)
        except (InputError, OSError, *MALFORMED) as error:
            if self._trouble.get(path) != (problem := first_line(error)):
                self._trouble[path] = problem
                self._observer.note(f"No metrics for {path}: {problem}.")
            return _encode_samples(_states("unreadable"))
        self._trouble.pop(path, None)
        return self._cache[path][1]


def _family(name: str, meaning: str) -> Metric:
    kind = "counter" if name.endswith("_total") else "gauge"
    return Metric(PREFIX + name.removesuffix("_total"), meaning, kind)


def _file_versions(path: Path) -> list[tuple[int, int, int]]:
    stats = (file.stat() for file in sorted(path.glob("*.json*")) if file.name[0] != ".")
    return [(stat.st_ino, stat.st_mtime_ns, stat.st_size) for stat in stats]


def _states(current: str) -> list[MetricSample]:
    return [("study_state", {"state": state}, state == current) for state in STATES]


def _encode_samples(found: list[MetricSample]) -> list[_Value]:
    return [
        (name, {key: _as_utf8(text) for key, text in labels.items()}, float(value))
        for name, labels, value in found
        if value is not None
    ]


def _as_utf8(name: str) -> str:
    """Labels must be UTF-8, and a folder's name need not be."""
    return name.encode(errors="backslashreplace").decode()
