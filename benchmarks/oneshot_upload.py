"""What a site uploads for `oneshot`, and how far the encoding and the dealing move the model.

    python benchmarks/oneshot_upload.py DATA [--sites 7] [--set KEY=VALUE ...]

Four fifths of the images are dealt to sites by class, and their sums pass through real messages.
Each total's discriminant is compared on the rest with that of pooled images in float64. It is
solved directly, at the least shrinkage that `auto` can choose, where rounding matters most.
"""

import argparse

import numpy as np
import torch
from scipy.linalg import solve

from fedprompt.client.data.loading import open_dataset
from fedprompt.client.inference import cut_into_batches
from fedprompt.client.learners.base import new_learner
from fedprompt.common.queries.sums import MOMENTS, SumReply
from fedprompt.common.settings.loading import parse_assignment, resolve
from fedprompt.common.statistics import fixed_point, short_gram
from fedprompt.common.statistics.discriminant import triangle
from fedprompt.common.wire.messages import pack, size_of, unpack
from fedprompt.simulation.sites import open_encoder

SHRINKAGE = 0.01
REPLY = SumReply(kind="moments", fingerprint="0" * 64, widths=(1,))


def sums_of(features, members):
    return {
        "counts": members.sum(0),
        "sums": members.T @ features,
        "gram": (features.T @ features)[triangle(features.shape[1])],
        "weight": np.full(1, float(len(features))),
        "weighted_sum": features.sum(0),
        "weighted_squares": (features**2).sum(0),
    }


def exchange(sites, names, scales=None):
    """The totals, and the bytes of one reply."""
    total = dict.fromkeys(names, 0)
    for site in sites:
        sent = {name: fixed_point.encode(site[name]) for name in names}
        sent |= {} if scales is None else {"gram": short_gram.encode(site["gram"], scales)}
        received = unpack(message := pack(REPLY, sent), SumReply)[1]
        total = {name: total[name] + received[name] for name in names}
    found = {name: fixed_point.decode(value) for name, value in total.items()}
    found |= {} if scales is None else {"gram": short_gram.decode(total["gram"], found, scales)}
    return found, size_of(message)


def in_30_bits(sites):
    spread, first = exchange(sites, short_gram.spread_shapes(1))
    total, second = exchange(sites, sites[0], short_gram.choose_scales(spread))
    return total, first + second


def in_float32(sites):
    total = {name: sum(s[name].astype("f").astype("d") for s in sites) for name in MOMENTS}
    return total, sum(4 * value.size for value in total.values())


def logits_of(total, widths, features):
    means = total["sums"] / total["counts"][:, None]
    covariance = -total["sums"].T @ means
    covariance[triangle(len(covariance))] += total["gram"]
    covariance /= total["counts"].sum()
    spreads = [part.sum() for part in np.split(covariance.diagonal(), np.cumsum(widths)[:-1])]
    covariance[np.diag_indices(sum(widths))] += (
        SHRINKAGE * np.repeat(spreads, widths) / np.mean(widths)
    )
    away = means - means.mean(0)
    weights = solve(covariance, away.T, lower=True, assume_a="pos")
    return (features - means.mean(0)) @ weights - (away * weights.T).sum(1) / 2


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="class folders")
    parser.add_argument("--sites", type=int, default=7)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    given = parser.parse_args()
    data = open_dataset(given.data)
    usual = {"method": "oneshot", "backbone.model": "ViT-B-32:openai", "classes": data.classes}
    study = resolve(usual | dict(map(parse_assignment, given.set)))
    learner = new_learner(study, open_encoder(study.backbone, study.compute), None)
    features = torch.cat([*map(learner.summed_features, cut_into_batches(data.samples))])
    features, labels = features.double().cpu().numpy(), learner.task.encode_targets(data.samples)
    members, held = np.eye(len(data.classes))[labels], np.arange(len(labels)) % 5 == 0
    dealt = np.array_split(np.flatnonzero(~held), given.sites)
    sites = [sums_of(features[own], members[own]) for own in dealt]
    pooled = sums_of(features[~held], members[~held])
    exact = logits_of(pooled, learner.summed_widths, features[held])
    encodings = {
        "64 bits": lambda s: exchange(s, MOMENTS),
        "30 bits": in_30_bits,
        "float32": in_float32,
    }
    for name, add_up in encodings.items():
        total, size = add_up(sites)
        found = logits_of(total, learner.summed_widths, features[held])
        accuracy, error = (found.argmax(1) == labels[held]).mean(), abs(found - exact).max()
        print(f"{name:8}{size / 1e6:6.2f} MB, accuracy {accuracy:.4f}, logits within {error:.1e}")


if __name__ == "__main__":
    main()
