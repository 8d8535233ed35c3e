import csv
import shutil
from statistics import fmean, stdev

import pytest

from commands import fedprompt
from fedprompt import api
from fedprompt.common.errors import InputError, RunError
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.observer import Observer
from fedprompt.simulation.comparison import running
from studies import Federation, assert_same_prompts

NAMES = ["local", "probe", "vpt", "vpt-slow"]


def lines(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture(scope="module")
def compared(tmp_path_factory, pictures):
    out = tmp_path_factory.mktemp("compared") / "out"
    result = fedprompt(
        *("compare", "--methods", ",".join(NAMES), "--seeds", 2, "--out", out, "--data", pictures),
        *("--backbone", "tiny", "--clients", 4, "--rounds", 3, "--set", "compute.threads=1"),
        *("--set", "vpt-slow:training.learning_rate=0.0001"),
    )
    assert result.returncode == 0, result.stderr
    return out, result.stdout


@pytest.fixture
def copy(compared, tmp_path, monkeypatch):
    """The comparison again, with its runs played here and not on Ray."""

    def play(folders, out, observer):
        return ((folder, running._run_in_worker(folder, 1)) for folder in folders)

    monkeypatch.setattr(running, "run_all", play)
    return shutil.copytree(compared[0], tmp_path / "out")


def test_a_seed_gives_all_methods_the_same_splits(compared):
    splits = [
        {(compared[0] / n / f"seed-{k}/splits.json").read_text() for n in NAMES} for k in (0, 1)
    ]
    assert [len(each) for each in splits] == [1, 1]
    assert splits[0] != splits[1]


def test_a_run_is_the_one_that_simulate_makes(compared, tmp_path, pictures):
    alone = Federation(tmp_path / "run", pictures, "vpt", {"seed": 1}).run()
    ours = ModelFile.read(compared[0] / "vpt/seed-1/model.safetensors").prompts
    assert_same_prompts(ours, alone.prompts)
    assert api.load_comparison(compared[0]).run("vpt-slow", 0).study.training.learning_rate == 1e-4


def test_a_single_run_spreads_its_sites_over_the_workers_to_the_same_end(compared, tmp_path):
    out = shutil.copytree(compared[0], tmp_path / "out")
    shutil.rmtree(out / "vpt/seed-1")
    result = fedprompt("compare", "--out", out, "--workers", 2)
    assert result.returncode == 0, result.stderr
    assert (out / "vpt/seed-1/engine.log").exists() and not (out / "vpt/seed-0/engine.log").exists()
    again, first = (ModelFile.read(o / "vpt/seed-1/model.safetensors") for o in (out, compared[0]))
    assert_same_prompts(again.prompts, first.prompts)


def test_a_single_exchange_of_sums_is_spread_too(pictures, tmp_path):
    study = ["--data", pictures, "--backbone", "tiny", "--clients", 2, "--methods", "oneshot"]
    result = fedprompt("compare", *study, "--seeds", 1, "--workers", 2, "--out", tmp_path / "out")
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "out/oneshot/seed-0/engine.log").exists()


def test_terminal_csv_and_report_give_the_mean_and_spread_of_the_summaries(compared):
    out, shown = compared
    page, table = (out / "report.html").read_text(), lines(out / "comparison.csv")
    assert [line["method"] for line in table] == NAMES
    for line in table:
        runs = [api.load_run(out / line["method"] / f"seed-{seed}") for seed in (0, 1)]
        scores = [run.summary["balanced_accuracy"] for run in runs]
        assert float(line["balanced_accuracy_mean"]) == pytest.approx(fmean(scores), abs=1e-6)
        assert float(line["balanced_accuracy_std"]) == pytest.approx(stdev(scores), abs=1e-6)
        cell = f"{fmean(scores) * 100:.1f} ± {stdev(scores) * 100:.1f}"
        assert cell in shown and cell in page
        assert all((run.path / "report.html").exists() for run in runs)
    assert "tiny, read-only" in shown and "tiny, read-only" in page
    assert (len(lines(out / "runs.csv")), len(lines(out / "sites.csv"))) == (8, 32)


def test_sites_are_counted_against_training_alone(compared):
    by_site = {
        (line["method"], line["seed"], line["site"]): float(line["personal_balanced_accuracy"])
        for line in lines(compared[0] / "sites.csv")
    }
    below = sum(
        v < by_site["local", *key[1:]] for key, v in by_site.items() if key[0] == "vpt-slow"
    )
    assert below > 0
    assert api.load_comparison(compared[0]).tables[1].rows[3][-1] == f"{below} of 8"


def test_validation_scores_are_the_last_rounds(compared):
    comparison = api.load_comparison(compared[0], validation=True)
    last = [comparison.run("vpt", seed).rounds[-1]["validation"]["accuracy"] for seed in (0, 1)]
    assert comparison.rows[2].spread("accuracy").mean == fmean(last)
    assert "validation images" in comparison.caption[0]


def test_it_goes_on_with_what_is_left_and_takes_more(copy):
    before, kept = lines(copy / "comparison.csv"), (copy / "local/seed-0/run.json").stat().st_mtime
    shutil.rmtree(copy / "probe/seed-1")
    (copy / "vpt/seed-0/summary.json").unlink()
    assert "Unfinished: 2 runs." in api.load_comparison(copy).caption
    ended = []
    observer = Observer()
    observer.run_ended = lambda run, problem, left: ended.append(run)
    api.compare(out=copy, observer=observer)
    assert (ended, lines(copy / "comparison.csv")) == (["vpt/seed-0", "probe/seed-1"], before)
    assert (copy / "local/seed-0/run.json").stat().st_mtime == kept
    more = api.compare(out=copy, methods="probe, zero-shot", seeds=3)
    assert [(row.name, len(row.runs)) for row in more.rows] == [("probe", 3), ("zeroshot", 3)]


@pytest.mark.parametrize("methods", [None, "promptfl"])
def test_other_settings_are_refused_and_change_nothing(copy, methods):
    before = (copy / "comparison.json").read_text()
    with pytest.raises(InputError, match=r"it ran with partition\.alpha"):
        api.compare(out=copy, methods=methods, settings={"partition.alpha": 5})
    assert (copy / "comparison.json").read_text() == before
    assert not (copy / "promptfl").exists()


def test_a_run_that_fails_leaves_the_others(copy):
    wild = {"vpt-wild:training": {"learning_rate": 1e30, "optimizer": "sgd", "epochs": 3}}
    with pytest.raises(RunError, match=r"1 of 2 runs failed.*vpt-wild/seed-0"):
        api.compare(out=copy, methods="vpt-wild,zeroshot", seeds=1, settings=wild)
    assert [line["seeds"] for line in lines(copy / "comparison.csv")] == ["0", "1"]


def test_a_note_names_the_settings_that_the_study_file_no_longer_holds(copy, tmp_path, pictures):
    def inherited(text):
        (tmp_path / "study.toml").write_text(f"rounds = 3\n{text}")
        notes, observer = [], Observer()
        observer.note = notes.append
        settings = {"data.path": pictures, "backbone.model": "tiny", "compute.threads": 1}
        api.compare(tmp_path / "study.toml", out=copy, settings=settings, observer=observer)
        return [note for note in notes if "earlier command" in note]

    assert not inherited("partition.clients = 4\n[only.vpt-slow]\ntraining.learning_rate = 0.0001")
    assert ": partition.clients, vpt-slow:training.learning_rate. " in inherited("")[0]


def test_a_comparison_for_tuning_keeps_to_validation_scores(copy):
    api.compare(out=copy, methods="probe", validation=True)
    api.load_comparison(copy).report()
    assert lines(copy / "comparison.csv")[0]["part"] == "validation"
    assert api.compare(out=copy, validation=False).part == "test"


def test_no_method_is_added_on_data_that_has_grown(copy, tmp_path, pictures):
    grown = shutil.copytree(pictures, tmp_path / "grown")
    shutil.copy(grown / "train/blue/0.png", grown / "train/blue/new.png")
    with pytest.raises(InputError, match="would get other images"):
        api.compare(out=copy, methods="zeroshot", settings={"data.path": grown})
