"""A virtual environment with our wheel and the packages of one container image, and no others."""

import os
import subprocess
import sys
import venv
from contextlib import contextmanager
from importlib import metadata

import psutil
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from studies import ROOT


def closure(requirements):
    """The installed distributions that pip would take for these requirements, by name."""
    seen, waiting = set(), [Requirement(line) for line in requirements]
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        for extra in ("", *requirement.extras):
            if (name, extra) not in seen:
                seen.add((name, extra))
                for needed in map(Requirement, metadata.requires(name) or ()):
                    if not needed.marker or needed.marker.evaluate({"extra": extra}):
                        waiting.append(needed)
    return {name: metadata.distribution(name) for name, _ in seen}


class ImageEnvironment:
    """The packages are links to the developer's own, since PyTorch takes several GB."""

    def __init__(self, target, wheel, folder):
        self.folder, self.bin = folder, folder / "venv/bin"
        listing = [sys.executable, ROOT / "deploy/requirements.py", target]
        self.packages = closure(subprocess.check_output(listing, text=True).splitlines())
        venv.create(folder / "venv", symlinks=True)
        [library] = folder.glob("venv/lib/*/site-packages")
        sources = {
            file.parts[0]: package.locate_file(file.parts[0])
            for package in self.packages.values()
            for file in package.files
            if file.parts[0] not in ("..", "__pycache__")
        }
        for name, source in sources.items():
            (library / name).symlink_to(source)
        self.variables = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        self.variables |= {"FEDPROMPT_HOME": str(folder / "home")}
        pip = [sys.executable, "-m", "pip", "--quiet", "--python", self.bin / "python"]
        install = [*pip, "install", "--no-deps", "--no-index", wheel]
        subprocess.run(install, env=self.variables, check=True)

    def run(self, *arguments, program="fedprompt"):
        """The output of a command that must succeed."""
        result = subprocess.run(
            [self.bin / program, *map(str, arguments)],
            cwd=self.folder,
            env=self.variables,
            capture_output=True,
            text=True,
            timeout=400,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    @contextmanager
    def running(self, *arguments):
        """A command that keeps running. pytest shows its output with a failure."""
        command = [self.bin / "fedprompt", *map(str, arguments)]
        process = psutil.Popen(command, cwd=self.folder, env=self.variables)
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()
                try:
                    process.wait(30)
                except psutil.TimeoutExpired:
                    process.kill()
