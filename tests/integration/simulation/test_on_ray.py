"""Through the command, on Flower's real Ray engine."""

import csv
import io
import json

import pytest

from commands import fedprompt
from fedprompt import api
from ray_study import arguments, in_this_process, prompts
from studies import assert_same_prompts


@pytest.fixture(scope="module")
def finished(pictures, tmp_path_factory):
    out = tmp_path_factory.mktemp("ray") / "run"
    result = fedprompt(*arguments(pictures, out, workers=2))
    assert result.returncode == 0, result.stderr
    return out, result


def test_the_terminal_shows_rounds_and_a_table_and_no_logs(finished):
    out, result = finished
    lines = [line for line in result.stderr.splitlines() if not line.startswith("  ... ")]
    assert [line.split()[0] for line in lines] == ["Note:", "fedmgp"] + ["round"] * 8
    assert "Judging by one timed step, it will take" in lines[0]
    assert all(word in result.stdout for word in ("zero-shot", "global", "personal", "macro-F1"))
    assert "In brief" in (out / "report.html").read_text()


def test_the_prompts_are_those_of_one_process(finished, pictures, tmp_path):
    assert_same_prompts(prompts(finished[0]), in_this_process(pictures, tmp_path / "run"))


def test_a_study_that_is_over_before_ray_would_start_does_without(finished, pictures, tmp_path):
    settings = {"data.path": pictures, "method": "fedmgp", "backbone.model": "tiny"}
    settings |= {"partition.clients": 4, "rounds": 8, "compute.threads": 1}
    api.simulate(out=tmp_path / "run", settings=settings)
    assert (finished[0] / "engine.log").exists()
    assert not (tmp_path / "run/engine.log").exists()
    assert_same_prompts(prompts(tmp_path / "run"), prompts(finished[0]))


def test_predict_writes_csv(finished, pictures):
    out, _ = finished
    rows = list(csv.DictReader(io.StringIO(fedprompt("predict", out, pictures / "test").stdout)))
    assert list(rows[0]) == ["path", "label", "amber", "blue", "green", "red_wine"]
    assert sum(map(float, list(rows[0].values())[2:])) == pytest.approx(1, abs=1e-4)
    correct = sum(row["label"] == row["path"].split("/")[-2] for row in rows)
    assert correct / 40 == json.loads((out / "summary.json").read_text())["accuracy"]
