from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedprompt.client.data.dataset import Sample
from fedprompt.client.privacy import randomness
from fedprompt.client.privacy.accounting import Charge, epsilon, total_epsilon
from fedprompt.client.privacy.counts import noise_confusion, patient_confusion, patient_label_counts
from fedprompt.common.tasks import MultiLabel, SingleLabel
from sites import seed_the_noise

NAMES = ("x", "y", "z")
TASKS = [SingleLabel(NAMES), MultiLabel(NAMES)]
SOME = st.sets(st.sampled_from(NAMES)).map(tuple)
IMAGES = st.builds(
    Sample,
    st.none(),
    st.uuids().map(str),
    label=st.sampled_from(NAMES),
    group=st.sampled_from(["", "a", "b"]),
    findings=SOME,
    unknown=SOME,
)
LOGITS = st.lists(st.floats(-1, 1), min_size=3, max_size=3)


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
@given(rows=st.lists(st.tuples(IMAGES, LOGITS), max_size=12))
def test_one_patient_moves_counts_by_no_more_than_one_image_can(task, rows):
    def counts(some):
        samples = [sample for sample, _ in some]
        decisions = task.decisions(np.reshape([logits for _, logits in some], (-1, 3))).tolist()
        labels = np.array(patient_label_counts(samples, task))
        return labels, patient_confusion(samples, decisions, task)

    others = [row for row in rows if row[0].group != "a"]
    for whole, part in zip(counts(rows), counts(others), strict=True):
        assert np.linalg.norm(whole - part) <= task.groups_per_image**0.5 + 1e-9
    assert not counts(rows)[1][~np.any(task.confusion_blocks(), axis=0)].any()


def test_a_patient_s_images_share_one_count():
    image = Sample(None, "", "x", group="a")
    samples = [image, image, image, replace(image, label="y"), replace(image, group="b")]
    assert patient_label_counts(samples, TASKS[0]) == [1.75, 0.25, 0]
    assert patient_confusion(samples, [0, 0, 2, 1, 0], TASKS[0])[0].tolist() == [1.5, 0, 0.25]


@pytest.mark.parametrize("task", TASKS, ids=lambda task: task.name)
def test_the_noise_on_confusion_counts_has_the_charged_deviation(task, monkeypatch):
    seed_the_noise(monkeypatch)
    exact = 1000.0 * np.any(task.confusion_blocks(), axis=0)
    cells = [n for _ in range(300) for *_, n in noise_confusion(exact, task, 10).cells]
    assert np.std(cells) == pytest.approx(10 * task.groups_per_image**0.5, rel=0.05)
    monkeypatch.setattr(randomness, "gaussian", lambda _, *shape: np.full(shape, -2000.0))
    assert noise_confusion(exact, task, 10).cells == []


def test_the_noise_of_empty_cells_does_not_become_wrong_answers(monkeypatch):
    seed_the_noise(monkeypatch)
    task = SingleLabel([f"c{number}" for number in range(10)])
    exact = 16 * np.eye(10) + 4 * np.roll(np.eye(10), 1, axis=1)
    found = [task.scores(noise_confusion(exact, task, 1.5))["accuracy"] for _ in range(200)]
    assert np.mean(found) == pytest.approx(0.8, abs=0.015)


def test_a_study_costs_its_costliest_part_and_studies_add_up_whatever_the_part():
    train, test = [Charge(1.0, 0.05, 200)], [Charge(1.0, 1, 1)]
    alone = max(epsilon(part, 1e-5) for part in (train, test))
    assert total_epsilon([[train, [], test]], 1e-5) == alone < epsilon(train + test, 1e-5)
    two = total_epsilon([[train, [], test]] * 2, 1e-5)
    assert (
        2 * alone > two >= max(epsilon(a + b, 1e-5) for a in (train, test) for b in (train, test))
    )
