"""Runs the services of docker-compose.yml without Docker, each in a network namespace."""

import os
import re
import shlex
import subprocess
import sys

import psutil
import yaml

from commands import FEDPROMPT, is_gone, wait_until
from network import Network
from studies import ROOT

SITES = ("site-1", "site-2", "site-3")


def read_services(file, **variables):
    def value(match):
        name, kind, word = match.groups()
        if kind == "+":
            return word if variables.get(name) else ""
        return variables.get(name) or word

    text, found = (ROOT / file).read_text(), True
    while found:  # From the inside out: a default may be another variable.
        text, found = re.subn(r"\$\{(\w+):([-?+])([^{}]*)\}", value, text)
    return yaml.safe_load(text)["services"]


def mounts(service):
    """(source, target, is_read_only)"""
    return [
        (*volume.split(":")[:2], volume.endswith(":ro"))
        if isinstance(volume, str)
        else (volume["source"], volume["target"], volume.get("read_only", False))
        for volume in service["volumes"]
    ]


def ours(services):
    """Prometheus and Grafana are others' images."""
    return {name: each for name, each in services.items() if each["image"].startswith("fedprompt")}


class Compose:
    """A volume is a folder. A service sees its own under a root of links, and no other."""

    def __init__(self, folder):
        self.folder = folder
        self.network = Network(["server", *SITES])
        services = read_services(
            "docker-compose.yml",
            FEDPROMPT_HOST=self.network.addresses["server"],
            FEDPROMPT_BACKBONE="tiny",
        )
        self.services = ours(services)
        self.processes = {}
        for name, service in self.services.items():
            for source, target, _ in mounts(service):
                link = folder / "roots" / name / target.lstrip("/")
                link.parent.mkdir(parents=True, exist_ok=True)
                link.symlink_to(ROOT / source if source.startswith(".") else self.volume(source))

    def volume(self, name):
        (self.folder / "volumes" / name).mkdir(parents=True, exist_ok=True)
        return self.folder / "volumes" / name

    def start(self, name, *more, patch=""):
        """`patch` is Python to run in the service's process before its command."""
        service, root = self.services[name], self.folder / "roots" / name

        def placed(word):
            return f"{root}{word}" if word.startswith("/") else word

        program = [FEDPROMPT]
        if patch:
            program = [
                sys.executable,
                "-c",
                f"from fedprompt.cli.main import main\n{patch}\nmain()",
            ]
        given = service.get("environment", {})
        environment = os.environ | {key: placed(value) for key, value in given.items() if value}
        command = [*program, *map(placed, shlex.split(service["command"])), *more]
        with self._log(name).open("w") as log:
            self.processes[name] = subprocess.Popen(
                [*self.network.on(service.get("network_mode", name)), *command],
                stdout=log,
                stderr=subprocess.STDOUT,
                env=environment,
                cwd=root,
            )
        return self.processes[name]

    def run(self, name, *more):
        assert self.start(name, *more).wait(400) == 0, self.logs()

    def kill(self, name):
        """`kill -9` of the service's first process alone. Its children must follow."""
        process = self.processes.pop(name)
        children = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        process.wait()
        wait_until(lambda: all(map(is_gone, children)), 20)

    def log(self, name):
        return self._log(name).read_text()

    def logs(self):
        return "\n".join(f"--- {log.name}\n{log.read_text()}" for log in self.folder.glob("*.log"))

    def close(self):
        for name, process in list(self.processes.items()):
            if process.poll() is None:
                self.kill(name)
        self.network.close()

    def _log(self, name):
        return self.folder / f"{name}.log"
