"""How often the 95% intervals hold the truth, with 5, 10 and 20 patients of a class.

    python benchmarks/interval_coverage.py [--studies 1000]

It needs no images and no PyTorch. Scores are drawn from normal distributions, so the truth is
known, and go through the code that scores a study. There are always 100 other patients.
"""

import argparse

import numpy as np
from scipy.special import ndtr, ndtri

from fedprompt.common.statistics.evidence.assessing import assess
from fedprompt.common.statistics.evidence.cases import Cases
from fedprompt.common.statistics.evidence.questions import POINT, SCORES, WHOLE
from fedprompt.common.tasks.multi_label import MultiLabel
from fedprompt.common.tasks.single_label import SingleLabel

OTHERS, POSITIVES = 100, (5, 10, 20)
# The true AUROC, the positives' deviation where the others' is 1, and the most images a patient.
SETTINGS = [(0.7, 1, 1), (0.85, 1, 1), (0.95, 1, 1), (0.85, 2, 1), (0.95, 2, 1), (0.85, 1, 5)]
# Of the scores of two images of one patient.
CORRELATION = 0.6


def draw_noise(random, patients, most_images, columns):
    """Each image's patient, and (images, columns) standard normal values."""
    owners = np.repeat(np.arange(patients), random.integers(1, most_images + 1, patients))
    shared = random.normal(size=(patients, columns))[owners]
    own = random.normal(size=shared.shape)
    return owners, CORRELATION**0.5 * shared + (1 - CORRELATION) ** 0.5 * own


def score(task, logits, targets, owners):
    cases = Cases(task, logits, np.zeros((len(owners), 0)), targets, owners, ())
    return assess(cases.answer, task, None).tables[0].scores


def coverage(scores, name, truth):
    """In percent, with the intervals' mean width in brackets."""
    _, low, high = scores[:, SCORES.index(name)].T
    return f"{100 * np.mean((low <= truth) & (truth <= high)):.1f} ({np.mean(high - low):.2f})"


def one_class(random, positives, studies, auroc, deviation, most_images):
    """Each finding of a multi-label task serves as a study of its own."""
    owners, noise = draw_noise(random, positives + OTHERS, most_images, studies)
    has = np.broadcast_to(owners[:, None] < positives, noise.shape)
    gap = ndtri(auroc) * np.hypot(1, deviation)
    logits = np.where(has, deviation * noise + gap / 2, noise - gap / 2)
    scores = score(MultiLabel([*map(str, range(studies))]), logits, has + 0, owners)[:POINT]
    truths = {"auroc": auroc, "sensitivity": ndtr(gap / 2 / deviation)}
    return {name: coverage(scores, name, truth) for name, truth in truths.items()}


def three_classes(random, rare, studies):
    """Of 70, 30 and `rare` patients. The truth is the score of 150,000 others."""

    def study(sizes):
        owners, noise = draw_noise(random, sum(sizes), 1, 3)
        targets = np.repeat([0, 1, 2], sizes)
        return score(SingleLabel("abc"), noise + np.diag([2.5, 2, 1.5])[targets], targets, owners)

    sizes = np.array([70, 30, rare])
    truth = study(sizes * (150_000 // sizes.sum()))[WHOLE, :, 0]
    scores = np.array([study(sizes)[WHOLE] for _ in range(studies)])
    names = {"Mean AUROC": "auroc", "Balanced accuracy": "sensitivity"}
    names["Mean average precision"] = "average_precision"
    return {k: coverage(scores, name, truth[SCORES.index(name)]) for k, name in names.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=1000)
    studies, random = parser.parse_args().studies, np.random.default_rng(0)
    print("Score", *(f"{count} positives" for count in POSITIVES), sep=" | ")
    for setting in SETTINGS:
        found = [one_class(random, count, studies, *setting) for count in POSITIVES]
        for name in found[0]:
            title = "{} at AUROC {}, deviation {}, up to {} images".format(name, *setting)
            print(title, *(each[name] for each in found), sep=" | ")
    found = [three_classes(random, count, studies) for count in POSITIVES]
    for name in found[0]:
        print(name, *(each[name] for each in found), sep=" | ")


if __name__ == "__main__":
    main()
