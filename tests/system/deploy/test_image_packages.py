"""Each party's commands, with only the packages of its container image."""

import csv
import io
import json
import socket
from urllib.request import ProxyHandler, build_opener

import numpy as np
import openpyxl
import pytest
from pydicom import uid

from commands import wait_until
from families import write_transformers
from fedprompt.common.wire.kits import LOOPBACK
from image_environment import ImageEnvironment
from packages import build_the_wheel
from pictures import CLASSES, COLOURS, picture
from ports import free_port
from scans import as_lossless_jpeg, dicom

IMAGES = 48
IMPORT_ALL = """
import importlib, pkgutil, sys
import fedprompt.api
for folder in sys.argv[1:]:
    package = importlib.import_module(f"fedprompt.{folder}")
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        print(importlib.import_module(module.name).__name__)
"""


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    return build_the_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="module")
def server(wheel, tmp_path_factory):
    return ImageEnvironment("server", wheel, tmp_path_factory.mktemp("server"))


@pytest.fixture(scope="module")
def site(wheel, tmp_path_factory):
    return ImageEnvironment("site", wheel, tmp_path_factory.mktemp("site"))


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """A workbook and compressed DICOM files, each kind of which has a reader of its own."""
    folder, random = tmp_path_factory.mktemp("export"), np.random.default_rng(0)
    book = openpyxl.Workbook()
    book.active.append(["image", "label"])
    for index in range(IMAGES):
        label = CLASSES[index % len(CLASSES)]
        file = dicom(np.array(picture(COLOURS[label], random)), "RGB")
        if index % 5:
            file.compress(uid.JPEGLSLossless if index % 2 else uid.JPEG2000Lossless)
        else:
            as_lossless_jpeg(file)
        file.save_as(folder / f"{index}.dcm", enforce_file_format=True)
        book.active.append([f"{index}.dcm", label])
    book.save(folder / "labels.xlsx")
    return folder / "labels.xlsx"


def wait_for(condition, *processes):
    wait_until(lambda: any(each.poll() is not None for each in processes) or condition())
    assert [each.poll() for each in processes] == [None] * len(processes)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0


@pytest.fixture(scope="module")
def study(server, site, table):
    """A private study that the site has approved. Its run folder, and the site's state folder."""
    port, kits, state = free_port(), server.folder / "kits", site.folder / "state"
    kit = kits / "server"
    server.run("provision", "--host", LOOPBACK, "--port", port, "--site=east", "--out", kits)
    (server.folder / "study.toml").write_text(
        f'name = "colours"\nclasses = {list(CLASSES)}\nrounds = 1\nmin_sites = 1\n'
        'backbone.model = "tiny"\nprivacy.epsilon = 8\nround_timeout = 120\n'
    )
    (site.folder / "policy.toml").write_text("approval = true")
    serving = ["--runs=runs", "--listen", LOOPBACK, "--metrics-port", free_port()]
    joining = ["--data", table, "--state", state, "--policy=policy.toml", "--backbone=tiny"]
    with (
        server.running("server", kit, *serving) as coordinator,
        site.running("site", kits / "east", *joining, "--set=compute.threads=1") as hospital,
    ):
        both = coordinator, hospital
        wait_for(lambda: listens(port) and (state / "site.json").exists(), *both)
        server.run("submit", "study.toml", "--kit", kit)
        asked = "approval: waiting for east"
        wait_for(lambda: asked in server.run("status", "--kit", kit), *both)
        wait_for(lambda: "colours: waiting" in site.run("studies", state), *both)
        [proposal] = json.loads(site.run("studies", state, "--json"))
        site.run("approve", state, proposal["code"])
        server.run("submit", "study.toml", "--kit", kit, "--wait")
        site.run("status", "--state", state)
    return server.folder / "runs/colours", state


def test_each_environment_lacks_what_its_image_lacks(server, site):
    code = "import importlib.util, sys; print(*filter(importlib.util.find_spec, sys.argv[1:]))"
    modules = ["flwr", "torch", "ray", "pydicom", "pytest", "sklearn", "openpyxl", "libjpeg"]
    assert server.run("-c", code, *modules, program="python").split() == modules[:1]
    assert site.run("-c", code, *modules, program="python").split() == modules[:4]


def test_every_module_of_a_party_imports(server, site):
    folders = ["cli", "common", "console", "server", "strategies"]
    found = server.run("-c", IMPORT_ALL, *folders, program="python").split()
    assert "fedprompt.server.report.page" in found
    found = site.run("-c", IMPORT_ALL, *folders, "client", "simulation", program="python").split()
    assert "fedprompt.client.onnx.export" in found


def test_a_site_prepares_its_data(site, table):
    small = "--set=partition.max_train_images=32"
    site.run("partition", "--demo", "--clients=2", "--out=sites", small)
    assert len(list(site.folder.glob("sites/site-*"))) == 2
    found = json.loads(site.run("check", table, "--json", "--sheet=sheet.png"))
    assert (found["images"], found["skipped"]) == (IMAGES, [])


def test_a_site_reads_ten_real_dicom_files(site, real_data):
    code = (
        "import pathlib, sys; from fedprompt.client.data.images.decoding import Files; "
        "print(len([Files(p.parent).open(p.name) for p in pathlib.Path(sys.argv[1]).iterdir()]))"
    )
    assert site.run("-c", code, real_data("formats") / "dicom", program="python").strip() == "10"


def test_a_site_carries_in_a_backbone_with_its_tokenizer(site, tmp_path):
    name = f"local-dir:{write_transformers('siglip', tmp_path / 'siglip')}"
    site.run("pull", name, "--export=backbone.zip")
    (tmp_path / "siglip").rename(tmp_path / "gone")
    site.run("pull", "--import=backbone.zip")
    assert name in site.run("backbones")


def test_the_coordinator_reports_on_its_study(server, study):
    run, _ = study
    assert list(json.loads((run / "summary.json").read_text())["sites"]) == ["east"]
    server.run("report", run, "--out=again.html")
    for page in (run / "report.html", server.folder / "again.html"):
        assert "In brief" in page.read_text()
    port = free_port()
    with server.running("monitor", run.parent, "--port", port) as monitor:
        wait_for(lambda: listens(port), monitor)
        with build_opener(ProxyHandler({})).open(f"http://{LOOPBACK}:{port}/metrics") as reply:
            assert b'fedprompt_rounds_total{study="colours"} 1' in reply.read()


def test_a_command_that_needs_a_site_s_packages_says_so(server, table):
    with pytest.raises(AssertionError, match="Error: This command needs the package"):
        server.run("check", table)


def test_the_coordinator_keeps_its_kits(server):
    server.run("provision", "--host", LOOPBACK, "--site=west", "--out=others")
    assert "renewed" in server.run("renew", "--kit=others/server")
    assert "revoked" in server.run("revoke", "west", "--kit=others/server")


def test_a_site_uses_the_model_and_files_its_record(site, table, study):
    _, state = study
    rows = list(csv.DictReader(io.StringIO(site.run("predict", state, table.parent))))
    assert len(rows) == IMAGES
    site.run("export", state, "--out=model.onnx")
    assert (site.folder / "model.onnx").stat().st_size
    site.run("repair", state)
    assert "is intact" in site.run("audit", state, "--out=record.html")
