"""What `fedprompt predict` costs on one image, beside a process that only imports PyTorch.

    python benchmarks/predict_start.py IMAGE MODEL [MODEL ...] [--repeats 3]

Each is a new process. They run in turns, and a figure is the median of their processor seconds.
"""

import argparse
import resource
import subprocess
import sys
from statistics import median

FEDPROMPT = [sys.executable, "-P", "-c", "from fedprompt.cli.main import main; main()"]


def processor_seconds(command):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("models", nargs="+", metavar="model", help="a model file or a run folder")
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    commands = {"import torch": [sys.executable, "-c", "import torch"]}
    commands |= {model: [*FEDPROMPT, "predict", model, given.image] for model in given.models}
    turns = [list(map(processor_seconds, commands.values())) for _ in range(given.repeats)]
    for name, seconds in zip(commands, zip(*turns, strict=True), strict=True):
        print(f"{median(seconds):5.2f} s  {name}")


if __name__ == "__main__":
    main()
