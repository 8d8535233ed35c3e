"""The shipped configuration in a real Prometheus, which scrapes a real `fedprompt monitor`."""

import json
import re
import shutil
import subprocess
import sys
from collections import defaultdict

import httpx
import pytest
import yaml

from commands import FEDPROMPT, wait_until
from fedprompt.common.wire.kits import LOOPBACK
from fedprompt.server.monitoring.metrics import PREFIX, all_metrics
from fedprompt.server.run_folder import RunFolder
from ports import free_port
from records import edited
from studies import PAPERS, ROOT

CONFIG = ROOT / "deploy/prometheus"
DASHBOARD = ROOT / "deploy/grafana/dashboards/fedprompt.json"

needs_prometheus = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="needs prometheus and promtool on PATH: apt-get install prometheus",
)


def queries():
    """(the method that it applies to or None, the panel's title, the query)"""
    for top in json.loads(DASHBOARD.read_text())["panels"]:
        method = next((name for name in PAPERS if name in top["title"].lower()), None)
        for panel in (top, *top.get("panels", ())):
            for target in panel.get("targets", ()):
                yield method, panel["title"], target


def promtool(*arguments, **options):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


class Prometheus:
    def __init__(self, client, port, exporter):
        self.client, self.url, self.exporter = client, f"http://{LOOPBACK}:{port}/api/v1", exporter

    def query(self, expression):
        reply = self.client.get(f"{self.url}/query", params={"query": expression})
        return reply.raise_for_status().json()["data"]["result"]

    def has_alerted(self):
        try:
            return bool(self.query("ALERTS"))
        except httpx.HTTPError:
            return False


@pytest.fixture(scope="module")
def prometheus(runs, strict_run, tmp_path_factory):
    folder, port, exporter = tmp_path_factory.mktemp("prometheus"), free_port(), free_port()
    shutil.copytree(runs, folder / "runs", ignore=shutil.ignore_patterns("sites"))
    shutil.copytree(strict_run, folder / "runs/strict", ignore=shutil.ignore_patterns("sites"))
    failed = RunFolder(edited(runs / "capt", folder / "runs/failed", lambda *records: None))
    failed.write_failure("Too few sites.", {})
    config = yaml.safe_load((CONFIG / "prometheus.yml").read_text())
    config["global"] = {"scrape_interval": "2s", "evaluation_interval": "1s"}
    config["scrape_configs"][0]["static_configs"] = [{"targets": [f"{LOOPBACK}:{exporter}"]}]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    shutil.copy(CONFIG / "alerts.yml", folder)
    commands = (
        [FEDPROMPT, "monitor", "runs", f"--port={exporter}"],
        ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=data"],
    )
    commands[1].append(f"--web.listen-address={LOOPBACK}:{port}")
    processes = [subprocess.Popen(command, cwd=folder) for command in commands]
    try:
        with httpx.Client(trust_env=False, timeout=60) as client:
            server = Prometheus(client, port, f"http://{LOOPBACK}:{exporter}/metrics")
            wait_until(server.has_alerted)
            yield server
    finally:
        for process in processes:
            process.terminate()
        assert [process.wait(60) for process in processes] == [0, 0]


@needs_prometheus
@pytest.mark.parametrize("method", PAPERS)
def test_every_query_has_data_for_the_methods_that_it_applies_to(prometheus, method):
    for applies_to, title, target in queries():
        study = f"troubled/{method}" if "epsilon" in target["expr"] else method
        found = prometheus.query(target["expr"].replace("$study", study))
        assert bool(found) == (applies_to in (None, method)), title
        for series in found:
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) <= series["metric"].keys()


@needs_prometheus
def test_the_panels_show_trouble(prometheus):
    def shown(title, study):
        query = next(target["expr"] for _, name, target in queries() if name == title)
        (series,) = prometheus.query(query.replace("$study", study))
        return series["metric"].get("alertname") or float(series["value"][1])

    titles = ("Largest ε of any site", "Declined the study", "Updates clipped", "Updates left out")
    assert [shown(title, "troubled/capt") for title in titles] == [1.5, 1, 3, 4]
    assert [shown(title, "strict") for title in titles] == [pytest.approx(8, abs=0.1), 2, 6, 0]
    assert (shown("Alerts", "failed"), shown("Alerts", "capt")) == ("StudyFailed", "none")


@needs_prometheus
def test_a_strict_study_empties_only_the_panels_of_what_its_sites_withhold(prometheus):
    found = defaultdict(list)
    for applies_to, title, target in queries():
        if applies_to is None:
            found[title] += prometheus.query(target["expr"].replace("$study", "strict"))
    assert {title for title, series in found.items() if not series} == {
        "Training loss",
        "Recall of head, mid and tail classes",
        "Recall by class (validation)",
    }


@needs_prometheus
def test_prometheus_holds_the_values_of_the_records(prometheus, runs):
    for method in PAPERS:
        last = RunFolder(runs / method).rounds()[-1]
        found = prometheus.query(f'fedprompt_site_training_loss{{study="{method}"}}')
        scraped = {series["metric"]["site"]: float(series["value"][1]) for series in found}
        assert scraped == {name: site["loss"] for name, site in last["sites"].items()}


@needs_prometheus
def test_promtool_accepts_the_metrics_and_all_of_the_catalogue_is_served(prometheus):
    text = prometheus.client.get(prometheus.exporter).text
    promtool("check", "metrics", input=text)
    assert set(re.findall(rf"^{PREFIX}(\w+)", text, re.MULTILINE)) == all_metrics().keys()


@needs_prometheus
def test_promtool_accepts_the_configuration_and_each_alert_fires():
    promtool("check", "config", CONFIG / "prometheus.yml")
    cases = ROOT / "tests/system/deploy/alerts.test.yml"
    promtool("test", "rules", cases)
    rules = yaml.safe_load((CONFIG / "alerts.yml").read_text())["groups"][0]["rules"]
    checks = [
        c for test in yaml.safe_load(cases.read_text())["tests"] for c in test["alert_rule_test"]
    ]
    assert {c["alertname"] for c in checks if c.get("exp_alerts")} == {r["alert"] for r in rules}


@needs_prometheus
def test_the_alerts_panel_shows_that_monitoring_is_down(tmp_path):
    query = next(target["expr"] for _, title, target in queries() if title == "Alerts")
    check = {"expr": query.replace("$study", "any"), "eval_time": "4m"}
    check["exp_samples"] = [{"labels": '{alertname="MetricsDown"}', "value": 1}]
    down = {"series": 'up{job="fedprompt"}', "values": "0x5"}
    test = {"interval": "1m", "input_series": [down], "promql_expr_test": [check]}
    cases = {"rule_files": [str(CONFIG / "alerts.yml")], "tests": [test]}
    (tmp_path / "cases.yml").write_text(yaml.safe_dump(cases))
    promtool("test", "rules", tmp_path / "cases.yml")


def test_the_alerts_use_and_the_docs_list_the_catalogues_metrics():
    assert (
        set(re.findall(rf"{PREFIX}(\w+)", (CONFIG / "alerts.yml").read_text()))
        <= all_metrics().keys()
    )
    assert all_metrics().keys() <= set(
        re.findall(r"`(\w+)`", (ROOT / "docs/guides/monitoring.md").read_text())
    )


def test_the_stored_dashboard_is_what_its_source_makes():
    command = [sys.executable, "-B", ROOT / "deploy/grafana/dashboard.py"]
    made = subprocess.run(command, capture_output=True, check=True).stdout
    assert json.loads(made) == json.loads(DASHBOARD.read_text()), "run `make dashboard`"
    (source,) = yaml.safe_load((ROOT / "deploy/grafana/datasources.yml").read_text())["datasources"]
    panels = [panel for panel in json.loads(made)["panels"] if panel["type"] != "row"]
    assert {panel["datasource"]["uid"] for panel in panels} == {source["uid"]}
