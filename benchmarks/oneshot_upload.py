"""What a site uploads for `oneshot`, and whether the model depends on that or on the dealing.

    python benchmarks/oneshot_upload.py DATA [--set KEY=VALUE ...]

The first study sends its Gram matrix in 64 bits. The others are compared with it on all images.
The shrinkage is the least that `auto` can choose, at which rounding matters most.
"""

import argparse
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from fedprompt.common.settings.loading import parse_assignment  # noqa: I001  (before Flower)

import torch

from fedprompt.client.data.loading import open_dataset
from fedprompt.client.inference import cut_into_batches
from fedprompt.client.learners.base import new_learner
from fedprompt.common.statistics import short_gram
from fedprompt.common.wire.messages import size_of
from fedprompt.simulation.sites import open_encoder
from studies import Federation

USUAL = {"backbone.model": "ViT-B-32:openai", "classes": (), "oneshot.shrinkage": 0.01, "rounds": 1}
# Up to how many features the matrix has 64 bits, and the study's own settings.
CASES = {
    "64 bits, 3 sites": (10**6, {"partition.clients": 3, "partition.scheme": "iid"}),
    "30 bits, 7 sites": (short_gram.MOST_EXACT_WIDTH, {"partition.clients": 7}),
    "30 bits, 4 masked": (short_gram.MOST_EXACT_WIDTH, {"secure_aggregation": True}),
}


def run(data, settings, out):
    """The finished study, and the most bytes that a site sent in all of it."""
    federation, sent = Federation(out, data, "oneshot", settings), Counter()

    def count(site, request, reply):
        sent[site] += size_of(reply.content)
        return reply

    federation.grid.tamper = count
    return federation.run(), max(sent.values())


def features_of(data, study):
    learner = new_learner(study, open_encoder(study.backbone, study.compute), None)
    batches = cut_into_batches(open_dataset(data).samples)
    return torch.cat([learner.summed_features(batch) for batch in batches]).double().cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    usual, features, first = USUAL | dict(map(parse_assignment, given.set)), None, None
    for name, (width, own) in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            with patch.object(short_gram, "MOST_EXACT_WIDTH", width):
                done, size = run(given.data, usual | own, Path(scratch, "run"))
            weights, bias = (torch.tensor(done.prompts[k]).double() for k in ("weights", "bias"))
            score = done.folder.summary()["balanced_accuracy"]
        features = features_of(given.data, done.plan.info.study) if features is None else features
        found = (features @ weights.T + bias).softmax(1)
        first = found if first is None else first
        print(
            f"{name:19}{size / 1e6:6.2f} MB, balanced accuracy {score:.4f}, "
            f"probabilities at most {(found - first).abs().max():.1e} apart",
            flush=True,
        )


if __name__ == "__main__":
    main()
