"""`fedprompt server`: keeps the working process alive, and serves the metrics."""

import socket
import threading
import time
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from pathlib import Path

from fedprompt.common.errors import InputError, RunError, first_line
from fedprompt.common.files.storage import holding
from fedprompt.common.observer import Observer
from fedprompt.common.wire import kits
from fedprompt.common.wire.kits import ServerKit
from fedprompt.server.deployment.child import Child, Heartbeat
from fedprompt.server.deployment.control_files import ControlFiles
from fedprompt.server.monitoring.collector import DEFAULT_PORT, serving_metrics

_RUNNER = "fedprompt.server.deployment.runner:main"
_TICK_SECONDS = 0.5
# How long the working process may send no heartbeat, while it starts and afterwards.
_START_SECONDS, _SILENT_SECONDS = 180, 15
_CERTIFICATE_WARNING_DAYS = 60
# A study is given up if its process dies this often in one round, for lack of memory say.
_MAX_ATTEMPTS = 10
_HUNG = "has stopped responding"


class Coordinator:
    def __init__(
        self,
        kit: ServerKit,
        runs: Path,
        listen: str | None,
        observer: Observer,
        metrics_port: int | None = None,
        metrics_listen: str | None = None,
    ) -> None:
        """A `metrics_port` of 0 serves no metrics."""
        self.kit, self.control, self.observer = kit, ControlFiles(runs.resolve()), observer
        self.listen = listen or _default_interface(kit)
        self.metrics_port, self.metrics_listen = metrics_port, metrics_listen
        self._has_listened = False
        self._deaths: list[tuple[str, int]] = []

    def serve(self, stop: threading.Event) -> None:
        """Starts the working process, and again whenever it ends or hangs, until `stop` is set."""
        self._check_certificate()
        self.kit.sites()  # Raises if a key cannot be read.
        with ExitStack() as stack:
            if_taken = f"Another coordinator is using {self.control.runs}."
            stack.enter_context(holding(self.control.lock, if_taken))
            self._check_port()
            self.control.open(self.kit)
            self._serve_metrics(stack)
            arguments = (self.control.runs, self.kit.path, kits.address(self.listen, self.kit.port))
            while not stop.is_set():
                runner = Child(_RUNNER, arguments, self.control.log)
                try:
                    heartbeat, outcome = self._watch(runner, stop)
                finally:
                    runner.kill()
                    self.control.forget_sites()
                if not stop.wait(_TICK_SECONDS):
                    self._log(f"The working process {outcome}. Starting it again.")
                    if heartbeat and heartbeat.study:
                        self._count_death(heartbeat.study, has_hung=outcome == _HUNG)

    def _watch(self, runner: Child, stop: threading.Event) -> tuple[Heartbeat | None, str]:
        """Returns its last heartbeat and what became of it, once it has ended or hangs.

        Ticks are counted, and not seconds, since this process may be suspended too.
        """
        heartbeat, silent = None, 0.0
        try:
            while not stop.is_set() and silent < (_SILENT_SECONDS if heartbeat else _START_SECONDS):
                message = runner.receive(_TICK_SECONDS)
                if isinstance(message, Heartbeat):
                    heartbeat, silent, self._has_listened = message, 0, True
                elif message is None:
                    silent += _TICK_SECONDS
                else:
                    self._log(str(message))
        except EOFError:
            if not runner.has_failed():
                return heartbeat, "has been killed"
            outcome = f"has failed: {runner.last_log_line().rstrip('.')}. See {runner.log}"
            if not self._has_listened:
                raise RunError(f"The working process {outcome}.") from None
            return heartbeat, outcome
        return heartbeat, _HUNG

    def _log(self, text: str) -> None:
        with suppress(OSError):  # The log may be on a full disk.
            self.observer.note(text)

    def _count_death(self, study: str, has_hung: bool) -> None:
        with suppress(InputError, OSError):
            death = (study, len(self.control.folder(study).rounds()))
            self._deaths = [death] * (self._deaths.count(death) + 1)
            if len(self._deaths) >= _MAX_ATTEMPTS and study in self.control.queue():
                fate = "hanging" if has_hung else "being killed"
                self._deaths, error = [], f"The study's process keeps {fate}."
                self.control.report(study, state="failed", error=error)
                self.control.dequeue(study)
                self.observer.note(f"The study {study} has failed. {error}")

    def _serve_metrics(self, stack: ExitStack) -> None:
        """Studies do not need them, so a port that is taken is worth a note and no more."""
        port = DEFAULT_PORT if self.metrics_port is None else self.metrics_port
        if port == self.kit.port:
            self.observer.note(f"Serving no metrics: port {port} is the one for sites.")
        elif port:
            try:
                stack.enter_context(
                    serving_metrics(self.control.runs, self.metrics_listen, port, self.observer)
                )
            except InputError as error:
                self.observer.note(f"{error} Going on without metrics.")

    def _check_certificate(self) -> None:
        expiry = kits.read_certificate(self.kit.certificate).not_valid_after_utc
        advice = f"Run: fedprompt renew --kit {self.kit.path}"
        if expiry < datetime.now(UTC):
            raise InputError(f"The coordinator's certificate expired on {expiry:%F}. {advice}")
        if (expiry - datetime.now(UTC)).days < _CERTIFICATE_WARNING_DAYS:
            self.observer.note(f"The coordinator's certificate expires on {expiry:%F}. {advice}")

    def _check_port(self) -> None:
        """gRPC would share the port with another server, and each would get some of the sites."""
        family = socket.AF_INET6 if ":" in self.listen else socket.AF_INET
        for tries_left in reversed(range(15)):  # A killed coordinator's child needs a moment.
            try:
                socket.create_server((self.listen, self.kit.port), family=family).close()
                return
            except OSError as error:
                if not tries_left:
                    place = kits.address(self.listen, self.kit.port)
                    raise InputError(f"Cannot listen on {place}: {first_line(error)}.") from error
                time.sleep(0.2)


def _default_interface(kit: ServerKit) -> str:
    """Every interface, unless the kit was made for this machine alone."""
    addresses = [
        kits.ip_address("127.0.0.1" if host == "localhost" else host) for host in kit.hosts
    ]
    if all(address and address.is_loopback for address in addresses):
        return str(addresses[0])
    return "::" if any(address and address.version == 6 for address in addresses) else "0.0.0.0"
