import pytest

from commands import fedprompt
from fedprompt import api
from fedprompt.cli.display import print_summary
from fedprompt.cli.progress import LiveProgress
from fedprompt.common.errors import InputError
from fedprompt.common.observer import Observer
from fedprompt.server.history import History
from fedprompt.server.report import figures
from fedprompt.server.report import page as rendering
from fedprompt.server.report.conclusions import conclusions
from fedprompt.server.report.results import Proportion, Results
from fedprompt.server.report.writing import reporting
from fedprompt.server.run_folder import RunFolder
from records import edited
from studies import Federation, study


def test_the_interval_is_wilsons():
    share = Proportion.of({"recall": 81 / 263, "images": 263}, "recall")
    # (p + z²/2n ± z √(p(1 - p)/n + z²/4n²)) / (1 + z²/n), with z = 1.96
    assert (share.right, round(share.low, 4), round(share.high, 4)) == (81, 0.2553, 0.3662)


@pytest.mark.parametrize(
    ("trained", "images", "verdict"),
    [(0.7, 1000, "gained 20.0"), (0.7, 10, "not show a clear"), (0.3, 1000, "worse, by 20.0")],
)
def test_a_gain_is_claimed_only_where_the_images_bear_it_out(trained, images, verdict):
    accuracies = {"global": trained, "zero_shot": 0.5}
    models = {kind: {"accuracy": value, "images": images} for kind, value in accuracies.items()}
    assert verdict in " ".join(conclusions(Results("test", models), [], study("vpt")))


def test_a_curve_joins_the_rounds_that_were_scored(pictures, tmp_path):
    settings = {"rounds": 4, "validation_period": 2, "partition.clients": 2}
    history = History.read(Federation(tmp_path / "run", pictures, "vpt", settings).run().folder)
    for axes in figures.curves(history, Results.of(history)).axes[:2]:
        assert axes.lines[0].get_xdata().tolist() == [2, 4]


@pytest.mark.parametrize(("counts", "has_tail"), [([114, 117], False), ([300, 10], True)])
def test_stored_tiers_of_equally_common_classes_are_not_shown(counts, has_tail):
    stored = {"train_counts": counts, "head": 0.9, "mid": None, "tail": 0.8}
    assert Results("test", {"global": stored}).has_long_tail == has_tail


@pytest.mark.parametrize(
    ("method", "has_mode"), [("oneshot", False), ("promptfl", False), ("capt", True)]
)
def test_only_a_method_with_visual_prompts_shows_a_prompt_mode(
    pictures, tmp_path, capsys, method, has_mode
):
    made = Federation(tmp_path / "run", pictures, method, {"rounds": 1, "partition.clients": 2})
    folder = made.run(LiveProgress()).folder
    print_summary(folder.summary(), None)
    printed, heading = capsys.readouterr(), f"{method} on tiny{' (read-only)' * has_mode}"
    assert f"{heading}, 4 classes" in printed.err
    assert printed.out.startswith(f"{heading}: 1 round")
    assert (b"prompt mode" in rendering.render(History.read(folder))) == has_mode


def test_a_report_that_fails_does_not_fail_the_study(runs, monkeypatch):
    notes, observer = [], Observer()
    monkeypatch.setattr(observer, "note", notes.append)
    monkeypatch.setattr(rendering, "render", lambda history: 1 / 0)
    with reporting(RunFolder(runs / "capt"), observer):
        pass
    assert "The report was not written: division by zero" in notes[0]


def test_the_command_writes_it_and_bad_input_is_refused(runs, tmp_path):
    run = edited(runs / "promptfl", tmp_path / "run", lambda *records: None)
    assert fedprompt("report", run).stdout == f"Wrote {run / 'report.html'}\n"
    assert "What PromptFL did" in (run / "report.html").read_text()
    with pytest.raises(InputError, match=r"must end in \.html"):
        api.load_run(run).report(run / "run.json")
    (run / "rounds.jsonl").write_text('{"round": 1}')
    with pytest.raises(InputError, match="damaged"):
        api.load_run(run).report()
