"""The cached steps of `step.py`, in this tree and in an earlier commit.

    python benchmarks/against_commit.py COMMIT [--backbone NAME] [--image-size PIXELS]
        [--turns 5] [--threads 1] [--precision auto]

Each tree has a process of its own, and the two take turns. A time is the median of the turns.
A named backbone must be installed. Without one, they run on the seeded model of `step.py`.
"""

import argparse
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from importlib import import_module
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parents[1]
CASES = ("fedmap-cached", "fedmgp-cached")
# A site takes many steps a round, over which the start of its training spreads.
STEPS = 3
MOVED = {
    "client.data.images.decoding": "client.data.images",
    "common.language.codebook": "common.codebook",
}


@cache
def backbone(name, image_size, precision, threads):
    import step

    step.torch.set_num_threads(threads)
    device = step.Device.choose(step.ComputeSettings(precision=precision))
    if name is None:
        return step.seeded_backbone(device)
    return step.Backbone.load(step.BackboneSettings(model=name, image_size=image_size), device)


@cache
def warm_step(case, model, scratch):
    import step

    folder = Path(tempfile.mkdtemp(dir=scratch))
    _, ours = step.steps(step.CASES[case], backbone(*model), folder, STEPS)
    ours()
    return ours


def seconds(*how):
    ours = warm_step(*how)
    start = time.perf_counter()
    ours()
    return (time.perf_counter() - start) / STEPS


def use_tree(parent):
    """Gives `step.py` today's names for what the first release keeps elsewhere."""
    sys.path.insert(0, parent)
    if not Path(parent, "fedprompt/common/codebook.py").exists():
        return
    for now, then in MOVED.items():
        sys.modules[f"fedprompt.{now}"] = import_module(f"fedprompt.{then}")
    kinds = import_module("fedprompt.client.learners.registry").LEARNERS
    base = import_module("fedprompt.client.learners.base")
    base.new_learner = lambda study, *rest: kinds[study.method](study, *rest)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--backbone")
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16"])
    options = parser.parse_args()
    model = (options.backbone, options.image_size, options.precision, options.threads)
    with tempfile.TemporaryDirectory() as scratch:
        archive = ["git", "archive", "--prefix=fedprompt/", options.commit]
        packed = subprocess.run(archive, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
        subprocess.run(["tar", "-xC", scratch], input=packed, check=True)
        Path(scratch, "fedprompt/__init__.py").touch()  # So that it hides the installed package.
        fresh = multiprocessing.get_context("spawn")
        with (
            ProcessPoolExecutor(1, fresh, use_tree, (scratch,)) as earlier,
            ProcessPoolExecutor(1, fresh) as now,
        ):
            for case in CASES:
                how = (case, model, scratch)
                turns = [
                    [tree.submit(seconds, *how).result() for tree in (earlier, now)]
                    for _ in range(options.turns)
                ]
                slow, fast = map(median, zip(*turns, strict=True))
                print(f"{case:16}{slow:7.3f} s to {fast:7.3f} s  {slow / fast:5.2f}x", flush=True)


if __name__ == "__main__":
    main()
