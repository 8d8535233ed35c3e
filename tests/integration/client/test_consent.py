import json

import pytest

from fedprompt import api
from fedprompt.cli import site as site_commands
from fedprompt.client import training
from fedprompt.client.gate.approval_text import describe_study
from fedprompt.client.gate.policy import Policy
from fedprompt.common.queries.greeting import HelloQuery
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
    assert "The study is not masked" in shown
    assert all(f"\n  {term}: " in shown for term in ("Histogram", "Confidence interval", "Loss"))
    assert "Epsilon" not in shown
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


@pytest.mark.parametrize("rules", [{}, {"min_count": 1}, {"feature_sums": "clear"}])
def test_an_approval_covers_all_that_the_evidence_settings_can_ask_for(site, rules):
    """They may change without a new one, so the text may not depend on them."""
    least = {"evidence.calibrate": False, "evidence.subgroups": ()}
    most = {"evidence.subgroups": ["sex", "ward=A|B"], "evidence.flag": site.study.classes[0]}
    site.policy, site.study = Policy(approval=True, **rules), study("vpt", least)
    site.hello()
    (before,) = api.proposals(site.folder)
    site.study = study("vpt", most)
    site.hello()
    assert api.proposals(site.folder) == [before]
    shown = " ".join(before.description["What would leave"])
    for promise in ("to calibrate", "own scores for each class", "by sex and age, and by no other"):
        assert promise in shown
    assert ("typically look like" in shown) == ("feature_sums" in rules)
    api.approve(site.folder, before.code)
    site.study = study("vpt", least)
    assert site.hello() != WAITING


@pytest.mark.parametrize(
    ("settings", "rules", "said", "unsaid"),
    [
        ({}, {"label_counts": False}, "own scores", "swapped"),
        ({}, {"min_count": 12}, "must have 12 patients", "must have 10"),
        ({"secure_aggregation": True}, {}, "to calibrate", "without a mask"),
        ({"secure_aggregation": True}, {}, "is masked", "own scores"),
        ({"privacy.epsilon": 1}, {}, "has not judged", "too little noise"),
        ({"privacy.epsilon": 1}, {}, "gets noise", "histograms"),
    ],
)
def test_the_text_follows_the_study_and_the_policy(settings, rules, said, unsaid):
    query = HelloQuery(study_id="a" * 32, study=study("vpt", settings))
    text = str(describe_study(query, None, Policy(**rules), False, ()))
    assert said in text
    assert unsaid not in text


def test_a_reply_that_is_in_the_making_stays_when_the_approval_is_withdrawn(site, monkeypatch):
    site.hello()
    code = api.approve(site.folder, api.proposals(site.folder)[0].code).code
    monkeypatch.setattr(training, "train", lambda *_: api.decline(site.folder, code) and 1.0)
    assert site.train() == "declined:approval"
