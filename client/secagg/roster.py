"""Whom a site will hide among. It remembers each peer's key, and each study's roster."""

from fedprompt.client.gate.policy import DeclinedError
from fedprompt.client.site import Site, failing_as
from fedprompt.common import migrations
from fedprompt.common.errors import DamagedError
from fedprompt.common.files import storage
from fedprompt.common.queries.base import Query
from fedprompt.common.wire.masking import roster_digest
from fedprompt.common.wire.messages import Failure, Rule

PEERS_NAME = "peers.json"


def check(site: Site, query: Query) -> None:
    roster, policy = query.roster or {}, site.policy
    digest = roster_digest(roster)
    if len({*roster.values()}) < max(len(roster), policy.min_roster):
        raise DeclinedError(Rule.MIN_ROSTER, f"the roster has {len({*roster.values()})} keys")
    if site.public_key is None or roster.get(site.name) != site.public_key:
        raise DeclinedError(Rule.ROSTER, "the roster does not have this site's own key")
    if policy.roster not in (None, digest):
        raise DeclinedError(Rule.ROSTER, f"the roster's digest is {digest}")
    if not query.study.secure_aggregation:  # For counts, a changed roster asks for a decision.
        return
    keys, studies = _known(site)
    if studies.get(query.study_id, digest) != digest:
        raise DeclinedError(Rule.ROSTER, "the study began with another roster")
    # A digest in the policy has been compared between the hospitals, which outranks a first sight.
    swapped = [name for name, key in roster.items() if keys.get(name, key) != key]
    if swapped and policy.roster is None:
        raise DeclinedError(
            Rule.ROSTER,
            f"{swapped[0]} has another key than before. If its hospital confirms the roster's "
            f'digest, put roster = "{digest}" into the policy',
        )


def remember(site: Site, query: Query) -> None:
    """Of a study that is admitted, so that a declined one pins no key."""
    roster, (keys, studies) = query.roster or {}, _known(site)
    digest, path = roster_digest(roster), site.state_folder / PEERS_NAME
    if query.study_id not in studies or not roster.items() <= keys.items():
        with failing_as(Failure.STATE):
            site.state_folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            content = {"keys": keys | roster, "studies": studies | {query.study_id: digest}}
            storage.write_json(path, content, migrations.ROSTER)
        names = ", ".join(sorted(roster))
        site.observer.note(f"{query.study.name}: masked among {names}; roster {digest}.")


def _known(site: Site) -> tuple[dict[str, str], dict[str, str]]:
    """The peers' keys, and each study's digest."""
    path = site.state_folder / PEERS_NAME
    with failing_as(Failure.STATE):
        try:
            known = storage.read_json(path, migrations.ROSTER) if path.exists() else {}
        except DamagedError:
            known, kept = {}, storage.set_aside(path).name
            site.observer.note(f"{path} was damaged, and is kept as {kept}. Keys are pinned anew.")
    return dict(known.get("keys", {})), dict(known.get("studies", {}))
