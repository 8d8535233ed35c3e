"""Accuracy when 2 of 10 sites send their updates sign-flipped and scaled by 10."""

from in_process import arguments, measure  # noqa: I001  (before Flower is imported)
from flwr.app import Message

from fedprompt.common.queries.training import TrainReply
from fedprompt.common.wire.messages import from_record
from fedprompt.common.wire.messages import holds
from fedprompt.common.wire.messages import pack
from fedprompt.common.wire.messages import unpack

STUDY = {
    "method": "fedmap",
    "rounds": 15,
    "partition.clients": 10,
    "partition.max_train_images": 48,
    "partition.max_evaluation_images": 40,
}
ATTACKERS, SCALE = (0, 1), -10
CASES = {
    "clean": {},
    "mean": {},
    "median": {"robust.average": "median"},
    "trimmed-mean": {"robust.average": "trimmed-mean"},
    "bound": {"robust.max_norm": "auto"},
}


def flip(site, request, reply):
    if site not in ATTACKERS or not holds(reply.content, TrainReply):
        return reply
    body, trained = unpack(reply.content, TrainReply)
    start = from_record(request.content["arrays"])
    sent = {name: start[name] + SCALE * (trained[name] - start[name]) for name in start}
    return Message(pack(body, sent), reply_to=request)


def attack(federation):
    federation.grid.tamper = flip


if __name__ == "__main__":
    given = arguments(__doc__, CASES)
    for case in given.cases:
        measure(case, given, STUDY | CASES[case], *([] if case == "clean" else [attack]))
