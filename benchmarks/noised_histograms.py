"""CAPT's tail accuracy with exact histograms, and with those that a private study would send.

Gradients get no noise, so that the histogram's effect stands alone. Only `private` has both.
"""

from functools import partial  # noqa: I001  (in_process comes before Flower)
from statistics import fmean

from in_process import arguments, measure
from flwr.app import Message

from fedprompt.client.gate.policy import Policy
from fedprompt.client.privacy.budget import Budget
from fedprompt.common.tasks.scores import TIERS, tiers
from fedprompt.common.queries.greeting import Hello
from fedprompt.common.queries.greeting import HelloQuery
from fedprompt.common.wire.messages import holds
from fedprompt.common.wire.messages import pack
from fedprompt.common.wire.messages import unpack
from fedprompt.common.settings.loading import amend

STUDY = {
    "method": "capt",
    "capt.period": 1,
    "rounds": 15,
    "partition.clients": 3,
    "partition.imbalance": 30,
    "partition.max_train_images": 200,
    "partition.max_evaluation_images": 100,
}
CASES = {"exact": None, "noised-8": 8, "noised-1": 1, "private": None}


def noise_histograms(epsilon, federation):
    def tamper(site, request, reply):
        if not holds(reply.content, Hello):
            return reply
        asked, (hello, arrays) = (
            unpack(request.content, HelloQuery)[0],
            unpack(reply.content, Hello),
        )
        private = asked.model_copy(
            update={"study": amend(asked.study, {"privacy.epsilon": epsilon})}
        )
        budget = Budget(federation.folder.path / f"ledger-{site}", Policy(), private)
        noised = hello.model_copy(update={"label_counts": budget.histogram(hello.label_counts)})
        return Message(pack(noised, arrays), reply_to=request)

    if epsilon:
        federation.grid.tamper = tamper


def true_tiers(federation, summary):
    """By the real class sizes. The run itself goes by the reported ones."""
    labels = [s.label for parts in federation.plan.sites.values() for s in parts["train"]]
    counts = [labels.count(name) for name in summary["classes"]]
    recalls = {tier: [] for tier in TIERS}
    for name, tier in zip(summary["classes"], tiers(counts), strict=True):
        recalls[tier].append(summary["per_class"][name]["recall"])
    means = {tier: fmean(values) for tier, values in recalls.items() if values}
    return means | {
        "counts": counts,
        "reported_counts": summary["train_counts"],
    }


if __name__ == "__main__":
    given = arguments(__doc__, CASES)
    for case in given.cases:
        settings = STUDY | ({"privacy.epsilon": 8} if case == "private" else {})
        measure(case, given, settings, partial(noise_histograms, CASES[case]), true_tiers)
