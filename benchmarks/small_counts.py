"""What CAPT loses on a long tail when sites coarsen small counts, or leave small classes out."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from studies import ROOT, Federation

DATA = ROOT / "simulation/sample/fashion-mnist.npz"
STUDY = {
    "classes": (),
    "rounds": 10,
    "backbone.model": "ViT-B-32:openai",
    "backbone.prompt_mode": "read-only",
    "training.learning_rate": 0.008,
    "validation_period": 10,
    "partition.clients": 6,
    "partition.scheme": "dirichlet",
    "partition.imbalance": 10,
    "partition.max_class_evaluation_images": 30,
}
POLICIES = {
    "exact": "min_count = 1\nmin_summed_class = 1",
    "coarsened": "min_summed_class = 1",
    "default": "",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=1)
    for seed in range(parser.parse_args().seeds):
        for case, rules in POLICIES.items():
            with tempfile.TemporaryDirectory() as folder:
                (policy := Path(folder, "policy.toml")).write_text(rules)
                settings = STUDY | {"seed": seed, "partition.policy": str(policy)}
                run = Federation(Path(folder, "run"), DATA, "capt", settings).run().folder
                summary = run.summary()
            scores = {key: summary[key] for key in ("images", "accuracy", "per_class")}
            print(json.dumps({"case": case, "seed": seed} | scores), flush=True)
