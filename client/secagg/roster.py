"""Whom a site will hide among. It remembers each peer's key, and each study's roster."""

from typing import Any

from fedprompt.client.gate.policy import DeclinedError
from fedprompt.client.site import Site, failing_as
from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError, listing
from fedprompt.common.files import storage
from fedprompt.common.queries.base import Query
from fedprompt.common.wire.masking import MOST_SITES, roster_digest
from fedprompt.common.wire.messages import Failure, Rule

PEERS_NAME = "peers.json"


def check(site: Site, query: Query) -> None:
    roster, policy = query.roster or {}, site.policy
    digest = roster_digest(roster)
    if len({*roster.values()}) < max(len(roster), policy.min_roster):
        raise DeclinedError(
            Rule.MIN_ROSTER, f"the list of sites has only {len({*roster.values()})} different keys"
        )
    if site.public_key is None or roster.get(site.name) != site.public_key:
        raise DeclinedError(Rule.ROSTER, "the list of sites does not have this site's own key")
    if policy.roster not in (None, digest):
        raise DeclinedError(Rule.ROSTER, f"the list of sites has another digest, {digest}")
    if not query.study.secure_aggregation:  # For counts, a changed roster asks for a decision.
        return
    keys = _known(site)["keys"]
    # A digest in the policy has been compared between the hospitals, which outranks a first sight.
    swapped = [name for name, key in roster.items() if keys.get(name, key) != key]
    if swapped and policy.roster is None:
        raise DeclinedError(
            Rule.ROSTER,
            f"{swapped[0]} has another key than before. If its hospital confirms the digest of "
            f'the list of sites, put roster = "{digest}" into the policy',
        )


def change_warnings(site: Site, query: Query) -> list[str]:
    """What someone must approve before a study goes on with another roster.

    Each change has its number, so that no approval serves twice: a coordinator that could go back
    and forth between two rosters would get their difference in every round.
    A stored approval holds for these very words.
    """
    known, roster, study_id = _known(site), query.roster or {}, query.study_id
    if known["studies"].get(study_id) in (None, roster_digest(roster)):
        return []
    before = known["sites"].get(study_id)
    moves = {"Leaving": {*before} - {*roster}, "Joining": {*roster} - {*before}} if before else {}
    who = "".join(f" {k}: {listing(sorted(v), MOST_SITES)}." for k, v in moves.items() if v)
    sums = " So it can with sums of features, which can show whether an image was among them."
    return [
        f"Change {known['changes'].get(study_id, 0) + 1} of this study's sites.{who} From the "
        "totals before and after, the coordinator can work out how many images those sites have, "
        "also by class. If it asks for a round with both lists of sites, it can work out their "
        f"update.{sums * query.study.sums_features} A site that has left is not asked, so approve "
        "only if its hospital agrees or your consortium's rules allow it."
    ]


def remember(site: Site, query: Query) -> None:
    """Of a study that is admitted, so that a declined one pins no key."""
    roster, known, study_id = query.roster or {}, _known(site), query.study_id
    digest, path = roster_digest(roster), site.state_folder / PEERS_NAME
    if known["studies"].get(study_id) != digest or not roster.items() <= known["keys"].items():
        if known["studies"].get(study_id, digest) != digest:
            known["changes"][study_id] = known["changes"].get(study_id, 0) + 1
        known["keys"] |= roster
        known["studies"][study_id], known["sites"][study_id] = digest, sorted(roster)
        with failing_as(Failure.STATE):
            site.state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            storage.write_json(path, known, migrations.ROSTER)
        names = ", ".join(sorted(roster))
        site.observer.note(f"{query.study.name}: masked among {names}; roster {digest}.")


def _known(site: Site) -> dict[str, dict[str, Any]]:
    """The peers' `keys`, and by study its roster's digest, its `sites` and their `changes`."""
    path = site.state_folder / PEERS_NAME
    with failing_as(Failure.STATE):
        try:
            known = storage.read_json(path, migrations.ROSTER) if path.exists() else {}
        except DamagedError:
            known, kept = {}, storage.set_aside(path).name
            site.observer.note(
                f"{path} was damaged, and is kept as {kept}. The site learns the other sites' "
                "keys anew."
            )
    return {part: dict(known.get(part, {})) for part in ("keys", "studies", "sites", "changes")}
