"""What a round costs a deployed coordinator, and those who watch it, after 500 rounds and 5,000.

    python benchmarks/long_study.py [RUN] [--repeats 40]

A copy of the run folder is lengthened by repeating its last round. No site takes part, since a
site's work is the same in every round. Figures are medians of processor milliseconds.
"""

import argparse
import json
import shutil
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from types import SimpleNamespace

from fedprompt.common.observer import Observer
from fedprompt.server.deployment.control import Control
from fedprompt.server.deployment.control_files import ControlFiles
from fedprompt.server.deployment.spares import repair_run
from fedprompt.server.monitoring.collector import RunsCollector
from fedprompt.server.run_folder import RunFolder

LENGTHS = (500, 5000)
USUAL_RUN = Path(__file__).parents[1] / "tests/support/release-0.2/half-finished/fedmgp"


def one_round(source, length, scratch, stack):
    """What happens in a round, in order, to a study that has had so many."""
    kit, files = SimpleNamespace(path=scratch), ControlFiles(scratch / "runs")
    files.open(kit)
    folder = RunFolder(shutil.copytree(source, files.runs / "study"))
    files.report("study", state="running")
    stack.enter_context(folder.locked())
    info, last, done = folder.info(), folder.checkpoint(), length
    lines = (json.dumps(last.record | {"round": number + 1}) for number in range(length))
    folder.rounds_path.write_text("".join(f"{line}\n" for line in lines))
    control, collector = Control(kit, "lead"), RunsCollector(files.runs, Observer())

    def commit():
        nonlocal done
        done += 1
        folder.commit(info, replace(last, round=done, record=last.record | {"round": done}))
        repair_run(folder, Observer())

    def poll():
        assert [each["round"] for each in control.progress("study", done - 1)["rounds"]] == [done]

    def scrape():
        assert any(family.name.endswith("_rounds") for family in collector.collect())

    return {
        "Committing it, with spare copies": commit,
        "A poll of submit --wait": poll,
        "The console's page": lambda: control.progress("study", -10),
        "A scrape of the metrics": scrape,
    }


def milliseconds(work):
    start = time.process_time()
    work()
    return 1000 * (time.process_time() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", nargs="?", type=Path, default=USUAL_RUN)
    parser.add_argument("--repeats", type=int, default=40)
    given = parser.parse_args()
    with ExitStack() as stack:
        studies = [
            one_round(given.run, n, Path(stack.enter_context(tempfile.TemporaryDirectory())), stack)
            for n in LENGTHS
        ]
        turns = [
            [{name: milliseconds(work) for name, work in study.items()} for study in studies]
            for _ in range(given.repeats + 1)
        ]
    for name in studies[0]:  # The first round after a start reads the whole file.
        short, long = (median(turn[index][name] for turn in turns[1:]) for index in (0, 1))
        print(f"{name:34}{short:7.2f} ms {long:7.2f} ms {long / short:5.2f}x")


if __name__ == "__main__":
    main()
