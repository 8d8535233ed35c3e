"""All that a site sends in a private study has noise and is paid for, or is the same anyway."""

import csv
import json
import shutil

import numpy as np
import pytest

from commands import fedprompt
from fedprompt import api
from fedprompt.client import app
from fedprompt.client.gate.audit_log import AuditLog
from fedprompt.client.gate.policy import PRESETS, Policy
from fedprompt.client.gate.release import Answer
from fedprompt.client.privacy import randomness
from fedprompt.client.privacy.ledger import Ledger
from fedprompt.client.privacy.reconciling import rebuilt
from fedprompt.common.queries.evaluation import (
    EvaluateQuery,
    EvaluateReply,
    ScoreQuery,
    SiteScoresQuery,
)
from fedprompt.common.queries.greeting import HelloQuery
from fedprompt.common.wire.messages import pack
from hospitals import Hospital, Study, write_patients
from learning import samples_of
from release_0_2 import copied
from sites import Visit, seed_the_noise
from studies import Federation, study

PRIVATE = {"privacy.epsilon": 8}
STRICT = PRESETS["strict"].model_dump(exclude_defaults=True)

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order")


@pytest.fixture
def visit(tiny, pictures, tmp_path):
    def visit(settings=None, every=2, **rules):
        chosen = study("promptfl", PRIVATE | {"rounds": 2} | (settings or {}))
        return Visit(tiny, tmp_path / "state", samples_of(pictures, every=every), chosen, **rules)

    return visit


@pytest.fixture(scope="module")
def tables(tmp_path_factory):
    """Two cohorts that have only their classes in common. The second has three images a patient."""
    root = tmp_path_factory.mktemp("cohorts")
    return [
        write_patients(root / "few", {"amber": 14, "blue": 9, "green": 1}, 0),
        write_patients(
            root / "many",
            {"amber": 21, "blue": 30, "red_wine": 9},
            1,
            lambda number: {"patient_id": number // 3},
        ),
    ]


@pytest.mark.parametrize("method", ["capt", "fedmgp", "hybrid", "oneshot"])
def test_no_message_of_a_strict_site_depends_on_its_data_but_through_the_noise(
    tables, tmp_path, monkeypatch, method
):
    """Each noised sum is made to come out the same, whatever it was of. So must every message."""

    class Drowning(np.ndarray):
        def __array_ufunc__(self, ufunc, how, *inputs, **more):
            own = [np.asarray(each) for each in inputs if isinstance(each, Drowning)]
            plain = [np.asarray(each) for each in inputs]
            return own[0][()] if ufunc is np.add else ufunc(*plain).view(Drowning)

    def gaussian(deviation, *shape):
        values = 40 + 10 * np.random.default_rng(0).random(shape)
        return [values.view(Drowning).reshape(())] if shape == (1,) else values.view(Drowning)

    def backward(learner, state, batch, received, noise, expected):
        for prompt in state.prompts.values():
            prompt.grad = noise / expected * prompt.detach().cos()

    monkeypatch.setattr(randomness, "gaussian", gaussian)
    monkeypatch.setattr("fedprompt.client.training.noised_backward", backward)
    sent = []
    for number, table in enumerate(tables):
        seed_the_noise(monkeypatch)
        site = Hospital("A", table, tmp_path / f"state{number}", feature_sums="clear", **STRICT)
        site.key = sent[0][0].key if sent else site.key
        run = Study(tmp_path / str(number) / "run", [site], method, PRIVATE | {"rounds": 2}).run()
        sent.append((site, run.replies()))
    assert sent[0][1] == sent[1][1]
    assert len(sent[0][1]) >= 5

    ledger, (audited,) = Ledger.read(site.state), api.audit(site.state).studies
    assert 7.9 < audited.epsilon == ledger.epsilon == run.folder.summary()["epsilon"] <= 8
    assert all(ledger.studies[audited.id].parts().values())
    assert {*audited.contents} - {"first prompts", "group scores"} == {
        what for what in audited.contents if what.startswith("noised")
    }
    assert rebuilt(AuditLog(site.state).surviving(), site.policy, Ledger()) == ledger


def test_a_class_of_one_shows_in_no_refusal(tables, tmp_path, monkeypatch):
    with tables[0].open() as file:
        rows = list(csv.reader(file))
    without = shutil.copytree(tables[0].parent, tmp_path / "without") / "labels.csv"
    with without.open("w", newline="") as file:
        csv.writer(file).writerows(row for row in rows if "green" not in row)
    (without.parent / rows[-1][0]).unlink()
    monkeypatch.setattr(randomness, "gaussian", lambda _, *shape: np.full(shape, -99.0))
    for case, classes in enumerate((["amber", "blue"], ["green", "red_wine"], ["green", "blue"])):
        for number, table in enumerate((tables[0], without)):
            folder = tmp_path / f"{case}-{number}"
            site = Hospital("A", table, folder / "state", **STRICT)
            with pytest.raises(api.RunError, match="declined:min_train_images: A"):
                Study(folder / "run", [site], "vpt", PRIVATE | {"classes": classes}).run()
            assert len(Ledger.read(site.state).charges()) == 1
            assert rebuilt(AuditLog(site.state).surviving(), site.policy, Ledger()).epsilon > 0


def test_a_study_cannot_drop_a_class_to_see_whether_its_cohort_changes(visit):
    assert visit().hello()[0].epsilon
    for change in ({"classes": ["amber", "blue"]}, {"data.aliases": {"green": "blue"}}):
        assert visit(change).hello() == "bad-request"


def test_the_size_is_noised_once_and_decides_the_steps_and_the_refusals(visit, monkeypatch):
    gaussian = randomness.gaussian
    monkeypatch.setattr(
        randomness, "gaussian", lambda s, *shape: [61] if shape == (1,) else gaussian(s, *shape)
    )
    site = visit(every=30)
    assert (site.hello()[0].train_images, site.train()[0].examples) == (4 + 61, 65)
    size, first_round = Ledger.read(site.folder).charges()
    assert (size[1:], first_round[1:]) == ((1, 1), (32 / 65, 3))
    assert visit(min_train_images=66).hello() == "declined:min_train_images"
    assert visit(every=1).hello()[0].train_images == 65


def test_a_study_that_awaits_approval_has_cost_nothing(visit):
    site = visit(approval=True)
    assert site.hello() == "declined:awaiting_approval"
    assert Ledger.read(site.folder).charges() == []


def test_scores_are_drawn_once_and_each_part_has_the_whole_epsilon(visit):
    site = visit(max_epsilon=8, min_count=1)
    first = site.evaluate("test")[0]
    ledger = Ledger.read(site.folder)
    assert 7.9 < first.noise.epsilon == first.epsilon <= 8
    assert site.evaluate("test")[0] == first
    assert visit({"privacy.epsilon": 9}, min_count=1).evaluate("test")[0] == first
    assert Ledger.read(site.folder) == ledger

    def other_model(part, shift):
        query = EvaluateQuery(**site._heading(), round=2, part=part, models=("global",))
        return site.send(pack(query, site.prompts(shift)), "evaluate", EvaluateReply)

    assert other_model("test", 0.1) == "declined:study_epsilon"
    assert site.evaluate("validation")[0].noise.epsilon < other_model("validation", 0)[0].epsilon
    assert other_model("validation", 0.1) == "declined:study_epsilon"
    assert [site.train(number, number - 1)[0].round for number in (1, 2)] == [1, 2]
    assert 7.9 < api.audit(site.folder).epsilon <= 8

    ledger = Ledger.read(site.folder)
    assert rebuilt(AuditLog(site.folder).surviving(), site.policy, Ledger()) == ledger
    unpaid = {key: each.model_copy(update={"test": ()}) for key, each in ledger.studies.items()}
    Ledger(studies=unpaid).write(site.folder)
    with pytest.raises(api.RunError, match="has lost charges"):
        api.audit(site.folder)


def test_a_patient_pays_in_one_part_only(visit, monkeypatch):
    """This site's three parts have the same images."""
    monkeypatch.setattr(randomness, "gaussian", lambda _, *shape: np.zeros(shape))
    site = visit(min_count=1)
    assert site.hello()[0].train_images == 60
    assert [site.evaluate(part)[0].confusions for part in ("validation", "test")] == [
        {"global": []}
    ] * 2


def test_near_the_site_s_limit_the_scores_take_more_noise(visit):
    rules = {"max_epsilon": 8, "total_epsilon": 11}
    first, second = (visit(study_id=name, **rules).evaluate()[0] for name in "ab")
    assert second.noise.multiplier > first.noise.multiplier
    assert 10.9 < Ledger.read(visit().folder).epsilon <= 11
    assert visit(study_id="c", **rules).evaluate() == "declined:total_epsilon"


def test_a_model_that_overflows_gets_an_answer_like_any_other(visit):
    site = visit()
    query = EvaluateQuery(**site._heading(), round=2, part="test", models=("global",))
    assert site.send(pack(query, site.prompts(3e38)), "evaluate", EvaluateReply)[0].noise


def test_the_gate_refuses_what_gets_no_noise(visit, monkeypatch):
    site = visit(min_count=1)
    for query in (
        ScoreQuery(**site._heading(), round=2, part="test", question={"kind": "cases"}),
        SiteScoresQuery(**site._heading(), round=2, calibration=None),
    ):
        assert site.send(pack(query, site.prompts()), "query", query.reply_type) == "bad-request"
    hello = site.hello()[0]
    exact = EvaluateReply(round=1, confusions={"global": [(0, 0, 60)]}, epsilon=8)
    monkeypatch.setitem(app.ANSWERS, EvaluateQuery, lambda *_: Answer(exact, {}))
    assert site.evaluate() == "site-error"
    for change in ({"train_images": hello.train_images + 1}, {"label_counts": (15,) * 4}):
        answer = Answer(hello.model_copy(update=change), {})
        monkeypatch.setitem(app.ANSWERS, HelloQuery, lambda *_, answer=answer: answer)
        assert site.hello() == "site-error"


def test_a_ledger_of_release_0_2_keeps_its_charges_and_says_its_unit(tiny, pictures, tmp_path):
    state = copied("federation/state/south", tmp_path)
    (old,) = json.loads((state / "privacy.json").read_text())["studies"].values()
    assert rebuilt(AuditLog(state).surviving(), Policy(), Ledger()) == Ledger.read(state)
    for path in (state / "releases").iterdir():
        path.unlink()
    site = Visit(tiny, state, samples_of(pictures), study("vpt", PRIVATE | {"rounds": 1}))
    site.policy = Policy(max_epsilon=8)
    assert site.hello() == "declined:total_epsilon"
    site.policy = Policy(max_epsilon=8, total_epsilon=12)
    assert site.train()[0].epsilon <= 8
    found = api.audit(state)
    units = {each.name: (each.privacy_unit, each.epsilon) for each in found.studies if each.epsilon}
    assert (units["private"], units["study"][0]) == (("image", old["epsilon"]), "patient")
    assert (found.privacy_unit, api.site_status(state)["privacy_unit"]) == ("image", "image")
    assert found.epsilon > 10
    shown = fedprompt("audit", state).stdout
    assert all(text in shown for text in ("one image\n", "one patient\n", "patient with one image"))


@pytest.mark.parametrize(
    ("policy", "said"), [(None, "The scores are exact"), ("strict", "The scores are noised")]
)
def test_the_report_says_whether_the_scores_have_noise(
    pictures, tmp_path, monkeypatch, policy, said
):
    seed_the_noise(monkeypatch)
    settings = PRIVATE | {"partition.clients": 3, "partition.scheme": "iid", "rounds": 1}
    Federation(tmp_path / "run", pictures, "vpt", settings | {"partition.policy": policy}).run()
    run = api.load_run(tmp_path / "run")
    assert (run.summary["privacy_unit"], run.summary["missing"]) == ("patient", {})
    assert (
        (run.summary["score_noise"] is None) == (run.summary["auroc"] is not None) == (not policy)
    )
    assert run.summary["confusion"]
    assert said in run.report().read_text()
