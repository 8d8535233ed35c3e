import json

import numpy as np
import pytest
import torch
from flwr.app import Message, RecordDict

from fedprompt import api
from fedprompt.client import site as site_module
from fedprompt.client.answers import training as answers
from fedprompt.client.app import ANSWERS, client_app
from fedprompt.client.gate.admission import admit
from fedprompt.client.gate.release import Answer
from fedprompt.client.learners.baselines import VPTLearner
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.site import Site
from fedprompt.common.queries.greeting import HelloQuery
from fedprompt.common.queries.training import Report, TrainQuery, TrainReply
from fedprompt.common.wire.messages import FailureReply, pack, unpack
from fedprompt.common.wire.transport import node_context, set_task_identity
from learning import samples_of
from sites import Visit
from studies import Federation, assert_same_prompts, study

HEADING = {"study_id": "a" * 32, "study": study("fedmgp")}
NOISE = {"text": [0.0, 1, 2, 3, 4], "visual": [4.0, 3, 2, 1, 0]}


@pytest.fixture
def make_site(tiny, pictures, tmp_path):
    parts = {"train": samples_of(pictures, every=10)}
    return lambda folder="state", parts_for=lambda _: parts: Site(
        "north", tmp_path / folder, parts_for, lambda _: ImageEncoder(tiny)
    )


def answer(site, how, request, arrays):
    return how(admit(site, request, arrays, RecordDict()), request, arrays)[:2]


def train(site, number, base):
    prompts = answer(site, answers.hello, HelloQuery(**HEADING, send_first_prompts=True), {})[1]
    return answer(
        site,
        answers.train,
        TrainQuery(**HEADING, round=number, base_round=base, vectors=NOISE),
        prompts,
    )


def test_a_repeated_request_gets_the_stored_reply(make_site, monkeypatch):
    reply, upload = train(make_site(), 1, 0)
    monkeypatch.setattr(answers.training, "train", lambda *_: pytest.fail("trained again"))
    again, upload_again = train(make_site(), 1, 0)
    assert again == reply
    assert_same_prompts(upload, upload_again)


def test_a_round_that_the_server_did_not_accept_leaves_no_trace(make_site):
    refused, spared, accepted = (make_site(name) for name in ("refused", "spared", "accepted"))
    for site in (refused, spared, accepted):
        train(site, 1, 0)
    train(refused, 2, 1)
    train(accepted, 2, 1)
    expected = train(spared, 3, 1)[1]
    assert_same_prompts(train(refused, 3, 1)[1], expected)
    assert not np.array_equal(train(accepted, 3, 2)[1]["text"], expected["text"])
    kept = sorted(path.stem for path in refused.state_folder.rglob("*.safetensors"))
    assert kept == ["round-1", "round-3"]


def test_only_a_code_leaves_a_failing_site(make_site):
    def unreadable(_):
        raise OSError("cannot read patient-4711.png")

    set_task_identity()
    site = make_site(parts_for=unreadable)
    request = Message(pack(HelloQuery(**HEADING)), 5, "query")
    reply = client_app(lambda _: site)(request, node_context(5))
    assert unpack(reply.content, FailureReply)[0].failure == "data-unreadable"
    assert b"4711" not in reply.content["body"].deflate()
    assert "patient-4711.png" in (site.state_folder / "site.log").read_text()


@pytest.mark.parametrize("arrays", [{}, {"text": np.zeros((2, 1, 2, 999), np.float32)}])
def test_a_site_trains_on_nothing_but_the_studys_prompts(make_site, arrays):
    with pytest.raises(site_module.SiteError, match="bad-request"):
        answer(
            make_site(),
            answers.train,
            TrainQuery(**HEADING, round=1, base_round=0, vectors=NOISE),
            arrays,
        )


@pytest.mark.parametrize("name", ["visual", "features"])
def test_no_tensor_leaves_but_the_prompts(tiny, pictures, tmp_path, monkeypatch, name):
    def finish(self, state, received):
        return state.prompts | {name: torch.zeros(5, 3)}, Report()

    monkeypatch.setattr(VPTLearner, "finish", finish)
    site = Visit(tiny, tmp_path, samples_of(pictures, every=10), study("vpt"))
    assert site.train() == "declined:methods"
    assert api.audit(tmp_path).studies[0].tensor_values == 0


class Chatty(TrainReply):
    file_name: str = "patient-4711.png"


def test_no_field_leaves_that_the_query_does_not_declare(tiny, pictures, tmp_path, monkeypatch):
    def chatty(admitted, query, model):
        reply, arrays, _ = answers.train(admitted, query, model)
        report = Report(scores={"effective_rank": 2, "age": 47.11}, vectors={"features": [47.11]})
        return Answer(Chatty(**dict(reply) | {"report": report}), arrays)

    monkeypatch.setitem(ANSWERS, TrainQuery, chatty)
    site = Visit(tiny, tmp_path, samples_of(pictures, every=10), study("fedmap"))
    reply, _ = site.train()
    assert (reply.report.scores, reply.report.vectors) == ({"effective_rank": 2}, {})
    sent = json.loads((tmp_path / "audit.jsonl").read_text().splitlines()[-1])["scalars"]
    assert sent == reply.model_dump()
    assert "file_name" not in sent


@pytest.mark.parametrize("kind", ANSWERS)
def test_every_query_declares_what_each_field_of_its_reply_discloses(kind):
    declared = kind.model_construct(**HEADING).reply_fields()
    assert {name.partition(".")[0] for name in declared} == kind.reply_type.model_fields.keys()


def test_one_learner_serves_a_whole_study(pictures, tmp_path, monkeypatch):
    federation, made, prepare = (
        Federation(tmp_path / "run", pictures, "vpt"),
        [],
        VPTLearner.prepare,
    )
    monkeypatch.setattr(VPTLearner, "prepare", lambda self: made.append(prepare(self)))
    assert (len(federation.run().folder.rounds()), len(made)) == (3, 1)
