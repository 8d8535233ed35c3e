"""Docker, or Podman behind the socket that Compose needs."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from programs import require, run, succeeds, wait_for

# crun refuses hybrid cgroups, and Podman's own limits are above those of some sandboxes.
_WITHOUT_SYSTEMD = """\
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
"""


@dataclass(frozen=True)
class Engine:
    name: str
    compose: tuple[str, ...]
    socket: Path | None = None

    def run(self, *arguments: object, seconds: float = 600) -> str:
        return run(*self._client, *arguments, seconds=seconds)

    def inspect(self, container: str) -> dict[str, Any]:
        return dict(json.loads(self.run("container", "inspect", container))[0])

    def is_healthy(self, container: str) -> bool:
        if self.name == "podman":  # It leaves the checks to systemd's timers, if there are any.
            return succeeds(*self._client, "healthcheck", "run", container)
        return bool(self.inspect(container)["State"]["Health"]["Status"] == "healthy")

    def host_as_seen_from(self, container: str) -> str:
        if self.name == "docker":
            return "host-gateway"
        return self.run("exec", container, "getent", "hosts", "host.containers.internal").split()[0]

    @property
    def environment(self) -> dict[str, str]:
        return {"DOCKER_HOST": f"unix://{self.socket}"} if self.socket else {}

    @property
    def _client(self) -> list[str]:
        return [self.name, f"--url=unix://{self.socket}"] if self.socket else [self.name]


def installed() -> str:
    """A Docker client may be there without an engine."""
    if not shutil.which("podman") or (_has_plugin() and succeeds("docker", "info")):
        return "docker"
    return "podman"


def compose_command() -> tuple[str, ...]:
    if _has_plugin():
        return "docker", "compose"
    require("docker-compose")
    return ("docker-compose",)


@contextmanager
def started(name: str, scratch: Path, is_offline: bool) -> Iterator[Engine]:
    """Offline, Podman's bridges, firewall rules and ports get a network namespace of their own."""
    compose = compose_command()
    if name == "docker":
        yield Engine(name, compose)
        return
    socket = scratch / "podman.sock"
    command = ["podman", "system", "service", "--time=0", f"unix://{socket}"]
    if is_offline:
        require("unshare", "ip")
        command = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh", *command]
    # In a session of its own it outlasts Ctrl-C, for the clean-up.
    with (
        (scratch / "podman.log").open("wb") as log,
        subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True) as service,
    ):
        try:
            wait_for("Podman's service", socket.exists, 60)
            yield Engine(name, compose, socket)
        finally:
            service.terminate()
            try:
                service.wait(20)
            except subprocess.TimeoutExpired:
                service.kill()


def configure_podman(scratch: Path) -> None:
    if "CONTAINERS_CONF" not in os.environ and not Path("/run/systemd/system").is_dir():
        require("runc")
        (scratch / "containers.conf").write_text(_WITHOUT_SYSTEMD)
        os.environ["CONTAINERS_CONF"] = str(scratch / "containers.conf")


def _has_plugin() -> bool:
    return succeeds("docker", "compose", "version")
