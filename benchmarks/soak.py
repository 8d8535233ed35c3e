"""A real federation under seeded faults, which must end with an undisturbed one's model.

    python benchmarks/soak.py [--faults 200] [--seed 0] [--method fedmgp] [--out DIR]

A coordinator and two sites run `tiny`, and every round needs both. Nobody helps, except that a
command that was killed is started again, as a service manager would. After each fault a round
must finish. The time until then counts from the fault's end: for a kill, from the new start.
It fails if the models differ, or if the study took over 30 s to go on after an outage.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from fedprompt import api  # noqa: I001  (before Flower is imported)
import numpy as np
from commands import wait_until
from services import Services

from fedprompt.common.files.model_file import ModelFile

STUDY = "disturbed"
# A fault takes two or three rounds, so these outlast the faults.
ROUNDS_FOR_A_FAULT = 4
HANG_SECONDS = 180
OUTAGES = ("coordinator_away", "network_away", "pause_site", "pause_coordinator")
MOST_SECONDS_AFTER_OUTAGE = 30
# Every thirtieth fault is an outage of one of these lengths. The others take up to 8 s.
LONG_OUTAGES = (300, 120, 60, 40, 25, 25)


class Faults:
    def __init__(self, services, chance, settings):
        self.services, self.chance, self.settings = services, chance, settings

    def kill_site(self, seconds):
        site = self.chance.choice(self.services.sites)
        self.services.kill(site)
        self.services.start(site)

    def kill_coordinator(self, seconds):
        self.services.processes["server"].kill()  # Its child must follow by itself.
        self.services.processes["server"].wait()
        self.services.start("server")

    def kill_working_process(self, seconds):
        self.services.worker().kill()

    def hang_working_process(self, seconds):
        self.services.worker().suspend()

    def pause_site(self, seconds):
        self._pause(self.chance.choice(self.services.sites), seconds)

    def pause_coordinator(self, seconds):
        self._pause("server", seconds)

    def stop_and_submit(self, seconds):
        api.stop(kit=self.services.kit)
        self.services.submit(STUDY, **self.settings)

    def coordinator_away(self, seconds):
        self.services.kill("server")
        time.sleep(seconds)
        self.services.start("server")

    def network_away(self, seconds):
        """Packets vanish, for one site or for all."""
        relays = list(self.services.relays.values())
        relays = self.chance.sample(relays, self.chance.randint(1, len(relays)))
        for relay in relays:
            relay.is_dark = True
            relay.silence()
        time.sleep(seconds)
        for relay in relays:
            relay.is_dark = False

    def silent_connection(self, seconds):
        self.services.relays[self.chance.choice(self.services.sites)].silence()

    def cut_connection(self, seconds):
        self.services.relays[self.chance.choice(self.services.sites)].cut()

    def _pause(self, name, seconds):
        family = self.services.family(name)
        for process in family:
            process.suspend()
        time.sleep(seconds)
        for process in family:
            process.resume()


SHARES = {
    "kill_site": 6,
    "kill_coordinator": 8,
    "kill_working_process": 14,
    "hang_working_process": 2,
    "pause_site": 12,
    "pause_coordinator": 12,
    "stop_and_submit": 16,
    "coordinator_away": 5,
    "network_away": 4,
    "silent_connection": 4,
    "cut_connection": 17,
}


def schedule(count, chance):
    """(kind, its length, the seconds from a round's end to it)"""
    kinds = chance.choices(list(SHARES), list(SHARES.values()), k=count)
    lengths = [min(8, 1 + chance.expovariate(1)) for _ in kinds]
    for turn, seconds in enumerate(LONG_OUTAGES[: count // 30]):
        kinds[30 * turn], lengths[30 * turn] = OUTAGES[turn % len(OUTAGES)], seconds
    delays = [chance.choice([0, chance.uniform(0, 0.4)]) for _ in kinds]
    return list(zip(kinds, lengths, delays, strict=True))


def await_round(services, run):
    def done():
        path = run.path / "rounds.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    # One round may have been all but finished when the fault came.
    target, deadline = done() + 2, time.monotonic() + HANG_SECONDS
    if target >= run.study.rounds:
        sys.exit("The study ran out of rounds before the faults were over.")
    while done() < target:
        if time.monotonic() > deadline:
            sys.exit(f"No round for {HANG_SECONDS} s: {services.progress(STUDY)}")
        time.sleep(0.02)


def soak(services, options):
    chance, recoveries = random.Random(options.seed), defaultdict(list)
    settings = {"method": options.method, "rounds": ROUNDS_FOR_A_FAULT * options.faults + 10}
    for name in ("server", *services.sites):
        services.start(name)
    run, faults = services.submit(STUDY, **settings), Faults(services, chance, settings)
    await_round(services, run)
    for number, (kind, seconds, delay) in enumerate(schedule(options.faults, chance), 1):
        time.sleep(delay)
        getattr(faults, kind)(seconds)
        ended = time.monotonic()
        await_round(services, run)
        recoveries[kind].append(time.monotonic() - ended)
        print(f"{number:3} {kind}: two rounds after {recoveries[kind][-1]:.1f} s", file=sys.stderr)
    wait_until(lambda: services.progress(STUDY)["state"] == "finished", 10 * settings["rounds"])
    calm = services.submit("calm", wait=True, **settings)
    ours, theirs = (ModelFile.read(r.path / "model.safetensors").prompts for r in (run, calm))
    return {
        "rounds": len(run.rounds),
        "same_model": all(np.array_equal(ours[name], theirs[name]) for name in theirs),
        "same_scores": run.summary["sites"] == calm.summary["sites"],
        "faults": {
            kind: {
                "count": len(all_),
                "median": round(median(all_), 1),
                "most": round(max(all_), 1),
            }
            for kind, all_ in sorted(recoveries.items())
        },
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--method", default="fedmgp")
    parser.add_argument("--out", type=Path, help="a new folder that keeps the logs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Services(options.out or Path(scratch)) as all_:
        result = soak(all_, options)
    print(json.dumps(result, indent=1))
    slowest = max(result["faults"].get(kind, {"most": 0})["most"] for kind in OUTAGES)
    is_same = result["same_model"] and result["same_scores"]
    sys.exit(not is_same or slowest > MOST_SECONDS_AFTER_OUTAGE)


if __name__ == "__main__":
    main()
