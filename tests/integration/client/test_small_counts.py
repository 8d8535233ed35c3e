"""No count of one or two patients leaves a default site unmasked, and pooled scores stay exact."""

import json

import numpy as np
import pytest
from flwr.app import Message
from hypothesis import given, settings
from hypothesis import strategies as st

from fedprompt import api
from fedprompt.common.queries.evaluation import EvaluateQuery
from fedprompt.common.statistics.evidence.assessing import Table
from fedprompt.common.statistics.evidence.coarse import coarse_histogram, mean_table
from fedprompt.common.statistics.fixed_point import decode
from fedprompt.common.wire.masking import CHECK
from fedprompt.common.wire.messages import FailureReply, from_record, holds, pack
from fedprompt.server.monitoring.collector import RunsCollector
from hospitals import Hospital, Study, write_patients
from pictures import CLASSES, COLOURS
from studies import METHODS

LONG_TAIL = dict(zip(CLASSES, (40, 24, 12, 4), strict=True))
# The tensors that hold counts of images or of patients.
COUNTED = {"counts", "images", "known", "patients", "histogram", "distances", "ratios", "units"}


def columns(number):
    part = ("train", "test", "train", "validation")[number % 4]
    return {"split": part, "sex": "FM"[number // 4 % 2]}


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    root = tmp_path_factory.mktemp("tables")
    return {n: write_patients(root / n, LONG_TAIL, seed, columns) for seed, n in enumerate("ABCD")}


@pytest.fixture
def hospitals(tables, tmp_path):
    def make(names, **rules):
        return [Hospital(name, tables[name], tmp_path / name, **rules) for name in names]

    return make


def unmasked_counts(study):
    """Every count in every message that a site sent in the clear."""
    for _, _, message in study.grid.traffic:
        body = json.loads(message.content["body"]["json"])
        yield from (body.get(name) or 0 for name in ("train_images", "examples", "images"))
        yield from body.get("label_counts") or ()
        yield from (n for cells in (body.get("confusions") or {}).values() for *_, n in cells)
        for table in filter(None, body.get("tables", ())):
            yield from table["images"] + table["patients"]
        if CHECK not in (arrays := from_record(message.content["arrays"])):
            for name in COUNTED & arrays.keys():
                yield from decode(arrays[name]).ravel().tolist()
            for name in {"reliability", "risks"} & arrays.keys():
                yield from decode(arrays[name])[..., 0].ravel().tolist()


@settings(max_examples=12)
@given(
    method=st.sampled_from([*METHODS, "oneshot"]),
    sizes=st.lists(st.tuples(st.integers(1, 12), st.integers(1, 5)), min_size=1, max_size=3),
    trains_small_classes=st.booleans(),
    more=st.fixed_dictionaries(
        {}, optional={"anchors": st.just("measured"), "evidence.flag": st.just("green")}
    ),
)
def test_no_message_holds_one(tmp_path_factory, method, sizes, trains_small_classes, more):
    root, sites = tmp_path_factory.mktemp("cohorts"), []
    rules = {"feature_sums": "clear", "min_summed_class": 1 if trains_small_classes else 3}
    for seed, rare in enumerate(sizes):
        counts = dict(zip(CLASSES, (28, 24, *rare), strict=True))
        table = write_patients(root / f"data{seed}", counts, seed, columns)
        sites.append(Hospital(f"site{seed}", table, root / f"state{seed}", **rules))
    study = Study(root / "run", sites, method, more | {"evidence.subgroups": ["sex"]}).run()
    counts = np.array(list(unmasked_counts(study)))
    assert (counts >= 3).sum() > 5
    assert not np.isin(counts, (1, 2)).any()
    assert study.folder.summary()["balanced_accuracy"] is not None


def test_a_site_that_allows_them_shows_that_the_check_can_fail(hospitals, tmp_path):
    study = Study(tmp_path / "run", hospitals("A", min_count=1), "vpt").run()
    assert {1, 2} <= set(unmasked_counts(study))
    assert not study.folder.summary()["mean_of_sites"]


@pytest.fixture(scope="module")
def test_images(tables):
    """One table of the test images of three hospitals."""
    rows = ["image,label,patient_id"]
    for name in "ABC":
        cells = (line.split(",") for line in tables[name].read_text().splitlines()[1:])
        rows += [f"{name}/{c[0]},{c[1]},{name}{c[2]}" for c in cells if c[3] == "test"]
    (path := tables["A"].parents[1] / "test.csv").write_text("\n".join(rows))
    return path


@pytest.mark.parametrize("method", [*METHODS, "oneshot"])
def test_three_sites_have_the_scores_that_evaluate_gives(hospitals, test_images, tmp_path, method):
    rules = {"feature_sums": "clear"} if method in ("hybrid", "oneshot") else {}
    study = Study(tmp_path / "run", hospitals("ABC", **rules), method).run()
    summary, pooled = study.folder.summary(), study.folder.evidence()["pooled"]
    expected = api.load_model(study.folder.model_path).evaluate(test_images).scores
    assert (summary["mean_of_sites"], summary["without_counts"]) == (False, [])
    assert list(map(tuple, summary["confusion"])) == list(map(tuple, expected["confusion"]))
    for name in ("patients", "balanced_accuracy", "auroc", "brier", "ece", "worst_class_ece"):
        assert pooled[name] == pytest.approx(expected[name], abs=1e-4)
    for name, own in pooled["per_class"].items():
        assert own["expected"] == pytest.approx(expected["per_class"][name]["expected"], abs=1e-3)
    for own in summary["sites"].values():
        assert own["global"]["accuracy"] == round(own["global"]["accuracy"], 2)
        assert own["global"]["intervals"]["accuracy"]
    assert len(study.folder.evidence()["sites"]) == 3


@pytest.mark.parametrize("method", ["oneshot", "vpt"])
def test_personal_models_do_not_sort_a_masked_total_by_site(tmp_path, monkeypatch, method):
    """Where the classes look alike, each site's model answers with that site's commonest class.

    That column of a total would be the site's own counts, with its one test patient of red_wine.
    """
    for name in CLASSES:
        monkeypatch.setitem(COLOURS, name, (120, 120, 120))
    sites = []
    for seed, name in enumerate(CLASSES[:3]):
        counts = {name: 80, "red_wine": 4}
        table = write_patients(tmp_path / f"data{seed}", counts, seed, columns)
        sites.append(Hospital(name, table, tmp_path / name, feature_sums="clear"))
    study = Study(tmp_path / "run", sites, method).run()
    summary = study.folder.summary()
    assert (summary["mean_of_sites"], summary["personal"]["confusion"]) == (False, [])
    sent = [from_record(reply.content["arrays"]).keys() for _, _, reply in study.grid.traffic]
    assert any("global" in names for names in sent)
    assert not any("personal" in names for names in sent)
    own = [site["personal"]["accuracy"] for site in summary["sites"].values()]
    assert summary["personal"]["accuracy"] == pytest.approx(np.mean(own))
    assert "The personal scores are means" in api.load_run(study.folder.path).report().read_text()


def test_the_report_and_the_dashboard_show_each_site(hospitals, tmp_path):
    study = Study(tmp_path / "run", hospitals("ABC"), "vpt").run()
    page = api.load_run(study.folder.path).report().read_text()
    assert "sent no counts" not in page
    assert "were not added up" not in page
    gauges = {each.name: each for each in RunsCollector(tmp_path, api.Observer()).collect()}
    scored = gauges["fedprompt_site_validation_score_ratio"].samples
    assert {sample.labels["site"] for sample in scored} == {*"ABC"}


def test_two_sites_give_a_calibrated_model_and_the_mean_of_their_scores(hospitals, tmp_path):
    asked = {"evidence.subgroups": ["sex"], "evidence.flag": "amber"}
    study = Study(tmp_path / "run", hospitals("AB"), "vpt", asked).run()
    run, evidence = api.load_run(study.folder.path), study.folder.evidence()
    own = [site["global"]["balanced_accuracy"] for site in run.summary["sites"].values()]
    assert run.summary["balanced_accuracy"] == pytest.approx(np.mean(own))
    aurocs = [site["auroc"] for site in evidence["sites"].values()]
    assert evidence["pooled"]["auroc"] == pytest.approx(np.mean(aurocs))
    assert evidence["pooled"]["subgroups"]["sex: male"]["patients"] == 20
    assert evidence["pooled"]["per_class"]["red_wine"]["sensitivity"] is None
    assert run.model().calibration.operating_point
    assert "mean of each site&#39;s own rounded scores" in run.report().read_text()


def test_an_absent_site_neither_stalls_training_nor_leaves_two_totals(hospitals, tmp_path):
    study = Study(tmp_path / "run", hospitals("ABCD"), "vpt", {"rounds": 3})

    def drop_out(site, request, reply):
        is_due = holds(request.content, EvaluateQuery) and '"round":2' in str(
            request.content["body"]
        )
        if site == 3 and is_due:
            return Message(pack(FailureReply(failure="site-error")), reply_to=request)
        return reply

    rounds = study.run(drop_out).folder.rounds()
    assert [each["validation"]["mean_of_sites"] for each in rounds] == [False, True, False]
    assert all(each["accepted"] == 4 and each["validation"]["accuracy"] for each in rounds)
    asked = (json.loads(request.content["body"]["json"]) for _, request, _ in study.grid.traffic)
    assert {tuple(each["roster"]) for each in asked if each["masking"]} == {(*"ABCD",)}


def test_a_total_with_one_more_site_needs_a_decision_and_the_study_goes_on(hospitals, tmp_path):
    sites = hospitals("ABCD")
    Study(tmp_path / "three", sites[:3], "vpt").run()
    summary = (four := Study(tmp_path / "four", sites, "vpt").run()).folder.summary()
    assert summary["mean_of_sites"]
    assert any("approve at A, B, C" in note for note in summary["notes"])
    for _ in range(2):  # The new site is asked once the others have agreed to take part.
        for site in sites:
            for asked in (p for p in api.proposals(site.state) if p.verdict == "waiting"):
                api.approve(site.state, asked.code)
        assert not four.folder.is_finished(four.folder.info().study)
        four.run()
    assert not four.folder.summary()["mean_of_sites"]
    assert not Study(tmp_path / "again", sites[:3], "vpt").run().folder.summary()["mean_of_sites"]


def test_a_site_that_allows_exact_counts_does_not_lift_its_peers_masks(hospitals, tmp_path):
    sites = [*hospitals("AB", min_count=1), *hospitals("C")]
    assert not Study(tmp_path / "all", sites, "vpt").run().folder.summary()["mean_of_sites"]
    assert Study(tmp_path / "two", sites[:2], "vpt").run().folder.summary()["mean_of_sites"]


def test_nor_does_a_site_hide_among_two_that_gave_theirs_in_the_clear(hospitals, tmp_path):
    sites = [*hospitals("AB", min_count=1), *hospitals("C")]
    assert not Study(tmp_path / "two", sites[:2], "vpt").run().folder.summary()["mean_of_sites"]
    assert Study(tmp_path / "all", sites, "vpt").run().folder.summary()["mean_of_sites"]


def test_the_counts_for_a_calibration_cannot_be_subtracted_from_a_total(hospitals, tmp_path):
    study = Study(tmp_path / "run", hospitals("AB"), "vpt").run()
    sent = (from_record(reply.content["arrays"]) for _, _, reply in study.grid.traffic)
    counts = [decode(arrays["images"]).tolist() for arrays in sent if "known" in arrays]
    assert counts == [[9, 6, 3, 0, 18]] * 2, "each site has 10, 6, 3 and 1"


def test_an_alias_adds_no_small_count_to_a_known_one(tmp_path):
    table = write_patients(tmp_path / "data", LONG_TAIL, 0, columns)
    site = [Hospital("A", table, tmp_path / "A")]
    apart = Study(tmp_path / "apart", site, "zeroshot").run().folder.summary()["train_counts"]
    merged = Study(tmp_path / "merged", site, "zeroshot", {"data.aliases": {"red_wine": "amber"}})
    assert apart == [20, 12, 6, 3], "it has 2 of the last"
    assert merged.run().folder.summary()["train_counts"] == [23, 12, 6, 0]


def test_a_site_s_mean_over_classes_leaves_out_a_class_of_one(hospitals, tmp_path):
    study = Study(tmp_path / "run", hospitals("A", min_subgroup=3), "vpt").run()
    own, summary = study.folder.evidence()["sites"]["A"], study.folder.summary()
    told = [each["sensitivity"] for each in own["per_class"].values()]
    assert len(told) == 3
    assert own["balanced_accuracy"] == pytest.approx(np.mean(told), abs=0.011)
    assert summary["balanced_accuracy"] == own["balanced_accuracy"]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 6)), max_size=30), st.integers(1, 4))
def test_a_coarse_histogram_keeps_all_images_and_only_moves_them_down(images, fewest):
    bins, patients = np.array(images, int).reshape(-1, 2).T
    counts = coarse_histogram(bins, patients, 10, fewest)
    assert counts.sum() == (len(bins) if len({*patients}) >= fewest else 0)
    assert not ((counts > 0) & (counts < fewest)).any()
    assert not counts.any() or (counts.cumsum() >= np.bincount(bins, minlength=10).cumsum()).all()


def test_the_mean_of_two_tables_has_a_narrower_interval_than_either():
    def table(images, *score):
        return Table(np.full((3, 1, 3), score), np.array([images] * 2), np.array([images] * 2))

    found = mean_table([table(10, 0.5, 0.1, 0.9), table(30, 0.9, 0.8, 0.9)]).scores[-1, 0]
    assert found == pytest.approx([0.8, 0.8 - np.hypot(0.1, 0.075), 0.9])
