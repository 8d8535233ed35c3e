"""Runs the real ServerApp and ClientApp in this process, on the tests' grid, and prints scores."""

import argparse
import json
import sys
import tempfile
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from fedprompt.common.observer import Observer  # noqa: I001  (before Flower is imported)

from fedprompt.common.settings.loading import parse_assignment
from fedprompt.common.settings.study import DEFAULT_BACKBONE
from fedprompt.server.exchange import Exchange
from fedprompt.server.session import Session
from fedprompt.server.phases.evaluate import evaluate
from studies import Federation

# Only one site validates during a run, to save time. All do at its end.
_USUAL = {"classes": (), "validation_sites": 1, "backbone.model": DEFAULT_BACKBONE}
_SHOWN = ("accuracy", "images", "epsilon", "clipped_updates")


def arguments(description, cases):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", help="the blood-cells class folders")
    parser.add_argument("cases", nargs="*", help=f"by default all of: {', '.join(cases)}")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--tune", action="store_true", help="show validation scores only")
    given = parser.parse_intermixed_args()
    if unknown := set(given.cases) - set(cases):
        parser.error(f"unknown cases: {', '.join(sorted(unknown))}")
    given.cases = given.cases or list(cases)
    return given


def measure(case, given, settings, prepare=lambda federation: None):
    settings = _USUAL | settings | dict(map(parse_assignment, given.set))
    start = time.process_time()
    with tempfile.TemporaryDirectory() as folder:
        federation = Federation(Path(folder, "run"), given.data, settings["method"], settings)
        prepare(federation)
        summary = federation.run().folder.summary()
        result = {"case": case, "set": given.set, "validation": _validation_accuracy(federation)}
    if not given.tune:
        result |= {key: summary[key] for key in _SHOWN}
    print(json.dumps(result | {"cpu_seconds": round(time.process_time() - start)}), flush=True)


def _validation_accuracy(federation):
    session = Session(federation.folder, Exchange(federation.grid, Observer(), threading.Event()))
    session.wait_for_sites()
    found = evaluate(session, session.study.rounds, session.roster.members, ["global"])
    return session.study.prediction_task.scores(found.pooled("global"))["accuracy"]
