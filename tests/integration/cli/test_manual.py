"""What the manual and `--help` name exists, and what exists is in them."""

import re
import runpy
import shlex

import click
import pytest
import typer
from typer.testing import CliRunner

from fedprompt.cli import progress
from fedprompt.cli.main import READERS, app
from fedprompt.common.migrations import REMOVED_SETTINGS
from fedprompt.common.settings.loading import fields
from studies import ROOT

GROUP = typer.main.get_command(app)
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
OTHER_PROGRAMS_FLAGS = {"--build", "--no-deps", "--now", "--help", "--repeats", "--profile"}
FILE_SUFFIXES = {"json", "jsonl", "toml", "md", "html", "py"}


def flags_of(command):
    options = [each for each in command.params if isinstance(each, click.Option)]
    return {flag for o in options if not o.hidden for flag in (*o.opts, *o.secondary_opts)}


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z-]*", text))


def code_in(page):
    """The lines of its shell blocks, and its inline code."""
    text = page.read_text().replace("\\\n", " ")
    blocks = re.findall(r"^```sh\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    prose = re.sub(r"^```.*?^```", "", text, flags=re.MULTILINE | re.DOTALL)
    return "".join(blocks).splitlines(), re.findall(r"`([^`]+)`", prose)


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "docs/reference/generate.py"))


def test_the_reference_is_up_to_date(generator):
    for page, text in generator["pages"]().items():
        assert page.read_text(encoding="utf-8") == text, f"{page.name}: run `make reference`"


def test_the_reference_cannot_leave_out_a_rule(generator, tmp_path):
    (page := tmp_path / "page.md").write_text("<!-- generated: rules approval -->\n<!-- end -->")
    assert "`approval = true`" in generator["filled"](page, ["approval"])
    with pytest.raises(ValueError, match="min_count"):
        generator["filled"](page, ["approval", "min_count"])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_page_names_only_commands_flags_and_settings_that_exist(page):
    lines, spans = code_in(page)
    for code in lines + spans:
        for name, rest in re.findall(r"(?<![\w/-])fedprompt ([a-z][a-z-]*)([^#|;]*)", code):
            assert name in GROUP.commands or code.startswith("from "), code
            used = flags_in(rest) - {"--help"}
            assert name == "import" or used <= flags_of(GROUP.commands[name]), code
    every_flag = flags_of(GROUP).union(*map(flags_of, GROUP.commands.values()))
    alone = flags_in(" ".join(span for span in spans if span.startswith("--")))
    assert alone - every_flag - OTHER_PROGRAMS_FLAGS == set()

    code = "\n".join(lines + spans)
    sections = "|".join({key.partition(".")[0] for key in fields() if "." in key})
    named = set(re.findall(rf"(?<![\w/.-])(?:{sections})\.[a-z_0-9]+", code))
    named |= set(re.findall(r"--set '?(?:[\w-]+:)?([a-z_.]+)=", code))
    unknown = {key for key in named - fields().keys() if key.split(".")[-1] not in FILE_SUFFIXES}
    unknown -= {*REMOVED_SETTINGS} if page.name == "CHANGELOG.md" else set()
    assert unknown <= {"fedprox.weight"}  # Of the example package.


def test_the_readme_s_links_lead_somewhere():
    """`make docs` checks those of the manual."""
    for page in ROOT.glob("*.md"):
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", page.read_text()):
            assert (ROOT / path).exists(), path
            if anchor:
                titles = re.findall(r"^#+ (.*)", (ROOT / path).read_text().lower(), re.M)
                assert anchor in {re.sub(r"[^\w -]", "", t).replace(" ", "-") for t in titles}


def test_help_groups_every_command_by_reader():
    shown = CliRunner().invoke(app, ["--help"]).output
    assert all(f"{reader}:" in shown for reader in READERS)
    assert sorted(re.findall(r"^  ([a-z][a-z-]+)  ", shown, re.M)) == sorted(GROUP.commands)


@pytest.mark.parametrize("name", GROUP.commands)
def test_a_command_shows_an_example_that_it_accepts(name):
    shown = CliRunner().invoke(app, [name, "--help"]).output
    example = GROUP.commands[name].epilog
    assert example.startswith(f"fedprompt {name}") and example in shown
    assert "\\" not in shown
    assert shown.lower().count("arguments:") <= 1
    assert not re.search(r"^  [A-Z]+ +\[required]", shown, re.M), "an argument has no help"
    GROUP.commands[name].make_context(name, shlex.split(example)[2:])


def test_work_on_images_shows_the_time_left(monkeypatch, capsys):
    now = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: now[0])
    pace, left = progress.Countdown(), []
    for now[0], done in [(50, 10), (60, 20), (80, 40), (140, 100), (900, 10), (901, 20)]:
        time_left = pace.left("scoring", done, 100)
        left.append(time_left and time_left.seconds)
    assert left == [None, 80, 60, None, None, 8]

    bar = progress.LiveProgress()
    for now[0], done in [(0, 10), (10, 20)]:
        bar.advanced("scoring", done, 100)
    assert bar._state() == "scoring: 20/100 images, 0:01:20 left"
    assert capsys.readouterr().out == ""
