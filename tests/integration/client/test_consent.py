import json

import pytest

from fedprompt import api
from fedprompt.cli import site as site_commands
from fedprompt.client import training
from learning import samples_of
from sites import Visit
from studies import study

WAITING = "declined:awaiting_approval"


@pytest.fixture
def site(tiny, pictures, tmp_path):
    return Visit(tiny, tmp_path, samples_of(pictures, every=4), study("vpt"), approval=True)


def lines(site):
    return [json.loads(line) for line in (site.folder / "audit.jsonl").read_text().splitlines()]


@pytest.mark.parametrize("images", [30, 2])
def test_an_unapproved_study_learns_only_the_site_s_name_and_that_it_waits(site, images):
    site.samples = site.samples[:images]
    assert site.hello() == site.train() == site.evaluate() == WAITING
    sent = [(e["kind"], e["scalars"], e["tensors"]) for e in lines(site) if e["direction"] == "out"]
    assert sent == [("Declined", {"site": "north", "rule": "awaiting_approval"}, {})] * 3


def test_it_is_shown_in_plain_words_and_then_approved_and_withdrawn(site, capsys):
    site.study = study("vpt", {"classes": [*site.study.classes, "a\x1b[2Jb"]})
    site.hello()
    site_commands.studies(site.folder)
    shown, (proposal,) = capsys.readouterr().out, api.proposals(site.folder)
    numbers = sum(value.size for value in site.prompts().values())
    assert f"In each of 5 rounds: trained prompts ({numbers:,} numbers" in shown
    assert "It is not masked" in shown
    assert "\x1b" not in shown
    with pytest.raises(api.InputError, match="not the code of a study"):
        api.approve(site.folder, "study")
    api.approve(site.folder, proposal.code[:8].upper(), by="the officer")
    assert site.train()[0].round == 1
    api.decline(site.folder, proposal.code, by="the officer")
    assert site.train() == "declined:approval"
    decisions = api.audit(site.folder).decisions
    assert [text.split(") ")[1] for text in decisions] == [
        "approved by the officer",
        "withdrawn by the officer",
    ]


@pytest.mark.parametrize(
    ("change", "asks_again"),
    [({"rounds": 6}, True), ({"data.test_share": 0.3}, True), ({"round_timeout": 9}, False)],
)
def test_a_changed_study_asks_again(site, change, asks_again):
    site.hello()
    api.approve(site.folder, api.proposals(site.folder)[0].code)
    site.study = study("vpt", change)
    assert (site.hello() == WAITING) == asks_again


def test_a_reply_that_is_in_the_making_stays_when_the_approval_is_withdrawn(site, monkeypatch):
    site.hello()
    code = api.approve(site.folder, api.proposals(site.folder)[0].code).code
    monkeypatch.setattr(training, "train", lambda *_: api.decline(site.folder, code) and 1.0)
    assert site.train() == "declined:approval"
