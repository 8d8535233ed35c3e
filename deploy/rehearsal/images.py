"""Builds the Dockerfile's targets, and shows that an edit of the source reuses the dependencies."""

import json
import os
import re
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import stand_ins
from programs import ROOT, expect, run, say, succeeds

TAG = "rehearsal"
TARGETS = ("server", "site", "site-cuda")

_BUILD_SECONDS = 7200
_INSTALLATION_TIMES = """
import json, pathlib, sysconfig
records = pathlib.Path(sysconfig.get_path("purelib")).glob("*.dist-info/RECORD")
print(json.dumps({path.parent.name.partition("-")[0]: path.stat().st_mtime for path in records}))
"""


def name(target: str) -> str:
    return f"fedprompt-{target}:{TAG}"


@dataclass(frozen=True)
class Bases:
    python: str
    prometheus: str

    @classmethod
    def real(cls) -> "Bases":
        dockerfile = (ROOT / "deploy/Dockerfile").read_text()
        compose = (ROOT / "docker-compose.yml").read_text()
        return cls(
            os.environ.get("PYTHON_IMAGE") or re.findall(r"ARG PYTHON_IMAGE=(\S+)", dockerfile)[0],
            re.findall(r"image: (\S+/prometheus:\S+)", compose)[0],
        )

    def can_be_had(self, engine: str) -> bool:
        return all(
            succeeds(engine, "image", "inspect", image)
            or succeeds(engine, "pull", image, seconds=900)
            for image in (self.python, self.prometheus)
        )


STAND_INS = Bases(stand_ins.PYTHON, stand_ins.PROMETHEUS)


@dataclass(frozen=True)
class Builder:
    engine: str
    bases: Bases

    def build_all(self) -> None:
        for target in TARGETS:
            if target == "site-cuda" and "cpu" in os.environ.get("TORCH_INDEX", ""):
                say("Leaving out site-cuda: TORCH_INDEX names builds for the CPU.")
                continue
            began = time.monotonic()
            self._build(target, name(target), ROOT)
            size = run(self.engine, "image", "inspect", "--format={{.Size}}", name(target))
            say(f"Built {target} in {time.monotonic() - began:.0f} s: {int(size) / 1e9:.2f} GB.")

    def check_an_edit(self, scratch: Path) -> None:
        source = _copy_of_the_context(scratch / "source")
        for file in ("cli/main.py", "pyproject.toml"):
            with (source / file).open("a") as text:
                text.write(f"# Edited at {time.time()}\n")
        for target in ("server", "site"):
            edited, began = f"{name(target)}-edited", time.monotonic()
            self._build(target, edited, source)
            seconds = time.monotonic() - began
            try:
                before, after = self._installed(name(target)), self._installed(edited)
            finally:
                run(self.engine, "rmi", edited)
            anew = sorted(package for package in after if after[package] != before.get(package))
            expect(anew == ["fedprompt"], f"An edit of the source installed {anew} in {target}.")
            say(f"Edited, {target} built in {seconds:.0f} s and kept {len(after) - 1} packages.")

    def _build(self, target: str, tag: str, source: Path) -> None:
        options = [f"--target={target}", f"--tag={tag}", f"--file={source}/deploy/Dockerfile"]
        options += [f"--build-arg=PYTHON_IMAGE={self.bases.python}"]
        if self.engine == "podman":
            options += ["--format=docker"]  # Its own format drops HEALTHCHECK.
        if self.bases == STAND_INS:
            options += stand_ins.BUILD_OPTIONS
        elif index := os.environ.get("TORCH_INDEX"):
            options += [f"--build-arg=TORCH_INDEX={index}"]
        run(self.engine, "build", *options, source, seconds=_BUILD_SECONDS)

    def _installed(self, image: str) -> dict[str, float]:
        options = ["--rm", "--network=none", "--entrypoint=python"]
        return dict(json.loads(run(self.engine, "run", *options, image, "-c", _INSTALLATION_TIMES)))


def remove(engine: str) -> None:
    for image in (*map(name, reversed(TARGETS)), stand_ins.PROMETHEUS, stand_ins.PYTHON):
        if succeeds(engine, "image", "inspect", image):
            run(engine, "rmi", image)
    shutil.rmtree(stand_ins.WHEELS, ignore_errors=True)


def _copy_of_the_context(folder: Path) -> Path:
    allowed = re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    for path in (*allowed, ".dockerignore", "deploy/Dockerfile"):
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (shutil.copytree if (ROOT / path).is_dir() else shutil.copy2)(ROOT / path, folder / path)
    return folder
