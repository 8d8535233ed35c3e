"""What the rehearsal does with the two compose files, and what it expects of them."""

import json
import re
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import images
from engines import Engine
from programs import ROOT, expect, say, wait_for
from projects import Project, project

_SITES = ("site-1", "site-2", "site-3")
_SERVICES = ("server", *_SITES, "study", "console", "monitor", "prometheus")
_HOSPITAL = "east"
_ROUNDS = 6
# Nothing listens there, so a site that asks the proxy for its coordinator never joins.
_PASSED_ON = {"HF_TOKEN": "rehearsal", "https_proxy": "http://127.0.0.1:9"}
_SHARED = {"FEDPROMPT_TAG": images.TAG, **_PASSED_ON}

_CRASH = "import psutil; psutil.Process(1).children()[0].kill()"
_OPEN_PAGE = """
import ssl, sys, urllib.request as web
self_signed = web.HTTPSHandler(context=ssl._create_unverified_context())
print(web.build_opener(web.ProxyHandler({}), self_signed).open(sys.argv[1], timeout=60).read())
"""
_ASK_PROMETHEUS = """
import http.client, sys, urllib.parse
connection = http.client.HTTPConnection("prometheus", 9090, timeout=20)
connection.request("GET", "/api/v1/query?query=" + urllib.parse.quote(sys.argv[1]))
print(connection.getresponse().read().decode())
"""


def rehearse(engine: Engine, prometheus: str, scratch: Path) -> None:
    study = scratch / "study.toml"
    _write_study(study, name="demo", rounds=_ROUNDS, min_sites=3)
    changes = {
        "study": {"volumes": [f"{study}:/study.toml:ro"]},
        "prometheus": {"image": prometheus},
    }
    variables = _SHARED | _free_ports(
        "FEDPROMPT_PORT", "FEDPROMPT_CONSOLE_PORT", "FEDPROMPT_PROMETHEUS_PORT"
    )
    variables |= {"FEDPROMPT_BACKBONE": "tiny"}
    with project(engine, "docker-compose.yml", changes, variables, scratch) as federation:
        _start(federation)
        _kill_sites(federation)
        _check_the_result(federation, scratch)
        _check_prometheus(federation)
        _check_the_console(federation)
        with _hospital(federation, scratch) as hospital:
            _check_the_hospital(federation, hospital, study)
            _write_study(study, name="unfinished", rounds=1000, min_sites=3)
            federation.engine.run("start", federation.container("study"))
            _await_round(federation, "unfinished", 1)
            say("Stopping everything in the middle of a study.")
            hospital.stop_cleanly()
            federation.stop_cleanly()


def _start(federation: Project) -> None:
    say(f"Starting docker-compose.yml without Grafana, as {federation.name}.")
    federation.compose("create", "--no-build", *_SERVICES)
    with ThreadPoolExecutor(1) as pool:
        up = pool.submit(federation.compose, "up", "--detach", "--no-build", *_SERVICES)
        server = federation.container("server")
        wait_for("a healthy server", lambda: up.done() or federation.engine.is_healthy(server))
        up.result()
    shared = {federation.inspect(site)["Image"] for site in _SITES}
    expect(len(shared) == 1, f"The sites run {len(shared)} images.")


def _kill_sites(federation: Project) -> None:
    _await_round(federation, "demo", 1)
    federation.engine.run("kill", federation.container("site-2"))
    done = len(_rounds(federation, "demo"))
    expect(done < _ROUNDS, "The study ended before a site could be killed.")
    # An engine takes `kill` for the operator's wish, and restarts only what dies by itself.
    crash = ["exec", "--detach", federation.container("site-3"), "python", "-c", _CRASH]
    federation.engine.run(*crash)
    wait_for("site-3 to be restarted", lambda: federation.inspect("site-3")["RestartCount"])
    federation.engine.run("start", federation.container("site-2"))
    say(f"After round {done}, killed site-2's container and site-3's process. Both run again.")


def _check_the_result(federation: Project, scratch: Path) -> None:
    code = federation.engine.run("wait", federation.container("study"))
    expect(code == "0", f"The service `study` exited with {code}.")
    federation.compose("cp", "server:/runs/demo", scratch)
    summary = json.loads((scratch / "demo/summary.json").read_text())
    expect(tuple(sorted(summary["sites"])) == _SITES, f"Missing: {summary['missing']}")
    accepted = [record["accepted"] for record in _rounds(federation, "demo")]
    expect(accepted == [len(_SITES)] * _ROUNDS, f"The rounds accepted {accepted} updates.")
    expect("In brief" in (scratch / "demo/report.html").read_text(), "The report is not whole.")
    federation.await_health(*_SITES, "monitor")
    _check_variables(federation, "site-1")
    say(f"The study has finished: {_ROUNDS} rounds with all three sites, and its report.")


def _check_prometheus(federation: Project) -> None:
    def values(query: str) -> list[str]:
        answer = json.loads(federation.execute("monitor", "python", "-c", _ASK_PROMETHEUS, query))
        return [series["value"][1] for series in answer["data"]["result"]]

    finished = 'fedprompt_rounds_total{study="demo"}'
    wait_for("Prometheus to hold the rounds", lambda: values(finished) == [str(_ROUNDS)], 90)
    points = len(values('fedprompt_curve_balanced_accuracy_ratio{study="demo",model="global"}'))
    expect(points == _ROUNDS, f"Prometheus holds the scores of {points} rounds.")
    say(f"Prometheus holds the {_ROUNDS} rounds and their scores.")


def _check_the_console(federation: Project) -> None:
    address = re.findall(r"https://\S+", federation.compose("logs", "console"))[-1]
    page = address.replace("/?", "/studies/demo/report.html?")
    # The engine's own loopback, where the port is published, need not be this process's.
    options = ["--rm", "--network=host", "--entrypoint=python", images.name("server")]
    report = federation.engine.run("run", *options, "-c", _OPEN_PAGE, page)
    expect("In brief" in report, "The console does not serve the report.")
    say("The console serves the report, at the address that it printed.")


@contextmanager
def _hospital(federation: Project, scratch: Path) -> Iterator[Project]:
    """A fourth site, on a network of its own, with a new kit and a copy of site-3's images."""
    engine, folder = federation.engine, scratch / _HOSPITAL
    kit, data, backbone = folder / "kit", folder / "data", folder / "backbone"

    def as_root(*command: object) -> None:
        options = ["--rm", "--network=none", "--user=0", f"--volume={folder}:/host"]
        engine.run("run", *options, "--entrypoint=env", images.name("server"), *command)

    def once(where: Project, service: str, volume: str, *command: object) -> None:
        where.compose("run", "--rm", "-T", "--no-deps", f"--volume={volume}", service, *command)

    for each in (kit, backbone):
        each.mkdir(parents=True)
    try:
        federation.compose("cp", "site-3:/data", data)
        as_root("chown", "-R", "10001", "/host/kit", "/host/data", "/host/backbone")
        adding = ("provision", "--site", _HOSPITAL, "--out", "/kits")
        once(federation, "provision", f"{kit}:/kits/{_HOSPITAL}", *adding)
        once(federation, "site-1", f"{backbone}:/out", "pull", "tiny", "--export", "/out/tiny.zip")

        host = engine.host_as_seen_from(federation.container("server"))
        changes = {"site": {"extra_hosts": [f"server:{host}"]}}
        variables = _SHARED | {"KIT": str(kit), "DATA": str(data), "BACKBONE": "tiny"}
        variables |= {"OPTIONS": "--set compute.threads=1", "no_proxy": "server"}
        with project(engine, "deploy/compose.site.yml", changes, variables, scratch) as hospital:
            say(f"Starting deploy/compose.site.yml with an imported backbone, as {hospital.name}.")
            once(hospital, "site", f"{backbone}:/in:ro", "pull", "--import", "/in/tiny.zip")
            hospital.compose("up", "--detach", "--no-build")
            yield hospital
    finally:
        as_root("rm", "-rf", "/host/kit", "/host/data", "/host/backbone")


def _check_the_hospital(federation: Project, hospital: Project, study: Path) -> None:
    _write_study(study, name="four", rounds=2, min_sites=4)
    federation.engine.run("start", federation.container("study"))
    code = federation.engine.run("wait", federation.container("study"))
    expect(code == "0", f"The study of four sites exited with {code}.")
    accepted = [record["accepted"] for record in _rounds(federation, "four")]
    expect(accepted == [4, 4], f"The rounds of four sites accepted {accepted} updates.")
    hospital.await_health("site")
    _check_variables(hospital, "site")
    say(f"{_HOSPITAL} has finished a study with the others, through the published port.")


def _check_variables(where: Project, service: str) -> None:
    found = where.execute(service, "env").splitlines()
    for name, value in _PASSED_ON.items():
        expect(f"{name}={value}" in found, f"{name} has not reached {service}.")


def _await_round(federation: Project, study: str, number: int) -> None:
    """Looks from inside the container, since a round can be shorter than a call of the engine."""
    file = f"/runs/{study}/rounds.jsonl"
    loop = f"until [ -e {file} ] && [ $(wc -l < {file}) -ge {number} ]; do sleep 0.2; done"
    federation.execute("server", "sh", "-c", loop)


def _rounds(federation: Project, study: str) -> list[dict[str, Any]]:
    lines = federation.execute("server", "cat", f"/runs/{study}/rounds.jsonl").splitlines()
    return [json.loads(line) for line in lines]


def _write_study(path: Path, **settings: object) -> None:
    text = (ROOT / "deploy/demo-study.toml").read_text()
    for key, value in settings.items():
        text = re.sub(rf"^{key} = .*", f"{key} = {json.dumps(value)}", text, flags=re.MULTILINE)
    path.write_text(text)
    path.chmod(0o644)


def _free_ports(*names: str) -> dict[str, str]:
    probes = {name: socket.create_server(("127.0.0.1", 0)) for name in names}
    ports = {name: str(probe.getsockname()[1]) for name, probe in probes.items()}
    for probe in probes.values():
        probe.close()
    return ports
