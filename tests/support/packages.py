"""Our own wheel, and other packages' methods installed into a folder of their own."""

import shutil
import subprocess
import sys
from contextlib import contextmanager

import pytest

from fedprompt.common.methods import registry
from fedprompt.common.settings import loading, study
from studies import EXAMPLES, ROOT


def build_the_wheel(folder):
    ignored = shutil.ignore_patterns(".*", "build", "runs", "*.egg-info")
    source = shutil.copytree(ROOT, folder / "source", ignore=ignored)
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--wheel-dir"]
    subprocess.run([sys.executable, "-m", "pip", "wheel", *options, folder, source], check=True)
    return next(folder.glob("*.whl"))


def install_the_example(folder):
    source = shutil.copytree(EXAMPLES / "fedprox", folder / "source")  # pip builds in place.
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target"]
    command = [sys.executable, "-m", "pip", "install", *options, folder / "installed", source]
    subprocess.run(command, check=True)
    return folder / "installed"


@contextmanager
def with_packages(folder):
    """For this process, and those that it starts."""

    def forget():
        for cached in (
            registry._registered,
            study._sections_schema,
            loading.fields,
            loading._sections,
        ):
            cached.cache_clear()

    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(folder)
            patch.setenv("PYTHONPATH", str(folder))
            forget()
            yield
    finally:
        forget()
