import base64
import csv
import io
import tomllib
from xml.etree import ElementTree

import pytest

from fedprompt import api
from fedprompt.common.errors import RunError
from fedprompt.common.language.vocabulary import settle_vocabulary
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import given_values, resolve
from fedprompt.server.report.writing import reporting
from pictures import COLOURS, write_class_folders
from records import HOSTILE, edited, renamed, with_counts_in_round_2, without_any_counts
from studies import Federation


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a run's report, and fails on any error, request, broken figure or overflow."""
    page, problems = browser.new_page(viewport={"width": 1040, "height": 800}), []
    page.on("console", lambda message: problems.append(message.text))
    page.on("pageerror", problems.append)
    page.on("request", lambda sent: sent.is_navigation_request() or problems.append(sent.url))

    def open_report(run):
        page.goto(api.load_run(run).report(tmp_path / "report.html").as_uri())
        assert problems == []
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        assert not {"None", "nan", "nan%"} & set(page.inner_text("body").split())
        return page

    yield open_report
    page.close()


def rows(page, table):
    read = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent.trim()))"
    return page.eval_on_selector_all(f"{table} tbody tr", read)


def embedded(element, attribute):
    return base64.b64decode(element.get_attribute(attribute).partition(",")[2])


def texts_of(image):
    return [
        text.text for text in ElementTree.fromstring(embedded(image, "src")).findall(".//{*}text")
    ]


def test_a_small_run_shows_its_records(opened, runs):
    page, summary = opened(runs / "fedmgp"), api.load_run(runs / "fedmgp").summary
    lead = page.inner_text(".lead")
    assert f"{summary['accuracy']:.1%} of 40 test images" in lead
    assert f"it got {summary['zero_shot_accuracy']:.1%}" in lead
    right = {true: count for true, guess, count in summary["confusion"] if true == guess}
    assert [row[:3] for row in rows(page, "#classes")] == [
        [name, str(summary["train_counts"][index]), f"{right.get(index, 0)} of 10"]
        for index, name in enumerate(summary["classes"])
    ]
    assert [(row[0], row[4], row[7]) for row in rows(page, "#sites")] == [
        (name, f"{site['global']['accuracy']:.1%}", f"{site['personal']['accuracy']:.1%}")
        for name, site in summary["sites"].items()
    ]
    assert f"{summary['upload_values']} numbers" in page.inner_text("#sent")
    assert summary["fingerprint"] in page.inner_text("#repeat")
    images = page.query_selector_all("img")
    assert len(images) == 5
    for image in images:
        assert "FedMGP · backbone tiny · prompt mode read-only" in texts_of(image)


def test_a_large_run_leads_with_what_needs_a_look_and_keeps_the_rest(opened, large_run):
    page = opened(large_run)
    assert (len(rows(page, "#sites details")), len(rows(page, "#classes details"))) == (500, 100)
    leading = rows(page, "#sites > .wide")
    assert (len(leading), leading[0][0]) == (12, "site-500")
    assert leading[0][-1] == "did not answer in time (60 rounds)"
    assert len(page.query_selector_all("img")) == 6
    assert page.evaluate("document.body.scrollHeight") < 9000


def test_privacy_declines_and_missing_counts_are_told(opened, runs):
    page = opened(runs / "troubled/fedmap")
    told = page.inner_text("#cautions")
    for text in ("east (max_epsilon)", "no counts: site-2", "(clipped): 3", "images of site-4"):
        assert text in told
    assert "ε ≤ 1.50 at every site, at δ = 1e-05" in page.inner_text("#privacy")
    assert "no counts are missing" in page.inner_text("#confusion")
    assert {row[0]: row[-2:] for row in rows(page, "#sites")}["site-1"] == [
        "0.75",
        "clipped (3 rounds)",
    ]


def test_a_run_without_any_counts_has_only_the_sites_scores(opened, runs, tmp_path):
    page = opened(edited(runs / "fedmap", tmp_path / "run", without_any_counts))
    sites = api.load_run(runs / "fedmap").summary["sites"].values()
    lowest = min(site["global"]["accuracy"] for site in sites)
    assert "no pooled score" in page.inner_text(".lead")
    assert f"between {lowest:.0%} and" in page.inner_text(".lead")
    assert "Global model, mean over sites" in texts_of(page.query_selector("#learning img"))
    assert (len(rows(page, "#sites")), rows(page, "#classes")) == (4, [])
    assert "Effective rank" in texts_of(page.query_selector("#method img"))


def test_a_real_strict_study_is_told_as_it_was(opened, strict_run, pictures):
    page, run = opened(strict_run), api.load_run(strict_run)
    assert "site-1 (min_train_images), site-2" in page.inner_text("#cautions")
    assert "mean of each site's own rounded scores" in page.inner_text("#cautions")
    assert "Global model, mean over sites" in texts_of(page.query_selector("#learning img"))
    told = page.inner_text("#sent")
    assert "6 clipped" in told
    assert ("mean loss" in told, "in each class" in told) == (False, False)
    (file := pictures.parent / "private.toml").write_text(page.text_content("#study-file"))
    assert settle_vocabulary(resolve(given_values(file, {}))).study == run.study


def test_counts_from_a_few_sites_do_not_pass_for_the_whole(opened, runs, tmp_path):
    page = opened(edited(runs / "fedmap", tmp_path / "run", with_counts_in_round_2))
    lead = page.inner_text(".lead")
    assert "100.0% of 10 test images" in lead
    assert "leaves out the 3 sites that sent no counts" in lead
    assert "At the 4 sites that sent a score" in lead
    assert "each site's score counts once" in page.inner_text("#learning")
    assert "Global model, mean over sites" in texts_of(page.query_selector("#learning img"))


def test_an_unfinished_private_run_has_its_delta_and_no_earlier_scores(opened, runs, tmp_path):
    page = opened(
        edited(runs / "troubled/capt", tmp_path / "run", lambda study, *_: study.update(rounds=4))
    )
    assert "at δ = 1e-05" in page.inner_text("#privacy")
    assert [row[0] for row in rows(page, "#sites") if "%" in row[4]] == ["site-1", "site-2"]


def test_names_stay_text_and_paths_stay_home(opened, runs, tmp_path):
    page = opened(edited(runs / "capt", tmp_path / "run", renamed))
    assert page.query_selector("script, u") is None
    for table in ("#classes", "#sites"):
        assert {row[0] for row in rows(page, table)} == set(HOSTILE)
        saved = embedded(page.query_selector(f"{table} .download"), "href").decode("utf-8-sig")
        names = {row[0] for row in list(csv.reader(io.StringIO(saved)))[1:]}
        assert names == {f"'{HOSTILE[0]}", *HOSTILE[1:]}
    assert HOSTILE[2] in texts_of(page.query_selector("#confusion img"))
    assert "Quillfeather" not in page.content()
    assert tomllib.loads(page.text_content("#study-file"))["classes"] == list(HOSTILE)


def test_the_study_file_in_it_repeats_the_study(opened, runs, pictures):
    file = pictures.parent / "repeated.toml"
    file.write_text(opened(runs / "promptfl").text_content("#study-file"))
    repeated, study = resolve(given_values(file, {})), api.load_run(runs / "promptfl").study
    assert settle_vocabulary(repeated).study == study


def test_an_unfinished_run_of_two_classes(opened, tmp_path):
    data = write_class_folders(tmp_path / "data", 20, colours=dict(list(COLOURS.items())[:2]))
    settings = {"classes": [], "partition.clients": 3}
    federation = Federation(tmp_path / "run", data, "capt", settings)
    assert "No round is complete" in opened(tmp_path / "run").inner_text("#unfinished")

    class Breaker(Observer):
        def round_finished(self, record):
            raise RunError("The hall was flooded.")

    with pytest.raises(RunError), reporting(federation.folder, Observer()):
        federation.run(Breaker())
    assert "The hall was flooded." in federation.folder.report_path.read_text()
    page = opened(tmp_path / "run")
    assert "round 1, on validation images" in page.inner_text("#unfinished")
    assert "zero-shot" not in page.inner_text("#summary").lower()
    assert (len(rows(page, "#sites")), len(rows(page, "#classes"))) == (3, 2)
