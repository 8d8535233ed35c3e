"""Whole studies under privacy, a policy and robust averaging."""

import itertools

import pytest
from flwr.app import Message
from opacus.accountants import RDPAccountant

from fedprompt.api import audit
from fedprompt.client import training
from fedprompt.client.privacy.accounting import ORDERS
from fedprompt.client.privacy.ledger import Ledger
from fedprompt.common.errors import InputError, RunError
from fedprompt.common.files import storage
from fedprompt.common.queries.training import TrainReply
from fedprompt.common.wire.messages import from_record, holds, pack, unpack
from fedprompt.server.run_info import amended_info
from sites import seed_the_noise
from studies import METHODS, Federation, study

PRIVATE = {"privacy.epsilon": 8, "partition.clients": 2, "partition.scheme": "iid", "rounds": 2}

pytestmark = pytest.mark.filterwarnings("ignore:Optimal order")


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    seed_the_noise(monkeypatch)


def changing_updates(change):
    def tamper(site, request, reply):
        if not holds(reply.content, TrainReply):
            return reply
        start = from_record(request.content["arrays"])
        return Message(
            pack(*change(site, start, *unpack(reply.content, TrainReply))), reply_to=request
        )

    return tamper


@pytest.mark.parametrize("method", METHODS)
def test_a_strict_site_sends_no_loss_diagnostics_or_small_count(tmp_path, pictures, method):
    settings = PRIVATE | {"partition.policy": "strict"}
    folder = Federation(tmp_path / "run", pictures, method, settings).run().folder
    (first, last), summary = folder.rounds(), folder.summary()
    assert 0 < first["epsilon"] < last["epsilon"] <= summary["epsilon"] <= 8
    assert (summary["epsilon"], summary["delta"]) == (pytest.approx(8, rel=0.015), 1e-5)
    assert (last["loss"], summary["declined"], summary["missing"]) == (None, {}, {})
    assert (summary["train_counts"] is None) == (method not in ("capt", "hybrid"))
    assert (last["validation"]["mean_of_sites"], summary["confusion"]) == (True, [])
    for site, line in last["sites"].items():
        assert (line["loss"], line.get("diagnostics")) == (None, None)
        assert summary["sites"][site]["global"]["accuracy"] is not None
        (sent,) = audit(folder.path / "sites" / site).studies
        assert line["epsilon"] <= sent.epsilon == summary["sites"][site]["epsilon"]
        assert not {"training loss", "diagnostics", "exact label counts"} & set(sent.contents)


def test_a_private_study_learns(tmp_path, pictures):
    settings = PRIVATE | {"rounds": 3, "partition.clients": 1, "training.epochs": 4}
    summary = Federation(tmp_path / "run", pictures, "promptfl", settings).run().folder.summary()
    assert summary["accuracy"] > max(0.45, summary["zero_shot_accuracy"])


def test_scores_do_not_steer_a_private_capt(tmp_path, pictures):
    settings = PRIVATE | {"rounds": 8, "partition.clients": 1, "partition.max_train_images": 4}
    folder = Federation(tmp_path / "run", pictures, "capt", settings).run().folder
    assert {record["method"]["period"] for record in folder.rounds()} == {1}
    assert folder.checkpoint().strategy_values["bandit"] == []


class KilledError(BaseException):
    pass


@pytest.mark.usefixtures("true_size")
def test_epsilon_is_the_accountants_across_kills_at_every_write(tmp_path, pictures, monkeypatch):
    settings = PRIVATE | {"rounds": 4, "partition.clients": 1, "training.batch_size": 40}
    federation = Federation(tmp_path / "run", pictures, "fedmap", settings)
    images = len(federation.plan.sites["site-1"]["train"])
    write, backward = storage.write_atomically, training.noised_backward
    accountant, taken, seen = RDPAccountant(), [], set()

    def counted(*given):
        taken.append({"noise_multiplier": given[4], "sample_rate": given[5] / images})
        backward(*given)

    def dying(path, content):
        """Each file's first write of round 2 fails. Steps count once a file could tell of them."""
        steps, taken[:] = taken[:], []
        if len(federation.folder.rounds()) == 1 and path.name[:6] not in seen:
            seen.add(path.name[:6])
            raise KilledError
        for step in steps:
            accountant.step(**step)
        write(path, content)

    monkeypatch.setattr(training, "noised_backward", counted)
    monkeypatch.setattr(storage, "write_atomically", dying)
    for attempt in itertools.count():
        federation.reconnect(attempt)
        try:
            summary = federation.run().folder.summary()
            break
        except KilledError:
            continue
    assert seen == {"privac", "reply-", "round-", "checkp", "model.", "rounds"}
    size = Ledger.read(tmp_path / "run/sites/site-1").charges()[0]
    accountant.step(noise_multiplier=size.noise_multiplier, sample_rate=1)
    assert summary["epsilon"] == pytest.approx(accountant.get_epsilon(1e-5, alphas=ORDERS))
    assert 7.9 < summary["epsilon"] <= 8
    # The round whose reply was lost after its charge was trained twice, and paid for twice.
    assert len(Ledger.read(tmp_path / "run/sites/site-1").charges()) == 1 + 5


def test_more_rounds_need_more_epsilon(tmp_path, pictures):
    federation = Federation(tmp_path / "run", pictures, "fedmap", PRIVATE).run()
    for values, message in (
        ({"rounds": 3}, "need a larger privacy.epsilon"),
        ({"privacy.epsilon": 7}, "only upwards"),
        ({"privacy.epsilon": None}, "only upwards"),
    ):
        with pytest.raises(InputError, match=message):
            amended_info(federation.folder, values)
    more = amended_info(federation.folder, {"rounds": 3, "privacy.epsilon": 10})
    federation.folder.write_info(more)
    assert 9.8 < federation.run().folder.summary()["epsilon"] <= 10


def test_privacy_settings_without_an_epsilon_are_a_mistake():
    with pytest.raises(InputError, match=r"do nothing without privacy\.epsilon"):
        study("fedmap", {"privacy.delta": 1e-6})


def test_a_private_study_takes_no_update_that_states_no_epsilon(tmp_path, pictures):
    federation = Federation(tmp_path / "run", pictures, "fedmap", PRIVATE)
    federation.grid.tamper = changing_updates(
        lambda site, start, body, arrays: (body.model_copy(update={"epsilon": None}), arrays)
    )
    with pytest.raises(RunError, match="not-private: site-1, site-2"):
        federation.run()


def test_a_study_goes_on_without_the_sites_that_decline(tmp_path, pictures):
    (policy := tmp_path / "ours.toml").write_text("min_train_images = 27")
    federation = Federation(tmp_path / "run", pictures, "capt", {"partition.policy": policy})
    policy.unlink()
    small = [site for site, parts in federation.plan.sites.items() if len(parts["train"]) < 27]
    folder = federation.run().folder
    assert 0 < len(small) < 4
    assert folder.summary()["declined"] == dict.fromkeys(small, "min_train_images")
    for record in folder.rounds():
        assert record["not_admitted"] == dict.fromkeys(small, "declined:min_train_images")
        assert record["accepted"] == 4 - len(small)


def test_a_simulation_that_every_site_would_decline_does_not_start(tmp_path, pictures):
    with pytest.raises(InputError, match="max_epsilon: the study has no differential privacy"):
        Federation(tmp_path / "run", pictures, "capt", {"partition.policy": "Strict"})


def test_robust_averaging_withstands_what_ruins_the_mean(tmp_path, pictures):
    def flip(site, start, body, arrays):
        return body, {
            k: start[k] - 10 * (v - start[k]) if site == 0 else v for k, v in arrays.items()
        }

    def attacked(name, robust):
        settings = {
            "rounds": 3,
            "partition.scheme": "iid",
            "partition.clients": 3,
            "training.epochs": 3,
        }
        federation = Federation(tmp_path / name, pictures, "promptfl", settings | robust)
        federation.grid.tamper = changing_updates(flip)
        return federation.run().folder

    plain = attacked("plain", {})
    robust = attacked("robust", {"robust.average": "median", "robust.max_norm": "auto"})
    assert plain.summary()["accuracy"] + 0.2 < robust.summary()["accuracy"]
    assert [record["clipped"] for record in robust.rounds()] == [["site-1"]] * 3
    assert (plain.summary()["clipped_updates"], robust.summary()["clipped_updates"]) == (0, 3)
