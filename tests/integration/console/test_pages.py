import re
import shutil

import pytest
from fastapi.testclient import TestClient

from fedprompt import api
from fedprompt.client.deployment.state import SiteState
from fedprompt.client.gate.approval import WARNING, Approvals
from fedprompt.common.errors import InputError
from fedprompt.common.observer import Observer
from fedprompt.common.queries.greeting import HelloQuery
from fedprompt.console.guard import Guard
from fedprompt.console.pages import _TEMPLATES
from fedprompt.console.serving import app_for
from studies import study

HOME, CODE = "http://127.0.0.1:8000", "c0de" * 8
OWN = {"Origin": HOME}


def client_for(folder):
    app = app_for(folder)
    app.middleware("http")(Guard("secret", 8000, {"localhost"}))
    return TestClient(app, base_url=HOME, follow_redirects=False)


def propose(state, warnings=()):
    query = HelloQuery(study_id="a" * 32, study=study("fedmap"))
    description = {WARNING: list(warnings), "What it is": ["<script>alert(1)</script>"]}
    Approvals(state).propose(CODE, query, description)


@pytest.fixture
def state(tmp_path):
    SiteState(tmp_path).claim("north", Observer())
    propose(tmp_path)
    return tmp_path


@pytest.fixture
def steward(state):
    """A browser that has the cookie, and the form that approves the study."""
    page = (client := client_for(state)).get(f"/studies/{CODE}?token=secret").text
    shown = re.search(r'name="shown" value="(\w+)"', page)[1]
    return client, {"decision": "approve", "by": "A steward", "shown": shown}


def verdict(state):
    return api.proposals(state)[0].verdict


def test_a_decision_is_recorded_under_the_stewards_name(state, steward):
    client, form = steward
    assert client.post(f"/studies/{CODE}", data=form, headers=OWN).status_code == 303
    assert verdict(state) == "approved"
    assert api.audit(state).decisions[0].endswith("approved by A steward")


@pytest.mark.parametrize(
    "headers",
    [
        {},
        {"Origin": "null"},
        {"Origin": "https://elsewhere.example"},
        {"Origin": "http://127.0.0.1:8001"},
        {"Origin": "http://rebound.example:8000", "Host": "rebound.example:8000"},
        OWN | {"Cookie": "fedprompt-console-8000=guess"},
        OWN | {"Cookie": "fedprompt-console-8001=secret"},
    ],
)
def test_another_page_or_token_decides_nothing(state, steward, headers):
    client, form = steward
    before = {path: path.read_bytes() for path in state.rglob("*") if path.is_file()}
    answer = client.post(f"/studies/{CODE}", data=form, headers=headers)
    assert answer.status_code == 403
    assert "secret" not in answer.text + str(answer.headers)
    assert {path: path.read_bytes() for path in state.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize("query", ["", "?token=", "?token=secre", "?token=%C3%A9"])
def test_no_page_opens_without_the_token(state, query):
    client = client_for(state)
    for route in client.app.routes:
        assert client.get(route.path.replace("{code}", CODE) + query).status_code == 403


@pytest.mark.parametrize(
    "change", [{"by": " "}, {"by": "a" * 101}, {"by": "a\x1b"}, {"decision": ""}]
)
def test_a_decision_needs_a_name_and_a_choice(state, steward, change):
    client, form = steward
    assert client.post(f"/studies/{CODE}", data=form | change, headers=OWN).status_code == 400
    assert verdict(state) == "waiting"


def test_a_warning_that_came_after_the_page_was_read_is_not_approved(state, steward):
    client, form = steward
    propose(state, ["It overlaps an earlier study."])
    answer = client.post(f"/studies/{CODE}", data=form, headers=OWN)
    assert "It overlaps an earlier study." in answer.text
    assert verdict(state) == "waiting"


def test_a_studys_text_stays_text(steward):
    assert "&lt;script&gt;alert(1)" in steward[0].get(f"/studies/{CODE}").text


def test_a_stewards_pages_explain_the_terms_that_they_use(state, steward):
    propose(state, ["It sends histograms."])
    page = steward[0].get(f"/studies/{CODE}").text
    assert re.findall("<dt>(.*?)</dt>", page) == ["Class", "Label", "Case", "Histogram"]
    api.approve(state, CODE, by="A steward")
    assert "<dt>Digest, hash</dt>" in steward[0].get("/record").text


def test_a_changed_audit_log_is_shown_as_such(state, steward):
    api.approve(state, CODE, by="A steward")
    log = state / "audit.jsonl"
    log.write_text(log.read_text().replace("A steward", "Another"))
    assert "The records are not intact." in steward[0].get("/record").text


def test_a_damaged_ledger_is_not_shown_as_nothing_spent_or_sent(state, steward):
    api.approve(state, CODE, by="A steward")
    (state / "privacy.json").write_text("{")
    assert "The records are not intact." in steward[0].get("/record").text
    assert "Not known" in steward[0].get("/").text


def test_a_folder_of_runs_offers_reports_and_models_and_nothing_else(runs, tmp_path):
    shutil.copytree(runs / "capt", tmp_path / "a #1/capt")
    shutil.copytree(runs / "fedmap", tmp_path / "damaged")
    (tmp_path / "damaged/run.json").write_text("{")
    api.load_run(tmp_path / "a #1/capt").report()
    page = (client := client_for(tmp_path)).get("/?token=secret").text
    assert "unreadable" in page
    report, _, model = (client.get(link) for link in re.findall(r'href="(/runs/[^"]+)"', page))
    assert report.headers["content-security-policy"].startswith("sandbox")
    assert model.content == (runs / "capt/model.safetensors").read_bytes()
    for path in ("a%20%231/capt/splits.json", "a%20%231/%2E%2E/damaged/model.safetensors"):
        assert client.get(f"/runs/{path}").status_code == 400


def test_a_folder_that_has_no_console_is_named(tmp_path):
    api.provision(tmp_path, hosts=["localhost"], sites=["north"])
    with pytest.raises(InputError, match="--state folder"):
        app_for(tmp_path / "north")
    with pytest.raises(InputError, match="not a folder"):
        app_for(tmp_path / "absent")


@pytest.mark.parametrize(("method", "has_mode"), [("fedmap", True), ("oneshot", False)])
def test_the_lead_reads_a_study_as_the_coordinator_sends_it(method, has_mode):
    shown = _TEMPLATES.get_template("lead/settings.html").render(study=study(method).model_dump())
    assert ("prompt mode" in shown) == has_mode
