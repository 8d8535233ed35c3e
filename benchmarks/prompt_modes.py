"""FedMAP's accuracy against time for each prompt mode, on CLIP ViT-B/32, from an empty cache.

    python benchmarks/prompt_modes.py FOLDER --out DIR

FOLDER has the blood cells' class folders. Each mode's candidates are trained on one thread, and the
best on validation images is scored on the test images as it went. A time is the processor's, for
training alone, with the frozen pass. Run again, it goes on from what DIR holds.
"""

import argparse
import json
import sys
import tempfile
import threading
import time
from contextlib import nullcontext
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from fedprompt.common.observer import Observer  # noqa: I001  (before Flower is imported)
import torch
from empty_cache import empty_cache
from matplotlib.figure import Figure
from upper_layers import upper_layers

from fedprompt.client.inference import decisions
from fedprompt.client.learners.fedmap import FedMAPLearner
from fedprompt.server.exchange import Exchange
from fedprompt.server.session import Session
from fedprompt.server.phases.train import initialise, train
from fedprompt.simulation.sites import open_encoder
from studies import Federation

STUDY = {
    "backbone.model": "ViT-B-32:openai",
    "classes": (),
    "partition": {"max_train_images": 128, "max_evaluation_images": 80},
    "training": {"optimizer": "adam", "schedule": "cosine", "batch_size": 16, "centring": 0.9},
    "fedmap.tsa_weight": 10,
}
UPPER = "upper 3 layers"
# The rounds, those that are scored, and the candidates as (tokens in a layer, learning rate).
MODES = {
    "read-only": (20, (1, 2, 4, 6, 8, 10, 12, 16, 20), ((16, 0.002), (16, 0.004))),
    UPPER: (5, (1, 2, 3, 5), ((16, 0.004), (16, 0.012))),
    "full": (4, (1, 2, 4), ((4, 0.004), (4, 0.012))),
}


def timed_path(run):
    """The time and the model after each round. It scores nothing."""
    session = Session(run.folder, Exchange(run.grid, Observer(), threading.Event()))
    session.wait_for_sites()
    path, began = [], time.process_time()
    initialise(session)
    for number in range(1, session.study.rounds + 1):
        train(session, number)
        path.append((time.process_time() - began, torch.tensor(session.strategy.model["visual"])))
    return path


def planned(data, mode, tokens, rate, scratch):
    settings = {"rounds": MODES[mode][0], "fedmap.visual_tokens": tokens}
    settings["training.learning_rate"] = rate
    settings["backbone.prompt_mode"] = "full" if mode == UPPER else mode
    return Federation(Path(scratch, "run"), data, "fedmap", STUDY | settings)


def accuracies(plan, models, part, out):
    study = plan.info.study
    encoder = open_encoder(study.backbone, study.compute)
    encoder.cache.folder = out / "frozen"
    learner = FedMAPLearner(study, encoder, plan.info.codebook)
    samples = [sample for site in plan.sites.values() for sample in site[part]]
    truth = torch.tensor([study.classes.index(sample.label) for sample in samples])
    classifiers = [learner.classifier({"visual": model}, study.classes) for model in models]
    return (
        (torch.tensor(decisions(learner, classifiers, samples)) == truth).double().mean(1).tolist()
    )


def as_mode(mode):
    return upper_layers(3) if mode == UPPER else nullcontext()


def trained(data, mode, tokens, rate, out):
    stored = out / f"{mode} {tokens} {rate}.pt"
    if not stored.exists():
        with as_mode(mode), tempfile.TemporaryDirectory() as scratch:
            with empty_cache():
                run = planned(data, mode, tokens, rate, scratch)
                path = timed_path(run)
            (score,) = accuracies(run.plan, [path[-1][1]], "validation", out)
        torch.save({"tokens": tokens, "rate": rate, "path": path, "validation": score}, stored)
    found = torch.load(stored)
    print(f"{mode}, {tokens} tokens, rate {rate}: validation {found['validation']:.1%}", flush=True)
    return found


def curve(data, mode, out):
    """(round, seconds, test accuracy) of the mode's best candidate."""
    _, scored, candidates = MODES[mode]
    runs = [trained(data, mode, tokens, rate, out) for tokens, rate in candidates]
    best = max(runs, key=lambda run: run["validation"])
    stored = out / f"{mode} {best['tokens']} {best['rate']}.json"
    if not stored.exists():
        seconds, models = zip(*(best["path"][number - 1] for number in scored), strict=True)
        with as_mode(mode), tempfile.TemporaryDirectory() as scratch:
            plan = planned(data, mode, best["tokens"], best["rate"], scratch).plan
            scores = accuracies(plan, models, "test", out)
        stored.write_text(json.dumps(list(zip(scored, seconds, scores, strict=True))))
    return json.loads(stored.read_text())


def plot(curves, path):
    figure = Figure((6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for mode, points in curves.items():
        _, seconds, scores = zip(*points, strict=True)
        axes.plot(seconds, [100 * score for score in scores], marker="o", label=mode)
    axes.set(xlim=(0, None), ylim=(0, 100), title="FedMAP on CLIP ViT-B/32, blood cells")
    axes.set(xlabel="Seconds of one core, from an empty cache", ylabel="Test accuracy, %")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", type=Path, required=True)
    options = parser.parse_args()
    torch.set_num_threads(1)
    options.out.mkdir(parents=True, exist_ok=True)
    curves = {mode: curve(options.data, mode, options.out) for mode in MODES}
    for mode, points in curves.items():
        for number, seconds, score in points:
            print(f"{mode}, round {number}: {seconds:.0f} s, {score:.1%}")
    plot(curves, options.out / "prompt-modes.png")


if __name__ == "__main__":
    main()
