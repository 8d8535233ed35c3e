"""A comparison's differences, against single predictions and against a known truth."""

import csv
import shutil

import numpy as np
import pytest

from fedprompt import api
from fedprompt.simulation.comparison import running
from fedprompt.simulation.comparison.pairing import Outcomes, paired_interval
from pictures import picture

COLOURS = {"grey": (120, 120, 120), "warm": (126, 120, 116), "green": (120, 128, 122)}


@pytest.fixture(scope="module", params=["single-label", "multi-label"])
def compared(request, tmp_path_factory):
    root, random, lines = tmp_path_factory.mktemp("paired"), np.random.default_rng(0), []
    (root / "data").mkdir()
    for number in range(160):
        label = [*COLOURS][number // 2 % 4 % 3]
        picture(COLOURS[label] + random.normal(0, 3, 3), random).save(root / f"data/{number}.png")
        lines.append(f"{number}.png,{label},p{number // 2}")
    (root / "data/labels.csv").write_text("\n".join(["image,label,patient", *lines]))
    settings = {"data.path": root / "data/labels.csv", "backbone.model": "tiny"}
    settings |= {"partition.clients": 2, "task": request.param, "data.validation_share": 0.2}

    def play(folders, out, observer):
        return ((folder, running._run_in_worker(folder, 1)) for folder in folders)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "run_all", play)
        patch.setattr("fedprompt.server.report.writing._try_report", lambda *_: None)
        found = api.compare(
            out=root / "out", methods="zeroshot,oneshot", seeds=2, settings=settings
        )
    shutil.rmtree(root / "data")
    return found


@pytest.mark.parametrize("validation", [False, True])
def test_the_difference_is_that_of_the_tables(compared, validation):
    comparison = api.load_comparison(compared.path, validation=validation)
    rows = {row.name: row for row in comparison.rows}
    assert [each.score for each in comparison.differences] == ["balanced_accuracy", "accuracy"]
    for each in comparison.differences:
        means = [rows[name].spread(each.score).mean for name in ("oneshot", "zeroshot")]
        assert (each.method, each.other, each.seeds) == ("oneshot", "zeroshot", 2)
        assert each.low < each.difference == pytest.approx(means[0] - means[1])
        assert each.patients <= sum(run.images for run in rows["oneshot"].runs) / 2


def test_terminal_report_and_csv_give_it(compared):
    first, cells = compared.differences[0], compared.tables[-1].rows[0]
    assert cells[1].startswith(f"{first.difference * 100:+.1f} ({first.low * 100:+.1f} to")
    assert cells[1] in (compared.path / "report.html").read_text()
    line = next(csv.DictReader((compared.path / "differences.csv").read_text().splitlines()))
    assert float(line["high"]) == pytest.approx(first.high, abs=1e-6)


def test_a_run_without_logits_is_left_out_and_said_to_be(compared, tmp_path):
    copy = api.load_comparison(shutil.copytree(compared.path, tmp_path / "copy"))
    next(copy.path.glob("oneshot/seed-0/sites/*/*/cases.safetensors")).write_text("damaged")
    assert copy.differences[0].seeds == 1
    shutil.rmtree(copy.path / "oneshot/seed-1/sites")
    assert copy.differences == []
    assert "No paired difference for zeroshot, oneshot" in copy.report().read_text()


def test_the_interval_is_that_of_a_paired_t_test_by_patient():
    random = np.random.default_rng(0)
    patients, (first, second) = np.arange(3000) // 3, random.random((2, 3000)) < [[0.8], [0.7]]
    pair = tuple(Outcomes(patients, own, patients % 2) for own in (first, second))
    gains = (first + 0.0 - second).reshape(-1, 3).mean(1)
    half = 1.962 * gains.std(ddof=1) / 1000**0.5
    expected = pytest.approx(
        (1000, gains.mean(), gains.mean() - half, gains.mean() + half), abs=2e-4
    )
    assert paired_interval([pair], "accuracy") == expected
    # The same patients under further seeds are no further evidence.
    assert paired_interval([pair] * 3, "accuracy") == expected


@pytest.mark.parametrize("rare", [5, 10, 20])
def test_it_holds_the_truth_with_a_rare_class(rare):
    random, held = np.random.default_rng(rare), []
    for _ in range(1000):
        patients = np.repeat(np.arange(100 + rare), random.integers(1, 4, 100 + rare))
        groups = (patients >= 70) + 0 + (patients >= 100)
        luck = random.random(100 + rare)[patients]
        other = np.where(random.random(100 + rare) < 0.5, random.random(100 + rare), -1)[patients]
        first, second = luck < 0.8, np.where(other < 0, luck, other) < 0.7
        pair = tuple(Outcomes(patients, own, groups) for own in (first, second))
        _, _, low, high = paired_interval([pair], "balanced_accuracy")
        held.append(low <= 0.1 <= high)
    assert 0.92 < np.mean(held) < 0.99
