import pytest

from fedprompt import api
from fedprompt.cli.display import print_summary
from fedprompt.cli.progress import LiveProgress
from fedprompt.client.answers import noised_scores
from fedprompt.common.tasks.scores import Confusion
from fedprompt.server import warnings
from pictures import CLASSES, write_class_folders
from studies import Federation, study

RIGHT = [(number, number, 10) for number in range(4)]


def warned(cells, zero_shot):
    chosen = study("fedmap")
    summary = chosen.prediction_task.scores(Confusion(cells)) | {"confusion": cells, "sites": {}}
    return warnings.of_summary(chosen, summary | {"zero_shot": {"balanced_accuracy": zero_shot}})


@pytest.mark.parametrize(
    ("cells", "zero_shot", "said"),
    [
        ([(a, b, 10) for a in range(4) for b in range(4)], None, "near chance"),
        ([*RIGHT, (0, 1, 10)], 0.9, "worse than the untrained"),
        ([*RIGHT[:3], (3, 0, 5)], 0.3, "never predicts red_wine"),
    ],
)
def test_each_kind_of_failure_is_named_with_what_to_try(cells, zero_shot, said):
    failure, advice = warned(cells, zero_shot)
    assert said in failure
    assert 'anchors = "measured"' in advice


def test_a_good_model_gets_none_even_if_a_class_has_no_test_image():
    assert warned(RIGHT, 1.0) == warned(RIGHT[:3], 0.3) == []


def test_a_failed_model_says_so_early_at_its_end_and_atop_its_report(tmp_path, capsys):
    pictures = write_class_folders(
        tmp_path / "data", 100, colours=dict.fromkeys(CLASSES, (99,) * 3)
    )
    settings = {"rounds": 1, "training.learning_rate": 1e-9}
    with LiveProgress() as progress:
        folder = Federation(tmp_path / "run", pictures, "vpt", settings).run(progress).folder
    shown = capsys.readouterr().err
    assert shown.index("does not recognise these classes") < shown.index("round 1/1")
    assert f"global {folder.rounds()[0]['validation']['balanced_accuracy']:>6.1%}" in shown
    print_summary(folder.summary(), folder.path)
    assert "Warning: The model is near chance" in capsys.readouterr().out
    page = api.load_run(folder.path).report().read_text()
    assert page.index("near chance") < page.index("In brief")


@pytest.mark.parametrize("lacking", ["global", "zero_shot"])
def test_noise_may_leave_a_model_without_any_score(pictures, tmp_path, monkeypatch, lacking):
    draw = noised_scores._draw_counts

    def emptied(*arguments):
        drawn = draw(*arguments)
        kept = {kind: [] if kind == lacking else own for kind, own in drawn.confusions.items()}
        return drawn.model_copy(update={"confusions": kept})

    monkeypatch.setattr(noised_scores, "_draw_counts", emptied)
    settings = {"partition.policy": "default", "partition.scheme": "iid", "partition.clients": 2}
    made = Federation(tmp_path / "run", pictures, "vpt", settings | {"privacy.epsilon": 8}).run()
    run = api.load_run(made.folder.path)
    assert (run.summary["accuracy"] is None) == (lacking == "global")
    assert not any("untrained" in text for text in run.summary["warnings"])
    print_summary(run.summary, run.path)
    assert "In brief" in run.report().read_text()
