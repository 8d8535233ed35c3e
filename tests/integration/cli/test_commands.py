import csv
import io
import sys
from unittest.mock import Mock

import pytest
from typer.testing import CliRunner

from commands import fedprompt
from fedprompt import api
from fedprompt.cli.main import app, main
from fedprompt.cli.progress import LiveProgress
from pictures import write_class_folders
from studies import Federation


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["simulate", "--out", "run", "--method", "fedavg"], "Unknown method 'fedavg'"),
        (["simulate", "--out", "run", "--set", "roundz=3"], "Did you mean 'rounds'"),
        (["simulate", "missing.toml", "--out", "run"], "Cannot read the study file"),
        (["predict", ".", "x.png"], "not a run folder"),
    ],
)
def test_a_mistake_gets_one_line_and_exit_2(arguments, message, tmp_path):
    result = fedprompt(*arguments, cwd=tmp_path)
    assert result.returncode == 2
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1


@pytest.mark.parametrize(
    ("command", "own", "expected"),
    [
        ("simulate", "--method vpt --model m", {"method": "vpt", "given_model": "m"}),
        ("compare", "--set vpt:rounds=4", {"vpt:rounds": "4"}),
    ],
)
def test_flags_become_settings_and_set_overrides_them(monkeypatch, command, own, expected):
    monkeypatch.setattr(api, command, called := Mock(side_effect=api.RunError))
    shared = "--data d --backbone tiny --clients 3 --rounds 2 --seed 0 --workers 1 --ray-address r"
    CliRunner().invoke(app, f"{command} --out o {shared} --set rounds=9 {own}")
    given = {key: str(value) for key, value in called.call_args.kwargs["settings"].items()}
    assert given == expected | {
        "data.path": "d",
        "backbone.model": "tiny",
        "partition.clients": "3",
        "rounds": "9",
        "seed": "0",
        "compute.workers": "1",
        "compute.ray_address": "r",
    }


def test_predict_keeps_names_as_text_and_goes_on_past_a_bad_image(tmp_path, monkeypatch, capsys):
    colours = {"=SUM(A1)": (200, 0, 0), 'a, "b"': (0, 0, 200)}
    data = write_class_folders(tmp_path / "data", 10, colours=colours)
    Federation(tmp_path / "run", data, "promptfl", {"classes": [], "rounds": 1}).run()
    (data / "broken.png").write_bytes(b"not an image")
    monkeypatch.chdir(data)
    monkeypatch.setattr(sys, "argv", ["fedprompt", "predict", "../run", "."])
    with pytest.raises(SystemExit, match="2"):
        main()
    output = capsys.readouterr()
    header, *rows = csv.reader(io.StringIO(output.out))
    assert header == ["path", "label", "'=SUM(A1)", 'a, "b"']
    assert (len(rows), rows[0][0]) == (20, "'=SUM(A1)/0.png")
    assert "broken.png" in output.err


def test_the_display_shows_names_as_they_are(capsys):
    LiveProgress().note("[bold]x[/red] :smile: \x1b[2J")
    assert capsys.readouterr().err == "Note: [bold]x[/red] :smile: \\x1b[2J\n"
