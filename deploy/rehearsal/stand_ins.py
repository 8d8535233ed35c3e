"""Base images for a machine that can pull none, made from the sources that apt and pip use."""

import os
import shutil
import sys
from pathlib import Path

from programs import ROOT, expect, require, run, say, succeeds

PYTHON = "fedprompt-stand-in-python:rehearsal"
PROMETHEUS = "fedprompt-stand-in-prometheus:rehearsal"
WHEELS = ROOT / "build/rehearsal-wheels"
BUILD_OPTIONS = ("--pull-never", "--network=none", f"--volume={WHEELS}:/wheels:ro")

_RELEASE, _PYTHON_VERSION = "bookworm", "3.11"
_NOBODY = 65534


def prepare(scratch: Path) -> None:
    expect(os.geteuid() == 0, "Only root can make and run stand-in images.")
    if not all(succeeds("podman", "image", "exists", image) for image in (PYTHON, PROMETHEUS)):
        _make_images(scratch)
    _download_wheels()


def _make_images(scratch: Path) -> None:
    require("debootstrap", "apt-get", "dpkg-deb", "tar")
    say(f"Making stand-in images from Debian {_RELEASE}.")
    mirrors = run("apt-get", "indextargets", "--format=$(REPO_URI)", "Label: Debian").split()
    expect(mirrors, "apt knows no mirror of Debian. Run: apt-get update")
    root = scratch / "root"
    packages = "--include=python3,python3-pip,python-is-python3"
    run("debootstrap", "--variant=minbase", packages, _RELEASE, root, mirrors[0], seconds=1800)
    # The machine's own release may not be the stand-in's.
    sources = [
        f"-oDir::Etc::SourceList={root}/etc/apt/sources.list",
        f"-oDir::Etc::SourceParts={root}/etc/apt/sources.list.d",
        f"-oDir::State={root}/var/lib/apt",
        f"-oDir::Cache={root}/var/cache/apt",
    ]
    run("apt-get", *sources, "update")
    run("apt-get", *sources, "download", "prometheus", folder=scratch)
    for folder in ("var/cache/apt", "var/lib/apt/lists"):
        shutil.rmtree(root / folder)

    (root / f"usr/lib/python{_PYTHON_VERSION}/EXTERNALLY-MANAGED").unlink()
    (root / "etc/pip.conf").write_text("[global]\nno-index = true\nfind-links = /wheels\n")
    _import(root, PYTHON, "ENV LANG=C.UTF-8")

    run("dpkg-deb", "--extract", next(scratch.glob("prometheus_*.deb")), scratch / "prometheus")
    shutil.copy(scratch / "prometheus/usr/bin/prometheus", root / "usr/bin")
    (root / "prometheus").mkdir()
    os.chown(root / "prometheus", _NOBODY, _NOBODY)
    _import(root, PROMETHEUS, "USER nobody", "WORKDIR /prometheus", 'ENTRYPOINT ["prometheus"]')


def _import(root: Path, image: str, *settings: str) -> None:
    archive = root.with_suffix(".tar")
    run("tar", "--create", f"--file={archive}", f"--directory={root}", ".")
    path = "ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
    run("podman", "import", *(f"--change={each}" for each in (path, *settings)), archive, image)


def _download_wheels() -> None:
    script, constraints = ROOT / "deploy/requirements.py", ROOT / "constraints.txt"
    # The server's packages are among the site's.
    lists = (run(sys.executable, script, name) for name in ("site", "build"))
    wanted = "\n".join(lists).splitlines()
    stamp, content = WHEELS / "wanted", "\n".join([*wanted, constraints.read_text()])
    if stamp.exists() and stamp.read_text() == content:
        return
    say(f"Downloading the wheels to {WHEELS}.")
    options = ["--only-binary=:all:", f"--python-version={_PYTHON_VERSION}", f"--dest={WHEELS}"]
    options += [f"--constraint={constraints}"]
    run(sys.executable, "-m", "pip", "download", *options, *wanted, seconds=3600)
    stamp.write_text(content)
