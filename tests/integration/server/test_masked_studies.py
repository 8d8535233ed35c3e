"""A masked study gives the plain one's results, and the coordinator keeps only totals."""

import json
import random
from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import chisquare

from fedprompt import api
from fedprompt.api.extend import Bucket, PromptStrategy, Weighted
from fedprompt.client.privacy import randomness
from fedprompt.client.snapshots import Snapshots
from fedprompt.common.methods import registry
from fedprompt.common.queries.training import TrainQuery, TrainReply
from fedprompt.common.wire.masking import CHECK
from fedprompt.common.wire.messages import digests, from_record, holds, pack, unpack
from fedprompt.server.monitoring.collector import RunsCollector
from studies import METHODS, Federation, study

THREE = {"partition.clients": 3, "rounds": 2, "capt.period": 1, "oneshot.leave_one_out": False}
# A masked study's personal models do without their sites' class counts.
THREE |= {"personal_prior": False}
MASKED = THREE | {"secure_aggregation": True}
POOLED = ("images", "confusion", "train_counts", "train_images", "balanced_accuracy", "personal")


def assert_same_model(masked, plain):
    for name, expected in plain.prompts.items():
        np.testing.assert_allclose(masked.prompts[name], expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("method", "more"),
    [
        *((method, {}) for method in (*METHODS, "oneshot")),
        ("fedmap", {"anchors": "measured", "training.server_momentum": 0.5}),
        *((method, {"privacy.epsilon": 8}) for method in ("capt", "hybrid", "oneshot")),
    ],
)
def test_it_gives_the_plain_study_s_model_and_scores(pictures, tmp_path, monkeypatch, method, more):
    runs = []
    for name, settings in (("plain", THREE), ("masked", MASKED)):
        # The sites draw their noise in another order, so here each draw is the same.
        monkeypatch.setattr(randomness, "urandom", lambda size: random.Random(size).randbytes(size))
        runs.append(Federation(tmp_path / name, pictures, method, settings | more).run())
    assert_same_model(runs[1], runs[0])
    plain, masked = (run.folder.summary() for run in runs)
    assert {key: masked[key] for key in POOLED} == {key: plain[key] for key in POOLED}
    assert masked["auroc"] == pytest.approx(plain["auroc"], abs=1e-3)
    assert (masked["epsilon"], masked["without_counts"]) == (more.get("privacy.epsilon"), [])
    ours, theirs = (run.folder.rounds()[-1] for run in runs)
    assert ours["loss"] == pytest.approx(theirs["loss"], abs=1e-5)
    for site, entry in masked["sites"].items():
        assert {entry["train_images"], *entry["global"].values()} == {None}
        assert theirs["sites"][site]["examples"] is theirs["sites"][site]["loss"] is None
    assert runs[1].folder.evidence()["sites"] == {}
    assert "saw only the totals" in api.load_run(runs[1].folder.path).report().read_text()
    assert list(RunsCollector(runs[1].folder.path, api.Observer()).collect())


@pytest.fixture(scope="module")
def audited(pictures, tmp_path_factory):
    settings = MASKED | {"partition.policy": "default", "partition.scheme": "iid"}
    return Federation(tmp_path_factory.mktemp("m") / "run", pictures, "fedmap", settings).run()


def tensors(reply):
    return from_record(reply.content["arrays"])


def test_every_tensor_that_a_site_sends_is_uniform_noise(audited):
    for site in range(3):
        sent = [tensors(reply) for number, _, reply in audited.grid.traffic if number == site]
        masked = [value.ravel() for each in sent if CHECK in each for value in each.values()]
        assert len([each for each in sent if each and CHECK not in each]) == (site == 0)
        for position in np.concatenate(masked).view(np.uint8).reshape(-1, 8).T:
            assert chisquare(np.bincount(position, minlength=256)).pvalue > 1e-9


def test_the_coordinator_s_files_hold_no_site_s_own_update(audited, tmp_path):
    state, folder = audited.folder.path / "sites/site-1", audited.folder
    lines = [json.loads(line) for line in (state / "audit.jsonl").read_text().splitlines()]
    (*_, last) = (line for line in lines if line["kind"] == "TrainReply")
    (snapshot,) = state.glob("*/round-2.safetensors")
    upload = Snapshots(state, snapshot.parent.name).read(2).upload["visual"]
    assert last["unmasked"]["tensors"]["visual"]["sha256"] == digests({"v": upload})["v"]
    sent = {name: each["sha256"] for name, each in last["tensors"].items()}
    assert folder.rounds()[-1]["sites"]["site-1"]["digests"] == sent
    stored = b"".join(file.read_bytes() for file in folder.path.iterdir() if file.is_file())
    assert audited.prompts["visual"].tobytes()[:64] in stored
    for secret in (upload.tobytes()[:64], repr(last["unmasked"]["scalars"]["loss"]).encode()):
        assert secret not in stored
    contents = api.write_audit(state, tmp_path / "audit.html").studies[0].contents
    clear = {what for what in contents if not what.startswith("masked ")}
    assert clear == {"first prompts", "a key for masking"}
    assert "masked exact trained prompts" in (tmp_path / "audit.html").read_text()


def test_a_repeated_attempt_a_restart_and_a_resumed_study_use_new_masks(pictures, tmp_path):
    made, seen = Federation(tmp_path / "run", pictures, "vpt", MASKED), []

    def drop_one(site, request, reply):
        if holds(reply.content, TrainReply) and unpack(request.content, TrainQuery)[0].round == 1:
            seen.extend([tensors(reply)["visual"]] * (site == 0))
            if site == 2 and len(seen) < 3:
                raise InterruptedError
        return reply

    for seed in range(2):
        made.grid.tamper = drop_one
        with pytest.raises(InterruptedError):
            made.run()
        made.reconnect(seed)
    made.grid.tamper = drop_one
    assert_same_model(made.run(), Federation(tmp_path / "plain", pictures, "vpt", THREE).run())
    assert len(np.unique(seen)) == 3 * seen[0].size


@pytest.mark.parametrize("moment", ["TrainReply", '"kind":"moments"'])
def test_a_site_that_loses_its_key_voids_the_attempt_and_no_more(pictures, tmp_path, moment):
    made, forgotten = Federation(tmp_path / "run", pictures, "vpt", MASKED), []

    def forget(site, request, reply):
        if site == 0 and moment in str(dict(reply.content["body"])) and not forgotten:
            forgotten.append(made.grid.contexts.clear())
        return reply

    made.grid.tamper = forget
    assert_same_model(made.run(), Federation(tmp_path / "plain", pictures, "vpt", THREE).run())
    assert made.folder.summary()["auroc"] is not None
    assert any(b"key-lost" in str(reply.content).encode() for *_, reply in made.grid.traffic)


def test_showing_sites_different_models_yields_noise(pictures, tmp_path):
    made = Federation(tmp_path / "run", pictures, "vpt", MASKED)
    answer = made.grid.answer

    def another_model(request):
        is_first = made.grid.partitions[request.metadata.dst_node_id] == 0
        if is_first and holds(request.content, TrainQuery):
            body, model = unpack(request.content, TrainQuery)
            request.content = pack(body, {"visual": model["visual"] + np.float32(1e-6)})
        return answer(request)

    made.grid.answer = another_model
    with pytest.raises(api.RunError, match="masks do not cancel"):
        made.run()
    total = sum(tensors(r)["visual"] for *_, r in made.grid.traffic if holds(r.content, TrainReply))
    assert np.median(np.abs(total.astype(float))) > 2**60


@pytest.mark.parametrize("value", [np.nan, 1e9])
def test_an_update_that_would_spoil_the_sum_stays_at_its_site(
    pictures, tmp_path, monkeypatch, value
):
    def diverge(learner, state, *rest):
        state.prompts = {name: each + value for name, each in state.prompts.items()}
        return 1.0

    monkeypatch.setattr("fedprompt.client.training.train", diverge)
    with pytest.raises(api.RunError, match="not-finite"):
        Federation(tmp_path / "run", pictures, "vpt", MASKED).run()


def test_counts_are_summed_only_among_three_sites_that_give_them(pictures, tmp_path):
    (tmp_path / "policy.toml").write_text("label_counts = false\nown_scores = true")
    settings = MASKED | {"partition.policy": tmp_path / "policy.toml", "partition.scheme": "iid"}
    summary = Federation(tmp_path / "run", pictures, "vpt", settings).run().folder.summary()
    assert summary["auroc"] is summary["train_counts"] is None
    assert (summary["confusion"], summary["mean_of_sites"]) == ([], True)
    assert len(summary["without_histograms"]) == 3
    assert all(site["global"]["accuracy"] is not None for site in summary["sites"].values())


@pytest.mark.parametrize(
    ("method", "settings", "advice"),
    [
        ("fedmap", {"robust.average": "median"}, "robust.average .* Set it to mean"),
        ("fedmap", {"robust.max_norm": "auto"}, "robust.max_norm .* Leave it out"),
        ("fedmap", {"site_fraction": 0.5}, "site_fraction = 1"),
        ("capt", {"capt.period": 2}, "capt.period = 1"),
        ("capt", {"capt.period": "bandit"}, "capt.period = 1"),
        ("oneshot", {"oneshot.leave_one_out": True}, "leave_one_out = false"),
    ],
)
def test_what_cannot_be_masked_is_refused_with_what_would_do(method, settings, advice):
    with pytest.raises(api.InputError, match=advice):
        study(method, settings | {"secure_aggregation": True})


def test_two_sites_are_refused_before_their_data_is_read(tmp_path):
    with pytest.raises(api.InputError, match="takes 3 to 100 sites, and there are 2"):
        Federation(tmp_path / "run", tmp_path / "none", "vpt", MASKED | {"partition.clients": 2})


class OneSiteOneVote(PromptStrategy):
    """It has weights and a step of its own, and its updates still add up."""

    def buckets(self, update):
        return {Bucket(name): Weighted(value, 0.25) for name, value in update.arrays.items()}

    def combine(self, server_round, updates):
        return {k: 2 * v - self.model[k] for k, v in super().combine(server_round, updates).items()}


class Largest(PromptStrategy):
    def combine(self, server_round, updates):
        return max(updates, key=lambda update: update.reply.examples).arrays


@pytest.fixture
def added(monkeypatch):
    def install(strategy):
        monkeypatch.setattr("pictures.Added", strategy, raising=False)
        method = replace(registry.method("vpt"), strategy="pictures:Added")
        monkeypatch.setitem(registry._registered(), "vpt", method)

    return install


def test_an_added_strategy_whose_updates_add_up_can_be_masked(pictures, tmp_path, added):
    usual = Federation(tmp_path / "usual", pictures, "vpt", THREE).run()
    added(OneSiteOneVote)
    plain = Federation(tmp_path / "plain", pictures, "vpt", THREE).run()
    assert_same_model(Federation(tmp_path / "masked", pictures, "vpt", MASKED).run(), plain)
    assert np.abs(plain.prompts["visual"] - usual.prompts["visual"]).max() > 1e-3


def test_one_that_needs_a_site_s_own_update_is_refused(pictures, tmp_path, added):
    added(Largest)
    with pytest.raises(api.InputError, match="needs each site's own update"):
        Federation(tmp_path / "run", pictures, "vpt", MASKED).run()
