import json

import numpy as np
import pytest
from flwr.app import Error, Message, RecordDict

from fedprompt import api
from fedprompt.common.errors import RunError
from fedprompt.common.observer import Observer
from fedprompt.common.queries.evaluation import ScoreQuery
from fedprompt.common.queries.greeting import Hello
from fedprompt.common.queries.training import TrainQuery, TrainReply
from fedprompt.common.wire.messages import FailureReply, holds, pack, unpack
from studies import METHODS, Federation, assert_same_prompts


def poison(sites, from_round=1):
    def tamper(site, request, reply):
        if site not in sites or not holds(reply.content, TrainReply):
            return reply
        body, arrays = unpack(reply.content, TrainReply)
        if body.round < from_round:
            return reply
        return Message(pack(body, {k: v * np.nan for k, v in arrays.items()}), reply_to=request)

    return tamper


@pytest.mark.parametrize("mode", ["pooled", "read-only", "full"])
@pytest.mark.parametrize("method", METHODS)
def test_every_method_learns_and_predict_gives_the_same_figure(tmp_path, pictures, method, mode):
    settings = {"rounds": 8, "partition.scheme": "iid", "training.epochs": 3}
    if mode == "pooled":  # They cannot spread untrained features as TSA asks, so it would dominate.
        settings["fedmap.tsa_weight"] = 0
    Federation(tmp_path / "run", pictures, method, settings | {"backbone.prompt_mode": mode}).run()
    run = api.load_run(tmp_path / "run")
    summary = run.summary
    assert summary["accuracy"] > max(0.45, summary["zero_shot_accuracy"])
    assert [record["round"] for record in run.rounds] == list(range(1, 9))
    assert (summary["prompt_mode"], len(summary["round_seconds"])) == (mode, 8)
    correct = [p.label == p.path.split("/")[-2] for p in run.predict(pictures / "test")]
    assert np.mean(correct) == summary["accuracy"]


def test_predict_for_a_site_gives_its_personal_scores(tmp_path, pictures):
    settings = {"partition.clients": 2, "partition.scheme": "disjoint", "training.epochs": 3}
    federation = Federation(tmp_path / "run", pictures, "fedmgp", settings).run()
    run = api.load_run(tmp_path / "run")
    for site, parts in federation.plan.sites.items():
        paths = [pictures / sample.name for sample in parts["test"]]
        personal = list(run.predict(paths, site=site))
        correct = [p.label == s.label for p, s in zip(personal, parts["test"], strict=True)]
        assert np.mean(correct) == run.summary["sites"][site]["personal"]["accuracy"]
        assert personal != list(run.predict(paths))
    with pytest.raises(api.InputError, match="no site 'site-9'"):
        run.predict(pictures, site="site-9")


def test_predict_is_in_fp32_unless_asked(tmp_path, pictures):
    Federation(tmp_path / "run", pictures, "vpt", {"rounds": 1, "compute.precision": "bf16"}).run()
    run, images = api.load_run(tmp_path / "run"), pictures / "test/blue"
    usual = list(run.predict(images))
    assert usual == list(run.predict(images, precision="fp32"))
    assert usual != list(run.predict(images, precision="bf16"))
    with pytest.raises(api.InputError, match="precision 'fp8'"):
        run.predict(images, precision="fp8")


def test_fedmgp_with_one_text_group_is_promptfl(tmp_path, pictures):
    plain = {"groups": 1, "shared_groups": 1, "visual_tokens": 0, "text_tokens": 4, "text_noise": 0}
    fedmgp = Federation(tmp_path / "a", pictures, "fedmgp", {"fedmgp": plain}).run()
    promptfl = Federation(tmp_path / "b", pictures, "promptfl").run()
    assert_same_prompts(fedmgp.prompts, promptfl.prompts)


@pytest.mark.parametrize("method", ["fedmgp", "fedmap"])
def test_personal_prompts_prototypes_and_paths_stay_off_the_wire(tmp_path, pictures, method):
    federation = Federation(tmp_path / "run", pictures, method).run()
    shapes = {name: array.shape for name, array in federation.prompts.items()}
    for _, request, reply in federation.grid.traffic:
        for content in (request.content, reply.content):
            sent = {name: array.shape for name, array in content["arrays"].items()}
            if not holds(request.content, ScoreQuery):
                assert sent in ({}, shapes)
            elif content is reply.content:
                assert sent.keys().isdisjoint({*shapes, "prototypes"})
            assert str(pictures) not in content["body"]["json"]
            assert ".png" not in content["body"]["json"]
    assert method == "fedmap" or shapes["text"][0] == 2


def test_bad_replies_are_left_out_and_counted(tmp_path, pictures):
    federation = Federation(tmp_path / "run", pictures, "promptfl")

    def tamper(site, request, reply):
        if site > 1 and holds(request.content, TrainQuery):
            failure = pack(FailureReply(failure="site-error"))
            return Message(RecordDict() if site == 2 else failure, reply_to=request)
        return poison({1})(site, request, reply)

    federation.grid.tamper = tamper
    summary = federation.run().folder.summary()
    assert summary["refused_updates"] == {"not-finite": 3, "malformed": 3, "site-error": 3}
    assert all(np.isfinite(array).all() for array in federation.prompts.values())


def test_more_sites_are_invited_when_the_first_ones_fail(tmp_path, pictures):
    federation = Federation(tmp_path / "run", pictures, "capt", {"site_fraction": 0.25})
    federation.grid.tamper = poison({0, 1, 2})
    rounds = federation.run().folder.rounds()
    assert [record["accepted"] for record in rounds] == [1, 1, 1]
    assert max(record["invited"] for record in rounds) > 1


def test_when_every_site_fails_the_last_good_prompts_survive(tmp_path, pictures):
    settings = {"training.schedule": "constant"}
    good = Federation(tmp_path / "good", pictures, "fedmap", settings | {"rounds": 1}).run()
    federation = Federation(tmp_path / "run", pictures, "fedmap", settings)
    federation.grid.tamper = poison(range(4), from_round=2)
    with pytest.raises(RunError, match=r"Round 2 got 0 usable updates.* not-finite: site-1"):
        federation.run()
    assert_same_prompts(federation.prompts, good.prompts)
    assert federation.folder.summary() is None


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("steps", [{"epochs": 4}, {"batch_size": 99}])
def test_training_that_diverges_is_reported_as_such(tmp_path, pictures, method, steps):
    settings = {"rounds": 1, "training": {"optimizer": "sgd", "learning_rate": 1e36} | steps}
    with pytest.raises(RunError, match="Training diverged"):
        Federation(tmp_path / "run", pictures, method, settings).run()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"fingerprint": "0" * 64}, "wrong-backbone"),
        ({"classes": ("a", "b")}, "wrong-classes"),
        ({}, "wrong-protocol"),
    ],
)
def test_the_handshake_refuses_a_site_that_differs(tmp_path, pictures, change, reason):
    federation = Federation(tmp_path / "run", pictures, "promptfl", {"rounds": 1})

    def tamper(site, request, reply):
        if site:
            return reply
        hello = unpack(reply.content, Hello)[0].model_copy(update=change)
        content = pack(hello)
        content["body"]["protocol"] += not change
        return Message(content, reply_to=request)

    federation.grid.tamper = tamper
    (record,) = federation.run().folder.rounds()
    assert (list(record["not_admitted"].values()), record["accepted"]) == ([reason], 3)


@pytest.mark.parametrize("method", ["fedmgp", "capt"])
def test_a_site_may_join_late(tmp_path, pictures, method):
    federation = Federation(tmp_path / "run", pictures, method)
    federation.grid.offline = {3}

    class Connect(Observer):
        def round_finished(self, record):
            federation.grid.offline = set()

    assert [r["accepted"] for r in federation.run(Connect()).folder.rounds()] == [3, 4, 4]


def test_a_folder_of_a_later_format_is_refused(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(api.InputError, match="has format 2"):
        api.load_run(tmp_path)


def test_a_dead_worker_ends_the_simulation_and_spoils_no_round(tmp_path, pictures):
    federation = Federation(tmp_path / "run", pictures, "promptfl")

    def tamper(site, request, reply):
        died = site == 2 and federation.folder.rounds()
        return Message(Error(0, "ActorDiedError"), reply_to=request) if died else reply

    federation.grid.tamper = tamper
    with pytest.raises(RunError, match="worker process has died"):
        federation.run()
    assert [record["accepted"] for record in federation.folder.rounds()] == [4]


@pytest.mark.parametrize("method", ["vpt", "capt"])
def test_skipping_validation_changes_no_prompt(tmp_path, pictures, method):
    usual = Federation(tmp_path / "a", pictures, method, {"rounds": 8}).run()
    sparse = Federation(tmp_path / "b", pictures, method, {"rounds": 8, "validation_period": 3})
    assert_same_prompts(sparse.run().prompts, usual.prompts)
    rounds = sparse.folder.rounds()
    merged = {record["round"] for record in rounds if record["method"].get("global_round")}
    assert {r["round"] for r in rounds if r["validation"]["images"]} == {3, 6, 8} | merged
    assert "How it learned" in api.load_run(sparse.folder.path).report().read_text()
