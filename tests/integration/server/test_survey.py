import threading
from functools import cache

import pytest
from PIL import Image, ImageOps

from fedprompt import api
from fedprompt.client.app import client_app
from fedprompt.client.own_scores import read_own_scores
from fedprompt.common.observer import Observer
from fedprompt.common.statistics.swaps import find_swap
from fedprompt.server.exchange import Exchange, Node
from fedprompt.server.survey.asking import run_survey
from hospitals import Hospital, Study, write_patients
from local_grid import LocalGrid
from studies import study

EVEN = {"amber": 8, "blue": 8, "green": 8, "red_wine": 8}
DARK = {"blue": 12, "red_wine": 12}


def hospitals(folder, *counts, **rules):
    return [
        Hospital(f"h{n}", write_patients(folder / f"h{n}", own, n), folder / f"state{n}", **rules)
        for n, own in enumerate(counts)
    ]


def survey(sites, **settings):
    site = cache(lambda number: sites[number].started())
    app = client_app(lambda context: site(context.node_config["partition-id"]))
    grid = LocalGrid(app, len(sites))

    class Named(Exchange):
        def nodes(self):
            return {node: Node(sites[number].name) for node, number in grid.partitions.items()}

        def expected_sites(self):
            return {each.name for each in sites}

    found = run_survey(
        Named(grid, Observer(), threading.Event()), study("fedmap", settings), "chair"
    )
    return found, "".join(reply.content["body"]["json"] for _, _, reply in grid.traffic)


def flags(found):
    return {site: " ".join(own["flags"]) for site, own in found["sites"].items() if own["flags"]}


def relabel(site, change):
    header, *rows = (line.split(",") for line in site.data.read_text().splitlines())
    rows = [[image, change(int(patient) - 5000, label), patient] for image, label, patient in rows]
    site.data.write_text("\n".join(map(",".join, [header, *rows])))


def change_images(site, change):
    for file in site.data.parent.glob("*.png"):
        change(Image.open(file)).save(file)


def test_sites_that_are_alike_raise_no_flag(tiny, tmp_path):
    found, _ = survey(hospitals(tmp_path, EVEN, EVEN | {"amber": 16}, EVEN | {"blue": 3}))
    assert flags(found) == {}
    own = found["sites"]["h1"]
    assert (own["patients"], own["cases"], own["images"], own["skipped"]) == (40, 40, 40, 0)
    assert own["classes"] == dict.fromkeys(EVEN, True)
    assert own["modality"]["colour picture"] == own["side"]["under 64"] == 100
    assert own["backbone"] == "ready"
    assert own["first_round_seconds"] >= 1


@pytest.mark.parametrize(
    ("change", "flag"),
    [
        (ImageOps.invert, "inverted"),
        (lambda image: image.resize((300, 300)), "much larger"),
        (ImageOps.grayscale, "'grey picture'"),
    ],
)
def test_the_one_site_with_other_images_is_flagged(tiny, tmp_path, change, flag):
    sites = hospitals(tmp_path, DARK, DARK, DARK)
    change_images(sites[1], change)
    found = flags(survey(sites)[0])
    assert list(found) == ["h1"]
    assert flag in found["h1"]


@pytest.mark.parametrize("classes", [list(EVEN), []])
def test_a_misspelt_label_is_flagged_and_its_text_stays_at_the_site(tiny, tmp_path, classes):
    sites = hospitals(tmp_path, EVEN, EVEN, EVEN)
    relabel(sites[2], lambda number, label: "ambre" if number == 0 else label)
    found, sent = survey(sites, classes=classes)
    assert list(flags(found)) == ["h2"]
    assert "ambre" not in sent
    assert found["sites"]["h2"]["unmatched_images"] == (3 if classes else None)


def test_sites_without_a_majority_are_all_flagged(tiny, tmp_path):
    sites = hospitals(tmp_path, DARK, DARK, DARK, DARK)
    for site in sites[2:]:
        change_images(site, ImageOps.invert)
    assert ["inverted" in text for text in flags(survey(sites)[0]).values()] == [True] * 4


def test_labels_that_a_study_skips_and_one_broken_file_raise_no_flag(tiny, tmp_path):
    sites = hospitals(tmp_path, EVEN, EVEN, EVEN)
    (tmp_path / "h0/5000.png").write_bytes(b"")
    settings = {"classes": ["amber", "blue"], "data.unknown_labels": "skip", "method": "oneshot"}
    found, _ = survey(sites, **settings)
    assert flags(found) == {}
    assert {(own["labels"], own["would_decline"]) for own in found["sites"].values()} == {
        (None, "feature_sums")
    }


def test_one_patient_and_two_look_the_same(tiny, tmp_path):
    sites = hospitals(tmp_path, EVEN | {"red_wine": 1}, EVEN | {"red_wine": 2})
    Image.new("L", (600, 600), 255).save(tmp_path / "h0/5024.png")
    first, second = survey(sites)[0]["sites"].values()
    for key in ("patients", "cases", "images", "classes", "side", "modality"):
        assert first[key] == second[key]
    assert not first["classes"]["red_wine"]


def test_the_policy_decides_what_a_survey_learns_and_the_log_has_it(tiny, tmp_path):
    (closed,) = hospitals(tmp_path / "a", EVEN, label_counts=False)
    (asking,) = hospitals(tmp_path / "b", EVEN, approval=True)
    (small,) = hospitals(tmp_path / "c", {"amber": 1, "blue": 1})
    own = survey([closed])[0]["sites"]["h0"]
    assert (own["patients"], own["classes"], own["labels"]) == (32, None, None)
    assert api.audit(closed.state).studies[0].messages.total() == 1
    assert survey([small])[0]["sites"]["h0"]["problem"] == "declined:min_count"
    assert survey([asking])[0]["sites"]["h0"]["problem"] == "declined:awaiting_approval"
    (proposal,) = api.proposals(asking.state)
    assert "chair" in proposal.description["Who asks"][0]
    api.approve(asking.state, proposal.code)
    assert survey([asking])[0]["sites"]["h0"]["patients"] == 32


def test_a_page_shows_a_survey_with_a_site_that_gave_no_answer(tiny, tmp_path):
    sites = hospitals(tmp_path, EVEN, {"amber": 1, "blue": 1})
    sites[0].name = "<b>_$x$"
    page = api.write_survey(survey(sites)[0], tmp_path / "survey.html").read_text()
    assert "&lt;b&gt;_$x$" in page
    assert "h1 declined under its rule min_count" in page
    assert "Only one site has answered." in page


@pytest.mark.parametrize("is_masked", [False, True])
def test_swapped_labels_are_told_to_the_site_and_unless_masked_to_the_lead(
    tiny, tmp_path, is_masked
):
    many = dict.fromkeys(EVEN, 60)
    sites = hospitals(tmp_path, many, many, many | {"amber": 35, "blue": 35}, feature_sums="clear")
    relabel(sites[2], lambda _, label: {"amber": "blue", "blue": "amber"}.get(label, label))
    run = Study(tmp_path / "run", sites, "oneshot", {"secure_aggregation": is_masked}).run()
    assert [read_own_scores(each.state)[0]["swapped"] for each in sites] == [
        None,
        None,
        ["amber", "blue"],
    ]
    warned = [text for text in run.folder.summary()["warnings"] if "swapped" in text]
    assert len(warned) == (not is_masked)
    assert all("h2" in text and "amber" in text for text in warned)


def test_guessing_or_a_class_that_absorbs_another_is_no_swap():
    assert find_swap([(0, 0, 9), (0, 1, 11), (1, 0, 11), (1, 1, 9)], 1) is None
    assert find_swap([(0, 1, 20), (1, 1, 20)], 1) is None
    assert find_swap([(0, 1, 20), (1, 0, 20)], 1) == (0, 1)
    assert find_swap([(0, 1, 20), (1, 0, 20)], 0.05) is None
