"""What a site refuses in a masked study, and of sums that overlap."""

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from hypothesis import given
from hypothesis import strategies as st

from fedprompt import api
from fedprompt.client.gate.audit_log import AuditLog
from fedprompt.client.gate.policy import Policy
from fedprompt.client.privacy.ledger import Ledger
from fedprompt.client.privacy.reconciling import rebuilt
from fedprompt.client.secagg.keys import add_masks
from fedprompt.common.wire.kits import ssh_text
from fedprompt.common.wire.masking import Attempt, Offer, roster_digest
from learning import samples_of
from sites import Visit
from studies import study

WEIGHTS = {"class_weights": np.ones(4, "f")}


@pytest.fixture
def sites(tiny, pictures, tmp_path):
    found = []
    for number, name in enumerate(["north", "south", "west", "east"]):
        chosen, samples = (
            study("vpt", {"secure_aggregation": True}),
            samples_of(pictures)[number::4],
        )
        found.append(Visit(tiny, tmp_path / name, samples, chosen, feature_sums="masked"))
        found[-1].name, found[-1].key = name, ec.generate_private_key(ec.SECP256R1())
    return found


def enrolled(sites, study_id="a"):
    roster = {site.name: ssh_text(site.key.public_key()) for site in sites}
    for site in sites:
        site.masked, site.study_id = {"roster": roster}, study_id * 32
    return roster


def keyed(sites, attempt="1" * 32):
    for site in sites:
        site.masked.pop("masking", None)
    offers = {site.name: site.offer(attempt)[0].offer for site in sites}
    for site in sites:
        site.masked["masking"] = Attempt(id=attempt, offers=offers)
    return offers


@given(st.integers(3, 6), st.lists(st.integers(-(2**59), 2**59), min_size=1, max_size=5))
def test_masks_cancel_in_the_sum_of_all_and_of_no_fewer(count, numbers):
    keys = {str(n): X25519PrivateKey.from_private_bytes(bytes([8 * n]) * 32) for n in range(count)}
    offers = {
        name: Offer(key=key.public_key().public_bytes_raw().hex(), withholds=(), signature="")
        for name, key in keys.items()
    }
    attempt, values = Attempt(id="0" * 32, offers=offers), np.array(numbers)
    sent = [add_masks({"x": values}, name, key, attempt, b"")["x"] for name, key in keys.items()]
    assert sum(sent).tolist() == [count * number for number in numbers]
    assert (sum(sent[1:]) != (count - 1) * values).all()


def test_a_key_serves_one_message_and_reaches_no_disk(sites, tmp_path):
    enrolled(sites)
    keyed(sites)
    secret = sites[0].context.state["masking"]["key"]
    reply, sent = sites[0].train()
    assert (reply.examples, reply.loss, sent["visual"].dtype) == (0, None, np.int64)
    assert sites[0].train() == "key-lost"
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    assert secret not in stored
    assert secret.hex().encode() not in stored


def test_nothing_leaves_without_a_mask(sites):
    enrolled(sites)
    reply, _ = sites[0].hello()
    assert (reply.train_images, reply.label_counts) == (0, None)
    assert sites[0].train() == sites[0].evaluate() == "declined:masking"


@pytest.mark.parametrize("change", [{"key": "5" * 64}, {"withholds": ("counts",)}, None])
def test_a_swapped_or_missing_key_of_an_attempt_is_refused(sites, change):
    enrolled(sites)
    offers = keyed(sites)
    south = offers.pop("south")
    offers |= {"south": south.model_copy(update=change)} if change else {}
    sites[0].masked["masking"] = Attempt(id="1" * 32, offers=offers)
    assert sites[0].train() == "declined:roster"


def test_a_peer_s_new_key_is_refused_until_the_policy_names_the_new_roster(sites):
    enrolled(sites)
    assert sites[0].hello()[0].site == "north"
    sites[1].key = ec.generate_private_key(ec.SECP256R1())
    roster = enrolled(sites, "b")
    assert sites[0].hello() == "declined:roster"
    sites[0].policy = Policy(roster=roster_digest(roster).upper())
    assert sites[0].hello()[0].site == "north"


def test_a_roster_that_is_too_small_or_not_the_known_one_is_refused(sites):
    enrolled(sites[:2])
    assert sites[0].hello() == "declined:min_roster"
    sites[2].key = sites[1].key
    enrolled(sites[:3])
    assert sites[0].hello() == "declined:min_roster"
    enrolled([*sites[:2], sites[3]])
    for rules, rule in (({"min_roster": 4}, "min_roster"), ({"roster": "0" * 64}, "roster")):
        sites[0].policy = Policy(**rules)
        assert sites[0].hello() == f"declined:{rule}"


def test_each_change_of_a_study_s_roster_needs_an_approval_of_its_own(sites, tmp_path):
    """Or a coordinator could have both rosters answer every round."""
    north, state = sites[0], tmp_path / "north"
    enrolled(sites)
    keyed(sites)
    assert north.train()[0].round == 1
    changes = [(sites[:3], "Leaving: east."), (sites, "Joining: east."), (sites[:3], "Leaving")]
    for number, (roster, who) in enumerate(changes, 1):
        enrolled(roster)
        assert north.hello() == north.offer("1" * 32) == "declined:overlap"
        (waiting,) = (each for each in api.proposals(state) if each.verdict == "waiting")
        assert waiting.warnings[0].startswith(f"Change {number} of this study's sites. {who}")
        api.approve(state, waiting.code)
        assert north.hello()[0].site == north.hello()[0].site == "north"


def test_a_policy_can_demand_masking(sites):
    sites[0].study, sites[0].policy = study("vpt"), Policy(masking=True)
    assert sites[0].hello() == "declined:masking"


def test_the_same_values_under_a_second_roster_are_refused_unless_approved(sites):
    north = sites[0]
    enrolled(sites)
    keyed(sites)
    assert north.train()[0].round == 1
    enrolled(sites, "b")
    assert north.hello()[0].site == "north"
    enrolled(sites[:3], "c")
    assert north.hello() == north.offer("2" * 32) == "declined:overlap"
    (proposal,) = api.proposals(north.folder)
    assert "with other sites" in proposal.warnings[0]
    api.approve(north.folder, proposal.code)
    keyed(sites[:3])
    assert north.train()[0].round == 1
    api.decline(north.folder, proposal.code)
    north.study = study("vpt", {"secure_aggregation": True, "rounds": 9})
    assert north.hello() == "declined:approval"


@pytest.mark.parametrize("demands", [False, True])
def test_a_site_does_not_lift_the_mask_of_a_peer_that_demands_one(sites, demands):
    for site in sites:
        site.policy = Policy(masking=demands and site.name == "east")
    enrolled(sites)
    keyed(sites)
    sites[0].train()
    sites[0].masked, sites[0].study, sites[0].study_id = {}, study("vpt"), "b" * 32
    assert (sites[0].train() == "declined:overlap") == demands


def test_damaged_records_ask_for_a_decision_and_stop_nothing_for_good(sites):
    enrolled(sites)
    keyed(sites)
    sites[0].train()
    for path in (*sites[0].folder.glob("releases/*"), sites[0].folder / "peers.json"):
        path.write_bytes(b"")
    sites[0].samples = sites[0].samples[1:]
    enrolled(sites, "b")
    assert sites[0].hello() == "declined:overlap"
    api.approve(sites[0].folder, api.proposals(sites[0].folder)[0].code)
    assert sites[0].hello()[0].site == "north"


@pytest.mark.usefixtures("true_size")
def test_sums_of_features_are_repeated_but_not_for_one_image_less(tiny, pictures, tmp_path):
    def summed(study_id, samples, settings=None):
        chosen = study("oneshot", settings)
        site = Visit(tiny, tmp_path, samples, chosen, study_id, feature_sums="clear")
        return site.sums(*(("mean", {}) if settings else ("moments", WEIGHTS)))

    samples = samples_of(pictures)
    np.testing.assert_equal(summed("a", samples[::2])[1], summed("b", samples[::2])[1])
    assert summed("c", samples[2::2]) == "declined:overlap"
    assert summed("d", samples[1::2])[0].examples == 60
    assert summed("e", samples[2::2], {"privacy.epsilon": 8})[0].examples == 59


@pytest.mark.usefixtures("true_size")
def test_a_repeated_attempt_spends_no_more_privacy(sites):
    for site in sites:
        site.study = study("hybrid", {"secure_aggregation": True, "privacy.epsilon": 4})
        # Or the log would hold small noised counts as 0, and the ledger as they were drawn.
        site.policy = site.policy.model_copy(update={"min_count": 1})
    enrolled(sites)
    spent = []
    for attempt in "12":
        keyed(sites, attempt * 32)
        assert sites[0].hello()[0].epsilon
        keyed(sites, attempt * 32)
        spent.append(sites[0].train()[0].epsilon)
    ledger = Ledger.read(sites[0].folder)
    assert (spent[0], len(ledger.charges())) == (spent[1], 3)
    assert rebuilt(AuditLog(sites[0].folder).surviving(), Policy(), Ledger()) == ledger
