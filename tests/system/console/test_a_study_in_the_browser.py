"""A lead and three stewards, each at their own console, on a federation of real processes."""

import os
import re
from contextlib import ExitStack
from pathlib import Path

import pytest
from playwright.sync_api import expect

from commands import wait_until
from consoles import console
from fedprompt import api
from fedprompt.client.gate.policy import Policy
from services import Services

PATIENT = {"timeout": 180_000}
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def services(tmp_path_factory):
    folder = tmp_path_factory.mktemp("federation")
    with Services(folder, sites=3, relayed=False, leads=["chair"]) as services:
        (folder / "data/site-1/train" / services.classes[0]).mkdir(exist_ok=True)
        (folder / "data/site-1/train" / services.classes[0] / f"{MARKUP}.png").write_text("cut")
        services.start("server")
        for site in services.sites:
            services.state(site).mkdir(parents=True)
            Policy(approval=True).write(services.state(site))
            services.start(site)
        wait_until(lambda: {*api.status(kit=services.kit)["sites"].values()} == {"online"})
        yield services


@pytest.fixture(scope="module")
def pages(services, browser):
    """A page on each console. Any error in one, or any request to elsewhere, fails the tests."""
    folders = {site: services.state(site) for site in services.sites}
    pages, problems = {}, []
    with ExitStack() as stack:
        for name, folder in (folders | {"lead": services.folder / "kits/chair"}).items():
            address = stack.enter_context(console(folder))
            pages[name] = page = browser.new_page(viewport={"width": 1000, "height": 760})
            own = (address.partition("?")[0], "data:")
            page.on("request", lambda r, own=own: r.url.startswith(own) or problems.append(r.url))
            page.on(
                "console",
                lambda m: re.search("status of (400|503)", m.text) or problems.append(m.text),
            )
            page.on("pageerror", problems.append)
            page.on("dialog", problems.append)
            page.goto(address)
        yield pages
        for page in pages.values():
            page.close()
    assert problems == []


def look(page, name):
    """The page fits a narrow window. FEDPROMPT_TEST_PICTURES names a folder for screenshots."""
    for width in (360, 1000):
        page.set_viewport_size({"width": width, "height": 760})
        assert page.evaluate("document.documentElement.scrollWidth") <= width, name
        if folder := os.environ.get("FEDPROMPT_TEST_PICTURES"):
            page.screenshot(path=Path(folder, f"{name}-{width}.png"), full_page=True)


def open_page(page, title):
    page.get_by_role("navigation").get_by_role("link", name=title).click()


def press(page, title):
    """By keyboard alone."""
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("document.activeElement.textContent").strip() == title:
            with page.expect_navigation(**PATIENT):
                return page.keyboard.press("Enter")
    raise AssertionError(f"The keyboard cannot reach {title}.")


def fill_form(lead, services, name, rounds):
    open_page(lead, "New study")
    lead.get_by_label(re.compile("^Name")).fill(name)
    lead.get_by_label(re.compile("^Classes")).fill("\n".join(services.classes))
    lead.get_by_label(re.compile("^Backbone")).fill("tiny")
    lead.get_by_label(re.compile("^Rounds")).fill(str(rounds))


def decide(page, study, button, by):
    open_page(page, "Overview")
    page.get_by_role("link", name=study, exact=True).click(**PATIENT)
    page.get_by_label("Your name").fill(by)
    page.keyboard.press("Enter")
    look(page, f"site-{study}-{button}")
    press(page, button)


def test_empty_pages_say_what_comes_next(pages):
    expect(pages["lead"].get_by_text("Begin with a survey")).to_be_visible()
    expect(pages["site-1"].locator("#connection .state")).to_have_text("Connected", **PATIENT)
    expect(pages["site-1"].get_by_text("A study appears here")).to_be_visible()
    look(pages["lead"], "lead-empty")
    look(pages["site-1"], "site-empty")
    open_page(pages["site-1"], "What has left")
    expect(pages["site-1"].locator("#verdict")).to_contain_text("Nothing has left")


def test_a_steward_sees_the_data_and_what_was_left_out(pages):
    open_page(page := pages["site-1"], "Data")
    expect(page.locator("#left-out")).to_contain_text(f"{MARKUP}.png", **PATIENT)
    page.wait_for_function("() => document.querySelector('figure img').naturalWidth > 0")
    look(page, "site-data")


def test_a_survey_waits_for_approval_like_any_study(pages, services):
    open_page(lead := pages["lead"], "Survey")
    lead.get_by_label(re.compile("^Classes")).fill("\n".join(services.classes))
    lead.get_by_label(re.compile("^Backbone")).fill("tiny")
    press(lead, "Ask the sites")
    expect(lead.locator("#flags")).to_have_text("No site has answered.", **PATIENT)
    expect(lead.locator("#remarks")).to_contain_text("site-2 waits for someone there to approve")
    for site in services.sites:
        decide(pages[site], "survey", "Approve", f"Steward of {site}")
    wait_until(
        lambda: (
            not any(
                api.survey(kit=services.kit, settings=asked(services))["sites"][s]["problem"]
                for s in services.sites
            )
        )
    )
    press(lead, "Ask the sites")
    expect(lead.locator("#holdings tbody tr")).to_have_count(3, **PATIENT)
    look(lead, "lead-survey")


def asked(services):
    return {"classes": services.classes, "backbone.model": "tiny"}


def test_a_study_goes_from_the_form_through_three_approvals_to_its_report(pages, services):
    fill_form(lead := pages["lead"], services, "clothes", rounds="two")
    lead.get_by_label("Secure aggregation").check()
    press(lead, "Check the study")
    expect(lead.locator("#problem")).to_contain_text("rounds")
    look(lead, "lead-form")
    lead.get_by_label(re.compile("^Rounds")).fill("2")
    press(lead, "Check the study")
    look(lead, "lead-checked")
    assert "clothes" not in api.status(kit=services.kit)["studies"]
    press(lead, "Send to the sites")

    for number, site in enumerate(services.sites):
        expect(lead.locator("#waiting li b")).to_have_text(services.sites[number:], **PATIENT)
        expect(lead.locator("#waiting")).to_contain_text("approve or decline", **PATIENT)
        look(lead, f"lead-waiting-{number}")
        decide(pages[site], "clothes", "Approve", MARKUP)
    expect(lead.locator("#state")).to_have_text("finished", **PATIENT)
    look(lead, "lead-finished")

    with lead.expect_download() as download:
        lead.get_by_role("link", name="Download the model").click()
    assert (
        download.value.path().read_bytes()
        == (services.runs / "clothes/model.safetensors").read_bytes()
    )
    press(lead, "Report")
    expect(lead.locator("#repeat")).to_contain_text("chair")
    lead.go_back()
    assert api.load_run(services.runs / "clothes").study.secure_aggregation

    expect((page := pages["site-2"]).locator("#own-scores")).to_contain_text("clothes")
    look(page, "site-overview")
    page.get_by_role("link", name="clothes").click()
    expect(page.get_by_text("chair submitted it")).to_be_visible()
    open_page(page, "What has left")
    expect(page.locator("#verdict")).to_have_text("The audit log is intact.")
    expect(page.get_by_text(f"approved by {MARKUP}")).to_be_visible()
    look(page, "site-record")


def test_a_site_withdraws_and_the_lead_stops_and_resumes(pages, services):
    fill_form(lead := pages["lead"], services, "long", rounds=5000)
    press(lead, "Check the study")
    press(lead, "Send to the sites")
    for site in services.sites:
        decide(pages[site], "long", "Approve", "A steward")
    expect(lead.locator("#rounds")).to_be_visible(**PATIENT)
    lead.get_by_role("button", name="Stop").click(**PATIENT)
    expect(lead.locator("#state")).to_have_text("stopped", **PATIENT)
    done = services.progress("long")["rounds_completed"]
    lead.get_by_role("button", name="Resume").click(**PATIENT)
    wait_until(lambda: services.progress("long")["rounds_completed"] > done)

    decide(pages["site-3"], "long", "Withdraw", "Another steward")
    expect(lead.locator("#state")).to_have_text("failed", **PATIENT)
    expect(lead.locator("#left-out")).to_contain_text("site-3: declined, by the decision of")
    look(lead, "lead-failed")
    assert (
        api.audit(services.state("site-3")).decisions[-1].endswith("withdrawn by Another steward")
    )


def test_the_pages_tell_of_a_coordinator_that_is_gone_and_recover(pages, services):
    services.kill("server")
    lead = pages["lead"]
    open_page(site := pages["site-1"], "Overview")
    expect(site.locator("#connection .state")).to_have_text("Not connected", **PATIENT)
    look(site, "site-failed")
    open_page(lead, "Overview")
    expect(lead.locator("#problem")).to_contain_text("does not answer")
    services.start("server")
    expect(lead.locator("#studies")).to_contain_text("clothes", **PATIENT)
    look(lead, "lead-overview")
