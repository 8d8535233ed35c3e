"""What a private step costs against a plain one, with each method's defaults."""

import argparse
import time
from statistics import median

import torch

from fedprompt.client.data.loading import open_dataset
from fedprompt.client.learners.base import Received, new_learner
from fedprompt.client.model import store
from fedprompt.client.model.backbone import Backbone
from fedprompt.client.model.frozen_cache import FrozenCache
from fedprompt.client.model.image_encoder import ImageEncoder
from fedprompt.client.privacy.accounting import Charge
from fedprompt.client.training import train
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.methods import registry
from fedprompt.common.settings.loading import resolve
from fedprompt.common.settings.rules import drop_unused


def seconds(encoder, values, samples, charge):
    study = resolve(drop_unused(values | ({"privacy.epsilon": 8} if charge else {})))
    learner = new_learner(study, encoder, Codebook.from_templates(study.classes))
    count = len(study.classes)
    vectors = {"prior": [1 / count] * count}
    received = Received(learner.first_prompts(), [3] * count, 1, vectors, (), len(samples))
    start = time.process_time()
    train(learner, learner.begin(None, received), received, samples, "site", charge)
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="the blood-cells class folders")
    parser.add_argument(
        "methods",
        nargs="*",
        default=[n for n, m in registry.installed().items() if not m.reference],
    )
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--mode", choices=["pooled", "read-only", "full"])
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    dataset = open_dataset(given.data)
    # Two batches take turns, since the encoder keeps its latest in memory.
    stride = len(dataset.samples) // given.batch
    batches = [dataset.samples[first::stride][: given.batch] for first in (0, 1)]
    usual = {"backbone.prompt_mode": given.mode} if given.mode else {}
    usual |= {"classes": dataset.classes, "training.batch_size": given.batch}
    cache = FrozenCache(store.frozen_folder(), 10**10)
    encoder = ImageEncoder(Backbone.load(resolve(usual).backbone), cache)
    for method in given.methods:
        values = usual | {"method": method}
        for samples in batches:  # Fills the cache.
            seconds(encoder, values, samples, None)
        # At a sample rate of 1, both steps see a whole batch.
        sides = list(zip(batches, (None, Charge(1, 1, 1)), strict=True))
        turns = [
            [seconds(encoder, values, samples, charge) for samples, charge in sides]
            for _ in range(given.repeats)
        ]
        plain, private = map(median, zip(*turns, strict=True))
        print(f"{method:9}{plain:6.2f} s to {private:6.2f} s {private / plain:5.1f}x", flush=True)


if __name__ == "__main__":
    main()
