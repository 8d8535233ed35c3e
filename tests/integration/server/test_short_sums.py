"""`oneshot` with a Gram matrix in 30 bits, as it has on a real backbone."""

import numpy as np
import pytest
from flwr.app import Message

from fedprompt import api
from fedprompt.common.queries.sums import SumReply
from fedprompt.common.statistics import short_gram
from fedprompt.common.wire import tensors
from fedprompt.common.wire.messages import Failure, FailureReply, holds, pack, size_of, unpack
from learning import samples_of
from sites import Visit
from studies import Federation, study

WEIGHTS = {"class_weights": np.float32([0.1, 0.3, 0.5, 0.9])}


def shorten(monkeypatch):
    monkeypatch.setattr(short_gram, "MOST_EXACT_WIDTH", 16)
    monkeypatch.setattr(tensors, "_FEWEST_PACKED", 128)


def run(out, pictures, settings, tamper=lambda site, request, reply: reply):
    """The study, and the bytes of all sites' sums."""
    settings = {"oneshot.shrinkage": 0.01, "partition.scheme": "iid"} | settings
    federation, sizes = Federation(out, pictures, "oneshot", settings), []

    def measure(site, request, reply):
        sizes.append(size_of(reply.content) * holds(reply.content, SumReply))
        return tamper(site, request, reply)

    federation.grid.tamper = measure
    return federation.run(), sum(sizes)


def assert_same_model(first, second):
    for name, value in first.prompts.items():
        np.testing.assert_allclose(second.prompts[name], value, atol=1e-3 * abs(value).max())


@pytest.mark.parametrize("settings", [{}, {"secure_aggregation": True}, {"folds": 2}], ids=str)
def test_fewer_bytes_give_the_same_model(pictures, tmp_path, monkeypatch, settings):
    exact, many = run(tmp_path / "exact", pictures, settings)
    shorten(monkeypatch)
    short, few = run(tmp_path / "short", pictures, settings)
    assert_same_model(exact, short)
    assert few < 0.65 * many
    summaries = [each.folder.summary() for each in (exact, short)]
    assert summaries[0]["balanced_accuracy"] == summaries[1]["balanced_accuracy"]


@pytest.mark.parametrize("spoilt", ["first", "second"])
def test_a_site_that_fails_either_exchange_is_in_no_sum(pictures, tmp_path, monkeypatch, spoilt):
    def failing(is_due):
        def tamper(site, request, reply):
            if site or not holds(reply.content, SumReply):
                return reply
            if not is_due(unpack(reply.content, SumReply)[1]):
                return reply
            return Message(pack(FailureReply(failure=Failure.INTERNAL)), reply_to=request)

        return tamper

    exact, _ = run(tmp_path / "exact", pictures, {}, failing(lambda sent: "gram" in sent))
    shorten(monkeypatch)
    tamper = failing(lambda sent: "weight" in sent and ("gram" in sent) == (spoilt == "second"))
    short, _ = run(tmp_path / "short", pictures, {}, tamper)
    assert_same_model(exact, short)
    assert short.folder.rounds()[0]["refused"] == {"site-1": "site-error"}


def test_both_answers_pass_the_gate_and_stand_in_the_log(tiny, pictures, tmp_path, monkeypatch):
    shorten(monkeypatch)
    site = Visit(tiny, tmp_path, samples_of(pictures), study("oneshot"), feature_sums="clear")
    reply, spread = site.sums("moments", WEIGHTS)
    assert spread.keys() == {"weight", "weighted_sum", "weighted_squares"}
    scales = np.ones(sum(reply.widths), "f")
    for bad in (0 * scales, np.nan * scales, scales[1:]):
        assert site.sums("moments", WEIGHTS | {"scales": bad}) == "bad-request"
    assert "gram" in site.sums("moments", WEIGHTS | {"scales": scales})[1]
    contents = api.audit(tmp_path).studies[0].contents
    assert contents["exact mean and variance of each feature"] == 2
    assert contents["exact sums of products of features"] == 1
