import json
import os
import re
import shutil
import subprocess

import pytest
from typer.main import get_command

from compose import SITES, mounts, ours, read_services
from fedprompt.cli.main import app
from studies import ROOT

SERVICES = read_services("docker-compose.yml")
HOSPITAL = {"KIT": "/kit", "DATA": "/images", "BACKBONE": "tiny"}
FEDERATION, GPU = "docker-compose.yml", "deploy/compose.gpu.yml"
SITE, SITE_GPU = "deploy/compose.site.yml", "deploy/compose.site-gpu.yml"

needs_compose = pytest.mark.skipif(
    not shutil.which("docker-compose"), reason="needs docker-compose on PATH"
)


def resolved(*files, **variables):
    """The services as Compose itself reads them."""
    command = ["docker-compose", f"--env-file={os.devnull}", *(f"--file={file}" for file in files)]
    environment = {"PATH": os.environ["PATH"]} | HOSPITAL | variables
    result = subprocess.run(
        [*command, "config", "--format=json"], cwd=ROOT, env=environment, capture_output=True
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


@needs_compose
@pytest.mark.parametrize(
    ("files", "targets"),
    [
        ([FEDERATION], ["server", "site"]),
        ([FEDERATION, GPU], ["server", "site-cuda"]),
        ([SITE], ["site"]),
        ([SITE, SITE_GPU], ["site-cuda"]),
    ],
)
def test_each_image_is_built_once_and_before_it_is_used(files, targets):
    services = ours(resolved(*files))
    builds = [service["build"] for service in services.values() if "build" in service]
    assert sorted(build["target"] for build in builds) == targets
    for build in builds:
        assert build["context"] == str(ROOT)
        assert f" AS {build['target']}\n" in (ROOT / build["dockerfile"]).read_text()

    def built_for(service):
        own = {f"fedprompt-{service['build']['target']}:latest"} if "build" in service else set()
        return own.union(*(built_for(services[name]) for name in service.get("depends_on", ())))

    for service in services.values():
        assert service["image"] in built_for(service)
        assert service["pull_policy"] == "never"


@needs_compose
@pytest.mark.parametrize(
    ("file", "overlay", "sites"), [(FEDERATION, GPU, SITES), (SITE, SITE_GPU, ["site"])]
)
def test_a_gpu_overlay_demands_cuda_and_changes_no_other_option(file, overlay, sites):
    variables = {"POLICY": "strict", "OPTIONS": "--set compute.threads=2", "FEDPROMPT_THREADS": "2"}
    plain, with_gpu = resolved(file, **variables), resolved(file, overlay, **variables)
    for site in sites:
        assert {"--linger", "compute.threads=2"} <= set(plain[site]["command"])
        assert with_gpu[site]["command"] == [
            *plain[site]["command"],
            "--set",
            "compute.device=cuda",
        ]


@needs_compose
@pytest.mark.parametrize("spelling", ["no_proxy", "NO_PROXY"])
def test_sites_get_the_token_and_the_proxy_but_reach_their_coordinator_directly(spelling):
    given = {"HF_TOKEN": "secret", "https_proxy": "http://proxy:1", "HTTPS_PROXY": "http://proxy:2"}
    variables = given | {spelling: ".ward", "FEDPROMPT_HOST": "study.example.org"}
    hospital = resolved(SITE, **variables)["site"]["environment"]
    assert hospital.items() >= (given | {spelling: ".ward"}).items()
    services = resolved(FEDERATION, **variables)
    for site in SITES:
        environment = services[site]["environment"]
        assert environment.items() >= given.items()
        assert (
            environment["no_proxy"] == environment["NO_PROXY"] == "server,study.example.org,.ward"
        )
    assert {name for name, each in services.items() if "secret" in json.dumps(each)} == set(SITES)


@needs_compose
def test_the_tests_read_the_commands_as_compose_does():
    for file in (FEDERATION, SITE):
        for name, service in ours(resolved(file)).items():
            assert read_services(file, **HOSPITAL)[name]["command"].split() == service["command"]


@pytest.mark.parametrize("file", [FEDERATION, GPU, SITE, SITE_GPU])
def test_fedprompt_knows_every_option(file):
    commands = get_command(app).commands
    for service in read_services(file, POLICY="strict", **HOSPITAL).values():
        if isinstance(service.get("command"), str):
            name, *arguments = service["command"].split()
            commands[name].make_context(name, arguments)


@pytest.mark.parametrize(("program", "code"), [("exit 3", 3), ("kill $PPID", 0)])
def test_the_studys_watcher_passes_on_a_failure_but_not_a_stop(tmp_path, program, code):
    (tmp_path / "fedprompt").write_text(f"#!/bin/sh\n[ $1 = submit ] && {program}\nexit 9")
    (tmp_path / "fedprompt").chmod(0o755)
    entrypoint = [word.replace("$$", "$") for word in SERVICES["study"]["entrypoint"]]
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert subprocess.run([*entrypoint, "submit"], env=environment, timeout=30).returncode == code


def test_a_hospital_mounts_only_its_own_and_only_the_fleet_port_leaves_the_machine():
    for site in SITES:
        assert all(source.endswith(site) for source, _, _ in mounts(SERVICES[site]))
    hospital = read_services("deploy/compose.site.yml", **HOSPITAL)["site"]
    for service in (hospital, *(SERVICES[site] for site in SITES)):
        assert [target for _, target, read_only in mounts(service) if not read_only] == ["/state"]
        assert service["restart"] == "unless-stopped"
    published = {name: service["ports"] for name, service in SERVICES.items() if "ports" in service}
    assert published == {
        "server": ["9092:9092"],
        "console": ["127.0.0.1:8443:8443"],
        "prometheus": ["127.0.0.1:9090:9090"],
        "grafana": ["127.0.0.1:3000:3000"],
    }


def test_the_monitoring_is_wired_up_apart_from_the_sites_and_has_no_password():
    watchers = {name: service for name, service in SERVICES.items() if "networks" in service}
    assert watchers.keys() == {"monitor", "prometheus", "grafana"}
    for service in watchers.values():
        assert service["networks"] == ["monitoring"]
        assert all((ROOT / source).exists() for source, _, _ in mounts(service) if source[0] == ".")
    assert mounts(SERVICES["monitor"]) == [("runs", "/runs", True)]
    port = re.search(r"--port (\d+)", SERVICES["monitor"]["command"])[1]
    assert f'"monitor:{port}"' in (ROOT / "deploy/prometheus/prometheus.yml").read_text()
    grafana = SERVICES["grafana"]["environment"]
    assert grafana["GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION"] == "true"
    assert grafana["GF_AUTH_ANONYMOUS_ORG_ROLE"] == "Viewer"


def test_the_images_user_owns_every_volumes_mount_point():
    owned = re.search(r'ARG MOUNTS="(.*)"', (ROOT / "deploy/Dockerfile").read_text())[1].split()
    for service in ours(SERVICES).values():
        assert {target for source, target, _ in mounts(service) if source[0] != "."} <= set(owned)
