"""Plays the sites' side of a round by hand, for a strategy alone."""

from pkgutil import resolve_name
from types import SimpleNamespace

import numpy as np
from flwr.app import ConfigRecord, Message

from fedprompt.common.queries.training import Report, TrainQuery, TrainReply
from fedprompt.common.wire.messages import pack, to_record, unpack
from fedprompt.common.wire.transport import set_task_identity
from fedprompt.strategies.roster import Roster
from fedprompt.strategies.screening import RefusedError, Update, check_reply, open_reply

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
        received[site] = unpack(request.content, TrainQuery)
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
    updates, refused = [], {}
    for site, message in sorted(replies.items()):
        try:
            update = Update(site, *open_reply(message, TrainReply))
            check_reply(strategy.train_query(number), site, update.reply, strategy.roster)
            strategy.check_update(number, update)
            updates.append(update)
        except RefusedError as error:
            refused[site] = error.reason
    _, metrics = strategy.aggregate_train(number, replies.values())
    nodes = metrics["clipped"] if metrics else []
    training = SimpleNamespace(
        updates=updates,
        refused=refused,
        is_applied=metrics is not None,
        loss=metrics and metrics.get("loss"),
        clipped=[site for site, node in sorted(strategy.roster.nodes.items()) if node in nodes],
        details=metrics and strategy.describe(number, updates),
        received=received,
    )
    strategy.end_round(number, validation and validation(training))
    return training
