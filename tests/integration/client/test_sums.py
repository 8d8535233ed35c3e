"""What a site lets out of its features, and what it refuses."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fedprompt import api
from fedprompt.client.answers.sums import add_gaussian_noise, sum_features
from fedprompt.client.gate.audit_log import AuditLog
from fedprompt.client.gate.policy import Policy, read_policy
from fedprompt.client.privacy import randomness
from fedprompt.client.privacy.ledger import Ledger
from fedprompt.client.privacy.reconciling import rebuilt
from fedprompt.common.queries.evaluation import ScoreQuery, ScoreReply
from fedprompt.common.queries.sums import SumQuery
from fedprompt.common.statistics.discriminant import triangle
from fedprompt.common.statistics.fixed_point import decode
from fedprompt.common.wire.messages import pack
from learning import make_learner, samples_of
from pictures import CLASSES
from sites import Visit
from studies import study

WEIGHTS = {"class_weights": np.float32([0.1, 0.3, 0.5, 0.9])}
SUMMING = [("oneshot", {}), ("fedmap", {"anchors": "measured"})]


def visit(tiny, folder, samples, settings=None, method="oneshot", **rules):
    rules = {"feature_sums": "clear"} | rules
    return Visit(tiny, folder, samples, study(method, settings), **rules)


@pytest.mark.parametrize(("method", "settings"), SUMMING)
def test_a_policy_that_does_not_name_them_permits_no_sums(
    tiny, pictures, tmp_path, method, settings
):
    (tmp_path / "old.toml").write_text(f'format = 1\nmethods = ["{method}"]')
    rules = read_policy(tmp_path / "old.toml").model_dump()
    site = Visit(tiny, tmp_path, samples_of(pictures), study(method, settings), **rules)
    assert site.hello() == site.sums("classes") == "declined:feature_sums"


@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        ({"feature_sums": "masked"}, "feature_sums"),
        ({"label_counts": False}, "label_counts"),
        ({"max_values": 2000}, "max_values"),
        ({"min_summed_images": 121}, "min_summed_images"),
        ({"min_summed_class": 31}, "min_summed_images"),
    ],
)
def test_each_rule_declines_at_the_greeting_and_later(tiny, pictures, tmp_path, rules, reason):
    site = visit(tiny, tmp_path, samples_of(pictures), **rules)
    assert site.hello() == site.sums("moments", WEIGHTS) == f"declined:{reason}"


@pytest.mark.parametrize(
    ("method", "settings", "kind", "arrays"),
    [
        ("fedmap", {}, "classes", {}),
        ("fedmap", {"anchors": "measured"}, "moments", WEIGHTS),
        ("oneshot", {}, "moments", {}),
        ("oneshot", {}, "moments", {"class_weights": np.float32([1, 1, 1, 2])}),
        ("oneshot", {"privacy.epsilon": 8}, "moments", WEIGHTS),
    ],
)
def test_sums_that_the_study_has_no_use_for_are_refused(
    tiny, pictures, tmp_path, method, settings, kind, arrays
):
    site = visit(tiny, tmp_path, samples_of(pictures), settings, method)
    assert site.sums(kind, arrays) == "bad-request"


def test_a_class_of_too_few_patients_is_in_no_sum_and_the_log_names_the_rest(
    tiny, pictures, tmp_path
):
    samples = [
        replace(s, group=f"patient {i % 2}") if s.label == "blue" else s
        for i, s in enumerate(samples_of(pictures))
    ]
    site = visit(tiny, tmp_path, samples)
    reply, sent = site.sums("moments", WEIGHTS)
    assert (reply.examples, decode(sent["counts"]).tolist()) == (90, [30, 0, 30, 30])
    learner = make_learner(tiny, site.study)
    others = [s for s in samples if s.label != "blue"]
    features = learner.summed_features(others).double().numpy()
    weights = WEIGHTS["class_weights"][learner.task.class_indices(s.label for s in others)]
    expected = ((features.T * weights) @ features)[triangle(sum(reply.widths))]
    np.testing.assert_allclose(decode(sent["gram"]), expected, atol=1e-10)
    assert not sent["sums"][1].any()
    contents = api.audit(tmp_path).studies[0].contents
    assert contents["exact sums of features"] == contents["exact sums of products of features"] == 1


@pytest.mark.parametrize("kind", ["mean", "classes", "moments"])
@pytest.mark.parametrize("radius", [1e-3, 0.0])
@pytest.mark.parametrize("task", ["single-label", "multi-label"])
def test_one_image_moves_private_sums_by_no_more_than_the_noise_allows_for(
    tiny, pictures, monkeypatch, kind, radius, task
):
    learner = make_learner(tiny, study("oneshot", {"privacy.epsilon": 8, "task": task}))
    query = SumQuery(study_id="a" * 32, study=learner.study, kind=kind)
    frame = {"centre": np.full(learner.summed_width, 9, "f"), "radius": np.float32([radius])}
    weights = WEIGHTS if task == "single-label" else {"class_weights": np.full(9, 0.7, "f")}
    given = {} if kind == "mean" else weights | frame
    monkeypatch.setattr(randomness, "gaussian", lambda deviation, *shape: np.full(shape, deviation))
    for sample in samples_of(pictures, every=30):
        sample = replace(sample, findings=(sample.label, "blue"))
        own = sum_features(kind, learner, [sample], learner.tensors(given), lambda *_: None)
        noised = add_gaussian_noise(own, query, given, 1.0)
        length = sum(((own[k] / (noised[k] - own[k])) ** 2).sum() for k in own) ** 0.5
        assert length == pytest.approx(1 if radius or kind == "mean" else 0.2, abs=1e-3)
        assert length <= 1 + 1e-9


@pytest.mark.parametrize("task", ["single-label", "multi-label"])
@pytest.mark.parametrize("kind", ["mean", "classes", "moments"])
@settings(max_examples=12, deadline=None, suppress_health_check=list(HealthCheck))
@given(data=st.data())
def test_one_patient_moves_private_sums_by_no_more_than_the_noise_allows_for(
    tiny, pictures, monkeypatch, kind, task, data
):
    learner = make_learner(tiny, study("oneshot", {"privacy.epsilon": 8, "task": task}))
    query = SumQuery(study_id="a" * 32, study=learner.study, kind=kind)
    groups, some = learner.task.groups, st.sampled_from(samples_of(pictures, every=15))
    weights = st.lists(st.floats(0, 0.9), min_size=groups, max_size=groups)
    asked = {"centre": np.zeros(learner.summed_width, "f"), "radius": np.float32([0.1])}
    asked["class_weights"] = np.float32(data.draw(weights))
    rows = st.lists(st.tuples(some, st.sampled_from("ab"), st.sets(st.sampled_from(CLASSES))))
    samples = [replace(s, group=g, findings=tuple(f)) for s, g, f in data.draw(rows)]
    monkeypatch.setattr(randomness, "gaussian", lambda deviation, *shape: np.full(shape, deviation))
    monkeypatch.setattr("fedprompt.client.answers.sums._CHUNK", 3)
    monkeypatch.setattr("fedprompt.client.answers.sums.BATCH_SIZE", 3)
    whole, others = (
        sum_features(kind, learner, each, learner.tensors(asked), lambda *_: None)
        for each in (samples, [sample for sample in samples if sample.group != "a"])
    )
    noised = add_gaussian_noise(whole, query, asked, 1.0)
    moves = [(whole[k] - others[k]) / (noised[k] - whole[k]) for k in whole]
    assert sum((move**2).sum() for move in moves) ** 0.5 <= 1 + 1e-4
    assert learner.task.image_count(whole["counts"] + 1e-6) == len({s.group for s in samples})


def test_private_sums_are_drawn_once_paid_for_and_found_again_in_the_log(tiny, pictures, tmp_path):
    site = visit(tiny, tmp_path, samples_of(pictures), {"privacy.epsilon": 4})
    reply, mean = site.sums("mean")
    np.testing.assert_equal(site.sums("mean")[1], mean)
    asked = WEIGHTS | {"centre": np.zeros(sum(reply.widths), "f"), "radius": np.float32([1])}
    asked["class_weights"] = asked["class_weights"] / 2
    assert 3.9 < site.sums("moments", asked)[0].epsilon <= 4
    assert site.sums("moments", asked | {"radius": np.float32([2])}) == "declined:study_epsilon"
    candidate = {"weights": np.zeros((1, 4, sum(reply.widths)), "f"), "bias": np.zeros((1, 4), "f")}
    assert site.sums("losses", candidate | {"class_weights": np.zeros(4, "f")}) == "bad-request"
    ledger = Ledger.read(tmp_path)
    assert len(ledger.charges()) == 3
    assert rebuilt(AuditLog(tmp_path).surviving(), Policy(), Ledger()) == ledger


def test_a_study_goes_on_with_changed_images_once_it_has_its_sums(tiny, pictures, tmp_path):
    site = visit(tiny, tmp_path, samples_of(pictures), {"anchors": "measured"}, "vpt")
    site.sums("classes")
    site.samples = site.samples[1:]
    assert site.hello()[0].train_images == 119
    assert site.sums("classes") == "declined:overlap"


def test_a_private_study_gets_nothing_to_calibrate_on(tiny, pictures, tmp_path):
    site = visit(tiny, tmp_path, samples_of(pictures), {"privacy.epsilon": 8}, "vpt")
    request = ScoreQuery(
        study_id=site.study_id,
        study=site.study,
        round=1,
        part="validation",
        question={"kind": "cases"},
    )
    assert site.send(pack(request, site.prompts()), "query", ScoreReply) == "bad-request"


def test_no_training_without_the_anchors_that_the_study_has_measured(tiny, pictures, tmp_path):
    site = visit(tiny, tmp_path, samples_of(pictures), {"anchors": "measured"}, "vpt")
    assert site.train() == site.evaluate() == "bad-request"
