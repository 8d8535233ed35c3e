"""The accuracy of `read-only` prompts against `full` ones, at equal epochs and at equal time.

    python benchmarks/prompt_modes.py FOLDER [--rounds 8]

FedMAP on vit-minilm, with two sites of 128 training images. Every run starts with an empty cache,
so the time of `read-only` includes its frozen pass.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import median

from empty_cache import empty_cache

from fedprompt import api

STUDY = {
    "backbone.model": "vit-minilm",
    "partition": {"clients": 2, "scheme": "iid", "max_train_images": 128},
    "partition.max_evaluation_images": 100,
    "training.server_momentum": 0.7,
    "data.validation_share": 0.005,  # Next to none, so that the time is that of training.
}
LEARNING_RATES = {"full": 0.01, "read-only": 0.004}


def run(data, mode, rounds):
    settings = {"data.path": data, "backbone.prompt_mode": mode, "rounds": rounds}
    settings["training.learning_rate"] = LEARNING_RATES[mode]
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        summary = api.simulate(out=Path(scratch) / "run", settings=STUDY | settings).summary
    print(
        f"{mode}: {rounds} epochs, {sum(summary['round_seconds']):.0f} s, balanced accuracy "
        f"{summary['balanced_accuracy']:.1%} on {summary['images']} test images",
        flush=True,
    )
    return summary["round_seconds"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()
    budget = sum(run(options.data, "full", options.rounds))
    first, *later = run(options.data, "read-only", options.rounds)
    run(options.data, "read-only", 1 + int((budget - first) / median(later)))


if __name__ == "__main__":
    main()
