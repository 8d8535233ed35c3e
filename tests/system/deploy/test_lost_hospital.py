"""A masked study at real sites loses one for good, and a remote lead goes on with another."""

import re
import shlex

import pytest

from commands import fedprompt, wait_until
from fedprompt import api
from services import Services

FIRST, SECOND = ("site-1", "site-2", "site-3"), ("site-1", "site-2", "site-4")


def test_the_study_goes_on_from_its_last_model_once_the_hospitals_approve(tmp_path):
    with Services(tmp_path, sites=4, relayed=False, leads=["chair"]) as services:
        lead = tmp_path / "kits/chair"

        def submit(**settings):
            return api.submit(kit=lead, settings={"name": "skin"} | settings, wait=True)

        def waiting_at(site):
            return [p for p in api.proposals(services.state(site)) if p.verdict == "waiting"]

        for name in ("server", *services.sites):
            services.start(name)
        services.worker()
        masked = {"secure_aggregation": True, "sites": FIRST, "min_sites": 3, "join_timeout": 180}
        run = services.submit("skin", wait=True, method="fedmgp", rounds=1, **masked)
        with pytest.raises(api.InputError, match="Scoring the same model with other sites"):
            submit(sites=SECOND)

        services.processes["site-3"].terminate()
        wait_until(lambda: api.status(kit=lead)["sites"]["site-3"] == "offline", 40)
        with pytest.raises(api.RunError, match="not-connected: site-3") as lost:
            submit(rounds=3, join_timeout=0, round_timeout=5)
        command = re.search("fedprompt (submit .*)", str(lost.value))[1]
        api.revoke("site-3", kit=services.kit)
        with pytest.raises(api.InputError, match=f"needs site-3, .*{command}"):
            submit()
        with pytest.raises(api.InputError, match="takes 3 to 100 sites, and there are 2"):
            submit(sites=FIRST[:2])

        first_round = run.rounds[0]
        command = command.replace("KIT", str(lead)).replace("NEW_SITE", "site-4")
        done = fedprompt(*shlex.split(command), "--set=round_timeout=120")
        assert done.returncode == 0, done.stderr
        # The new site is asked too: the others' totals from before thin out its cover.
        for site in SECOND:
            wait_until(lambda: site in services.progress("skin").get("waiting_for", ()))  # noqa: B023
            wait_until(lambda: waiting_at(site))  # noqa: B023
            assert len(run.rounds) == 1
            (proposal,) = waiting_at(site)
            assert ("Leaving: site-3. Joining: site-4." in proposal.warnings[0]) == (site in FIRST)
            api.approve(services.state(site), proposal.code)
        summary = submit().summary

        assert run.rounds[0] == first_round
        assert [tuple(record["sites"]) for record in run.rounds] == [FIRST, SECOND, SECOND]
        assert (tuple(summary["sites"]), summary["missing"]) == (SECOND, {})
        assert summary["auroc"] is not None
        assert summary["notes"][-1].startswith("After round 1 the sites changed")
        assert "went on with site-1, site-2, site-4" in (run.path / "report.html").read_text()
