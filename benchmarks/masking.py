"""What masking adds to a deployed round, and how long a site takes to mask `oneshot`'s sums.

    python benchmarks/masking.py [--sites 10] [--backbone NAME] [--rounds 4]

FedMAP at real sites of 32 training images, over TLS on loopback, with validation. The two studies
take turns, and a time is the median of the rounds after the first.
"""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from fedprompt import api  # noqa: I001  (before Flower is imported)
import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from services import Services

from fedprompt.client.secagg.keys import add_masks
from fedprompt.common.settings.study import DEFAULT_BACKBONE
from fedprompt.common.statistics.fixed_point import encode
from fedprompt.common.wire.masking import Attempt, Offer


def sums_seconds(sites, numbers=1_200_000):
    keys = {str(number): X25519PrivateKey.generate() for number in range(sites)}
    offers = {
        name: Offer(key=key.public_key().public_bytes_raw().hex(), withholds=(), signature="")
        for name, key in keys.items()
    }
    values, start = np.random.default_rng(0).random(numbers), time.perf_counter()
    add_masks(
        {"gram": encode(values, sites)}, "0", keys["0"], Attempt(id="0" * 32, offers=offers), b""
    )
    return time.perf_counter() - start


def round_seconds(folder, given):
    settings = {"backbone.model": api.pull(given.backbone), "rounds": given.rounds}
    seconds = {"plain": [], "masked": []}
    with Services(folder, given.sites, relayed=False) as services:
        for name in ("server", *services.sites):
            services.start(name)
        for turn in range(2):
            for kind, taken in seconds.items():
                own = settings | {"secure_aggregation": kind == "masked", "join_timeout": 600}
                run = services.submit(f"{kind}-{turn}", wait=True, **own)
                taken += [record["seconds"] for record in run.rounds[1:]]
    return {kind: median(taken) for kind, taken in seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--backbone", default=DEFAULT_BACKBONE)
    parser.add_argument("--rounds", type=int, default=4)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print(json.dumps(round_seconds(Path(scratch), given) | {"sums": sums_seconds(given.sites)}))


if __name__ == "__main__":
    main()
