"""A compose file under a project name of its own, so that no volume of the user's is touched."""

import json
import os
import re
import secrets
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from engines import Engine
from programs import ROOT, expect, run, say, wait_for

# What the compose files read from the shell. The rehearsal sets its own.
_THE_USERS = re.compile(r"(FEDPROMPT|COMPOSE)_.*|.*_PROXY|HF_TOKEN|POLICY|OPTIONS", re.IGNORECASE)
_GRACE_SECONDS = 30


@dataclass(frozen=True)
class Project:
    engine: Engine
    name: str
    files: tuple[Path, ...]
    variables: Mapping[str, str]

    def compose(self, *arguments: object) -> str:
        inherited = {
            key: value for key, value in os.environ.items() if not _THE_USERS.fullmatch(key)
        }
        options = [f"--project-name={self.name}", f"--env-file={os.devnull}"]
        options += [f"--file={file}" for file in self.files]
        environment = {**inherited, **self.engine.environment, **self.variables}
        return run(*self.engine.compose, *options, *arguments, environment=environment)

    def container(self, service: str) -> str:
        return f"{self.name}-{service}-1"

    def inspect(self, service: str) -> dict[str, Any]:
        return self.engine.inspect(self.container(service))

    def execute(self, service: str, *command: object) -> str:
        return self.compose("exec", "-T", service, *command)

    def await_health(self, *services: str) -> None:
        for service in services:
            container = self.container(service)
            wait_for(f"{service} to be healthy", partial(self.engine.is_healthy, container))

    def stop_cleanly(self) -> None:
        running = self.compose("ps", "--services", "--status=running").split()
        began = time.monotonic()
        self.compose("stop")
        seconds = time.monotonic() - began
        codes = {service: self.inspect(service)["State"]["ExitCode"] for service in running}
        expect(set(codes.values()) == {0}, f"`compose stop` left these exit codes: {codes}")
        expect(seconds < _GRACE_SECONDS, f"`compose stop` took {seconds:.0f} s.")
        say(f"Stopped in {seconds:.1f} s, with exit code 0: {', '.join(running)}.")


@contextmanager
def project(
    engine: Engine,
    file: str,
    changes: Mapping[str, Any],
    variables: Mapping[str, str],
    scratch: Path,
) -> Iterator[Project]:
    """`changes` go over the file's services. Shows the logs of a failure, and removes it all."""
    name = f"fedprompt-rehearsal-{secrets.token_hex(3)}"
    overlay = scratch / f"{name}.json"
    overlay.write_text(json.dumps({"services": changes}))
    made = Project(engine, name, (ROOT / file, overlay), variables)
    try:
        yield made
    except Exception:
        print(made.compose("logs", "--no-color", "--tail=20"))
        raise
    finally:
        made.compose("down", "--volumes", "--remove-orphans")
