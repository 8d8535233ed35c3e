"""Plays the sites' side of a round by hand, for a strategy alone."""

from pkgutil import resolve_name
from types import SimpleNamespace

import numpy as np
from flwr.app import ConfigRecord, Message

from fedprompt.common.wire.messages import (
    Report,
    TrainReply,
    TrainRequest,
    pack,
    to_record,
    unpack,
)
from fedprompt.common.wire.transport import set_task_identity
from fedprompt.strategies.roster import Roster

FINGERPRINT = "f" * 64


def floats(values):
    return np.array(values, dtype=np.float32)


def make_strategy(study, histograms, model, **options):
    set_task_identity()
    roster = Roster(fingerprint=FINGERPRINT)
    for node, (site, counts) in enumerate(histograms.items(), start=10):
        roster.admit(site, node, tuple(counts))
    strategy = resolve_name(study.spec.strategy)(study, "0" * 32, roster, **options)
    strategy.model = {name: floats(values) for name, values in model.items()}
    return strategy


def play(strategy, number, answers, validation=None):
    """`answers` gives each site's tensors, or (tensors, other fields).

    Returns the result, with what each site has `received`.
    """
    config = ConfigRecord({"sites": list(answers)})
    requests = strategy.configure_train(number, to_record(strategy.model), config, None)
    received, replies = {}, {}
    for (site, answer), request in zip(answers.items(), requests, strict=True):
        received[site] = unpack(request.content, TrainRequest)
        arrays, fields = answer if isinstance(answer, tuple) else (answer, {})
        usual = {
            "round": number,
            "fingerprint": FINGERPRINT,
            "examples": sum(strategy.roster.members[site].label_counts),
            "loss": 1.0,
            "report": Report(),
        }
        content = pack(TrainReply(**usual | fields), {k: floats(v) for k, v in arrays.items()})
        replies[site] = Message(content, reply_to=request)
    training = strategy.trained(number, replies)
    strategy.end_round(number, validation and validation(training))
    return SimpleNamespace(**vars(training), received=received)
