"""Scores from sites' sums, against scikit-learn on the pooled cases and against a known truth."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit, ndtri, softmax
from sklearn import metrics
from sklearn.linear_model import LogisticRegression

from fedprompt.common.errors import InputError
from fedprompt.common.statistics import fixed_point
from fedprompt.common.statistics.calibration import Calibration
from fedprompt.common.statistics.evidence import subgroups
from fedprompt.common.statistics.evidence.assessing import assess
from fedprompt.common.statistics.evidence.calibrating import calibrate
from fedprompt.common.statistics.evidence.cases import Cases
from fedprompt.common.statistics.evidence.questions import Question
from fedprompt.common.tasks.multi_label import MultiLabel
from fedprompt.common.tasks.single_label import SingleLabel


def drawn(random, patients, shares=(0.6, 0.3, 0.1), scale=1.0, most_images=4, alike=0.8):
    """A patient's images share their class and much of their error."""
    owners = np.repeat(np.arange(patients), random.integers(1, most_images + 1, patients))
    targets = random.choice(len(shares), patients, p=shares)[owners]
    noise = alike * random.normal(size=(patients, len(shares)))[owners]
    noise += (1 - alike**2) ** 0.5 * random.normal(size=noise.shape)
    logits = scale * (1.5 * np.eye(len(shares))[targets] + noise)
    task = SingleLabel("abcd"[: len(shares)])
    return Cases(task, logits, random.normal(size=(len(owners), 32)), targets, owners, ())


def federated(cases, sites):
    """As the coordinator asks, with sums in fixed point."""
    held = [cases.only(cases.patients % sites == site) for site in range(sites)]

    def ask(question, arrays):
        answers = [each.answer(question, arrays) for each in held]
        edges = arrays["edges"].shape[1] if "edges" in arrays else 0
        shapes = question.sent_shapes(cases.logits.shape[1], edges)
        assert {name: value.shape for name, value in answers[0].items()} == shapes
        sums = {k: sum(fixed_point.encode(each[k]) for each in answers) for k in shapes}
        return {name: fixed_point.decode(total) for name, total in sums.items()}

    return ask


def scored(cases, sites=1, calibration=None):
    task = cases.task
    return assess(federated(cases, sites), task, calibration).record(task, ())


@settings(max_examples=40)
@given(
    st.integers(0, 10**6),
    st.sampled_from([3, 20, 400]),
    st.sampled_from([(0.5, 0.5), (0.6, 0.3, 0.1), (0.7, 0.29, 0.0, 0.01)]),
    st.sampled_from([0.003, 1, 4]),
    st.integers(1, 6),
    st.booleans(),
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_federated_scores_are_those_of_the_pooled_cases(seed, patients, shares, scale, sites, ties):
    cases = drawn(np.random.default_rng(seed), patients, shares, scale)
    if ties:
        cases = replace(cases, logits=cases.logits[cases.patients // 2])
    found, p, true = scored(cases, sites), softmax(cases.logits, axis=1), cases.targets
    labels, said = list(range(len(shares))), p.argmax(1)
    bins = np.minimum(p.max(1) * 15, 14).astype(int)
    expected = {
        "accuracy": metrics.accuracy_score(true, said),
        "balanced_accuracy": metrics.balanced_accuracy_score(true, said),
        "brier": metrics.brier_score_loss(true, p, labels=labels),
        "ece": np.abs(np.bincount(bins, p.max(1) - (said == true))).sum() / len(true),
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-6)
    aurocs = []
    for index, own in enumerate(found["per_class"].values()):
        has, named = true == index, said == index
        expected = {
            "sensitivity": metrics.recall_score(has, named, zero_division=np.nan),
            "specificity": metrics.recall_score(~has, ~named, zero_division=np.nan),
            "ppv": metrics.precision_score(has, named, zero_division=np.nan),
            "npv": metrics.precision_score(~has, ~named, zero_division=np.nan),
            "auroc": np.nan,
            "average_precision": np.nan,
        }
        if 0 < has.sum() < len(has):
            aurocs.append(metrics.roc_auc_score(has, p[:, index]))
            expected["auroc"] = aurocs[-1]
            expected["average_precision"] = metrics.average_precision_score(has, p[:, index])
        expected = {name: None if np.isnan(value) else value for name, value in expected.items()}
        assert {name: own[name] for name in expected} == pytest.approx(expected, abs=0.002)
    assert found["auroc"] == (pytest.approx(np.mean(aurocs), abs=0.002) if aurocs else None)


def test_intervals_by_patient_cover_the_truth_95_times_in_100():
    def flat(record):
        rows = {"": record, **record["per_class"]}
        return {
            (k, n): (row[n], *row["intervals"][n])
            for k, row in rows.items()
            for n in row["intervals"]
        }

    random = np.random.default_rng(0)
    truth = {key: value for key, (value, *_) in flat(scored(drawn(random, 40_000))).items()}
    studies = [flat(scored(drawn(random, 250), 2)) for _ in range(1500)]
    covered = {
        key: np.mean([each[key][1] <= value <= each[key][2] for each in studies])
        for key, value in truth.items()
    }
    assert len(covered) == 23
    assert {key: share for key, share in covered.items() if not 0.92 <= share <= 0.98} == {}


def test_a_mean_over_classes_is_unsure_of_a_class_with_one_patient():
    cases = drawn(np.random.default_rng(0), 300)
    rare = cases.patients[cases.targets == 2][0]
    found = scored(cases.only((cases.targets < 2) | (cases.patients == rare)))
    low, high = found["intervals"]["balanced_accuracy"]
    assert found["per_class"]["c"]["patients"] == 1
    assert high - low > 0.25


@settings(max_examples=20)
@given(st.integers(0, 10**6), st.integers(1, 4))
def test_a_finding_that_is_not_known_is_left_out_of_its_scores(seed, sites):
    random = np.random.default_rng(seed)
    cases = drawn(random, 60)
    true = (cases.logits + random.normal(size=cases.logits.shape) > 0.8).astype(int)
    true[random.random(true.shape) < 0.2] = -1
    task = MultiLabel("abc")
    cases = replace(cases, task=task, targets=true)
    found, p = scored(cases, sites), 1 / (1 + np.exp(-cases.logits))
    pairs = [(own[own >= 0], stated[own >= 0]) for own, stated in zip(true.T, p.T, strict=True)]
    balanced = np.mean(
        [metrics.balanced_accuracy_score(own, stated > 0.5) for own, stated in pairs]
    )
    expected = {"images": len(true), "balanced_accuracy": balanced}
    expected["accuracy"] = np.mean((p > 0.5)[true >= 0] == true[true >= 0])
    for scores in (found, task.scores(task.confusion(true, task.decisions(cases.logits)))):
        assert {name: scores[name] for name in expected} == pytest.approx(expected)
    auroc = np.mean([metrics.roc_auc_score(*pair) for pair in pairs])
    assert found["auroc"] == pytest.approx(auroc, abs=0.002)
    assert found["brier"] == pytest.approx(metrics.brier_score_loss(true[true >= 0], p[true >= 0]))


@pytest.mark.parametrize("scale", [0.003, 1, 4, 12])
@pytest.mark.parametrize("patients", [60, 1500])
@pytest.mark.parametrize("is_multi", [False, True])
def test_calibration_by_class_is_that_of_the_single_predictions(scale, patients, is_multi):
    random = np.random.default_rng(patients)
    cases = drawn(random, patients, scale=scale)
    truth, task = cases.task.positives(cases.targets).astype(int), cases.task
    if is_multi:
        truth[random.random(truth.shape) < 0.2], task = -1, MultiLabel("abc")
        cases = replace(cases, task=task, targets=truth)
    calibration = Calibration(task=task.name, temperature=1.3, offsets=(0.4, 0, -1))
    logits = cases.logits / 1.3 + (0.4, 0, -1)
    found, risks = scored(cases, 3, calibration), expit(logits) if is_multi else softmax(logits, 1)
    for index, own in enumerate(found["per_class"].values()):
        known = truth[:, index] >= 0
        has, risk = truth[known, index], risks[known, index]
        others = 0 if is_multi else np.logaddexp.reduce(np.delete(logits, index, 1), 1)
        odds, bins = (logits[:, index] - others)[known], np.minimum(risk * 15, 14).astype(int)
        assert own["expected"] == pytest.approx(risk.sum())
        assert own["observed_over_expected"] == pytest.approx(has.sum() / risk.sum())
        assert own["ece"] == pytest.approx(np.abs(np.bincount(bins, risk - has)).sum() / len(has))
        rows = [
            ((bins == b).sum(), risk[bins == b].mean(), has[bins == b].mean())
            for b in np.unique(bins)
        ]
        np.testing.assert_allclose([[*row.values()] for row in own["risk_bins"]], rows, atol=1e-9)
        standard = ((odds - odds.mean()) / odds.std())[:, None]
        slope = LogisticRegression(C=1e12, tol=1e-10).fit(standard, has).coef_.item() / odds.std()
        assert own["calibration_slope"] == pytest.approx(slope, rel=0.01)
    assert found["worst_class_ece"] == max(own["ece"] for own in found["per_class"].values())


def one_image_each(logits, targets):
    task = SingleLabel("abcdefghij"[: logits.shape[1]])
    return Cases(task, logits, np.zeros((len(logits), 32)), targets, np.arange(len(logits)), ())


def test_a_risk_of_56_percent_where_44_are_observed_is_off_by_12_points():
    stated = np.repeat([0.45, 0.7], [500, 400])
    targets = np.zeros(900, int)
    targets[:165], targets[500:730] = 1, 1
    found = scored(one_image_each(np.log(np.column_stack([1 - stated, stated])), targets))
    own = found["per_class"]["b"]
    assert (own["ece"], own["observed_over_expected"]) == pytest.approx((110 / 900, 395 / 505))


@pytest.mark.parametrize("classes", [2, 3, 10])
@pytest.mark.parametrize("swapped", [0, 1])
def test_the_mean_of_near_perfect_classes_is_as_sure_as_they_are(classes, swapped):
    targets = np.arange(36 * classes) % classes
    logits = 9 * np.eye(classes)[targets] + np.random.default_rng(0).normal(
        size=(len(targets), classes)
    )
    logits[:swapped, 1] = logits[:swapped, 0] + 7
    found = scored(one_image_each(logits, targets))
    for mean, score in (
        ("auroc",) * 2,
        ("average_precision",) * 2,
        ("balanced_accuracy", "sensitivity"),
    ):
        low, high = found["intervals"][mean]
        lowest = np.mean([own["intervals"][score][0] for own in found["per_class"].values()])
        assert 0.85 < lowest - 1e-6 <= low < found[mean] <= high <= 1
    if classes == 2:
        for own in found["per_class"].values():
            assert own["intervals"]["auroc"] == pytest.approx(found["intervals"]["auroc"], abs=1e-3)
    assert swapped or found["per_class"]["a"]["calibration_slope"] is None


@pytest.mark.parametrize("few", [5, 10, 20])
@pytest.mark.parametrize("are_positive", [True, False])
def test_the_interval_of_auroc_holds_with_few_cases_or_few_controls(few, are_positive):
    """Each of 600 findings is a study of its own. The few vary twice as much as the many."""
    logits = np.random.default_rng(few).normal(size=(few + 100, 600))
    logits[:few] = 2 * logits[:few] + ndtri(0.95) * 5**0.5
    truth = np.zeros(logits.shape, int)
    truth[:few] = 1
    logits, truth = (logits, truth) if are_positive else (-logits, 1 - truth)
    cases = replace(one_image_each(logits, truth), task=MultiLabel([*map(str, range(600))]))
    low, high = assess(cases.answer, cases.task, None).tables[0].scores[:600, -3, 1:].T
    assert 0.93 < np.mean((low <= 0.95) & (high >= 0.95)) < 0.99


@pytest.mark.parametrize("train_counts", [[600, 100, 300], [100, 110, 900], [5000, 5400, 5800]])
def test_a_label_is_never_commoner_than_the_most_probable_class(train_counts):
    cases = drawn(np.random.default_rng(0), 300, (0.35, 0.45, 0.2))

    def commoner_labels(told):
        counts = cases.answer(Question(kind="cases"), {})
        calibration = calibrate(cases.answer, counts, cases.task, 1, False, None, told)
        chosen = [each.argmax(1) for each in (cases.logits, calibration.apply(cases.logits))]
        return (np.subtract(*np.array(train_counts)[chosen]) > 0).sum(), calibration.notes[0]

    assert commoner_labels(None)[0] > 0
    count, note = commoner_labels(train_counts)
    assert count == 0
    assert "disagree on which of these classes is more common" in note


def test_shares_that_agree_with_the_training_images_stay():
    cases = drawn(np.random.default_rng(0), 300)
    given = (cases.answer, cases.answer(Question(kind="cases"), {}), cases.task, 1, False, None)
    assert calibrate(*given) == calibrate(*given, [90, 20, 5]) == calibrate(*given, [80, 81, 82])


def fitted(cases, flag=None):
    ask = federated(cases, 3)
    return calibrate(ask, ask(Question(kind="cases"), {}), SingleLabel("abc"), 3, True, flag)


def test_a_calibration_holds_on_new_patients():
    random, shares = np.random.default_rng(1), (0.8, 0.15, 0.05)
    calibration = fitted(drawn(random, 1500, shares, 9), (1, 0.95))
    new = drawn(random, 3000, shares, 9)
    found = scored(new, 2, calibration)
    assert found["ece"] < 0.03 < 0.15 < scored(new)["ece"]
    assert found["balanced_accuracy"] == scored(new)["balanced_accuracy"]
    assert all(0.86 < own["coverage"] < 0.97 for own in found["per_class"].values())
    assert found["operating_point"]["sensitivity"] == pytest.approx(0.95, abs=0.03)
    assert 0.005 < found["unfamiliar"] < 0.04
    assert (
        scored(replace(new, projections=new.projections + 2), 1, calibration)["unfamiliar"] > 0.99
    )


@pytest.mark.parametrize(("is_multi", "probability"), [(False, 1 / 3), (True, 1 / 2)])
@pytest.mark.parametrize("has_features", [False, True])
def test_a_calibration_of_an_earlier_release_keeps_its_meaning(is_multi, probability, has_features):
    detector = {"mean": [0], "deviation": [1], "directions": [], "variances": [1]}
    stored = {"is_multi": is_multi, "temperature": 1, "offsets": [0, 0, 0]}
    old = Calibration(**stored, familiarity=detector | {"has_features": has_features})
    assert np.exp(old.log_probabilities(np.zeros((1, 3)))) == pytest.approx(probability)
    assert bool(old.familiarity) == has_features
    assert Calibration.model_validate_json(old.model_dump_json()) == old


def test_too_few_patients_are_said_to_be_and_give_no_certainty():
    cases = drawn(np.random.default_rng(0), 6, (0.5, 0.5, 0))
    calibration = fitted(replace(cases, logits=np.eye(3)[cases.targets]), (2, 0.9))
    assert "always among the candidates: a, b, c" in calibration.notes[0]
    assert "cannot be chosen" in calibration.notes[1]
    assert calibration.candidates(cases.logits, np.zeros(cases.logits.shape, bool)).all()
    assert np.exp(calibration.log_probabilities(np.eye(3))).max() < 0.99


@pytest.mark.parametrize(
    ("cells", "sent"),
    [
        ({"F": 12, "Male": 11}, [12, 11]),
        ({"female": 12, "m": 3}, [0, 0]),
        ({"female": 12, "male": 11, "": 2}, [12, 0]),
        ({"female": 12, "male": 3, "": 8}, [12, 0]),
        ({"female": 12}, [12, 0]),
    ],
)
def test_a_small_subgroup_is_withheld_and_does_not_follow_from_the_others(cells, sent):
    traits = [{"gender": cell}.get for cell, count in cells.items() for _ in range(count)]
    cases = drawn(np.random.default_rng(0), len(traits), most_images=1)
    groups = subgroups.parse_subgroups(["Sex"])
    found = assess(
        replace(cases, traits=traits, fewest=10).answer, SingleLabel("abc"), None, groups
    )
    assert [table.images[-1] for table in found.tables[1:]] == sent


def test_bands_take_ages_as_tables_write_them():
    young, middle, old = subgroups.parse_subgroups(["age"])
    for cell, group in {"039Y": young, "40.0": middle, "59,5": middle, "60 years": old}.items():
        assert [each for each in (young, middle, old) if each.holds({"age": cell}.get)] == [group]
    assert young.holds({"age": "006M"}.get)


@given(st.text("ab=<|1.e ", max_size=12))
def test_subgroups_are_read_or_refused(text):
    try:
        groups = subgroups.parse_subgroups([text])
    except InputError:
        return
    assert groups
    assert all(group.name for group in groups)
