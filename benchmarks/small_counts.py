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
    "default": "min_count = 3\nmin_summed_class = 3",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(POLICIES)}")
    for case in parser.parse_args().cases or POLICIES:
        with tempfile.TemporaryDirectory() as folder:
            (policy := Path(folder, "policy.toml")).write_text(POLICIES[case])
            settings = STUDY | {"partition.policy": str(policy)}
            summary = Federation(Path(folder, "run"), DATA, "capt", settings).run().folder.summary()
        shown = ("images", "accuracy", "train_counts", "per_class")
        print(json.dumps({"case": case} | {key: summary[key] for key in shown}), flush=True)
