"""Real federations under seeded faults, which must end with an undisturbed study's model.

    python benchmarks/soak.py [--faults 200] [--seed 0] [--out DIR]

The faults come in parts, each a study of its own on `tiny`: first plain ones at two sites, then
masked ones at three. Every round needs all sites. With --out each finished part is kept, and the
same command goes on with the others.

Nobody helps, except that a command that has ended is started again, as a service manager would,
and that the lead and the hospitals do what a lost site calls for. After each fault two rounds must
finish. The time until then counts from the fault's end: for a kill, from the new start. So that
hangs cost seconds, the watchdogs are less patient than a real deployment's.

It fails if the models differ, or if a study took over 30 s to go on after an outage. Linux only.
"""

import argparse
import json
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from fedprompt import api  # noqa: I001  (before Flower is imported)
import numpy as np
import spinning
from commands import is_gone, wait_until
from services import Services

from fedprompt.common.files.model_file import ModelFile

# A fault takes two or three rounds, so these outlast the faults.
ROUNDS_FOR_A_FAULT = 4
HANG_SECONDS = 180
OUTAGES = ("coordinator_away", "network_away", "pause_site", "pause_coordinator", "full_disk")
MOST_SECONDS_AFTER_OUTAGE = 30
# Each part begins with an outage of one of these lengths, in turn. The others take up to 8 s.
LONG_OUTAGES = (12, 25, 40, 12, 25, 60)
# It is provisioned, and never starts.
SPARE = "spare"


class Faults:
    def __init__(self, services, name, chance, settings):
        self.services, self.name, self.chance, self.settings = services, name, chance, settings

    def kill_site(self, seconds):
        site = self.chance.choice(self.services.sites)
        self.services.kill(site)
        spinning.start(self.services, site)

    def kill_coordinator(self, seconds):
        self.services.processes["server"].kill()  # Its child must follow by itself.
        self.services.processes["server"].wait()
        spinning.start(self.services, "server")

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
        self.services.submit(self.name, **self.settings)

    def coordinator_away(self, seconds):
        self.services.kill("server")
        time.sleep(seconds)
        spinning.start(self.services, "server")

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

    def full_disk(self, seconds):
        site = self.chance.choice(self.services.sites)
        with self.services.full_disk(site):
            time.sleep(seconds)
            wait_until(lambda: api.site_status(self.services.state(site))["fault"], 10)

    def spin_site(self, seconds):
        """It hangs while busy, and must end by itself."""
        site = self.chance.choice(self.services.sites)
        spinning.trigger(self.services, site).touch()
        assert self.services.processes[site].wait(HANG_SECONDS) == 1
        spinning.start(self.services, site)

    def spin_working_process(self, seconds):
        worker = self.services.worker()
        spinning.trigger(self.services, "server").touch()
        wait_until(lambda: is_gone(worker), HANG_SECONDS)

    def lose_site(self, seconds):
        """It stays away until the study fails. The roster is changed, and then changed back.

        No round is made in between, so the model can still be compared.
        """
        services, lost = self.services, self.chance.choice(self.services.sites)
        others = [site for site in services.sites if site != lost]
        services.processes[lost].suspend()
        api.stop(kit=services.kit)
        try:
            services.submit(self.name, wait=True, **self.settings | {"round_timeout": 2})
        except api.RunError as error:
            assert lost in str(error) and "fedprompt submit" in str(error), error
        self._change_roster([*others, SPARE], others)
        api.stop(kit=services.kit)
        services.processes[lost].resume()
        self._change_roster(services.sites, others)

    def _change_roster(self, sites, deciding):
        self.services.submit(self.name, **self.settings | {"sites": sites, "join_timeout": 0})

        def waiting(state):
            return [each for each in api.proposals(state) if each.verdict == "waiting"]

        def has_roster(state):
            return json.loads((state / "peers.json").read_text())["sites"][study] == sorted(sites)

        study = json.loads((self.services.runs / self.name / "run.json").read_text())["id"]
        for state in map(self.services.state, deciding):
            wait_until(partial(waiting, state), HANG_SECONDS)
            api.approve(state, waiting(state)[0].code)
            wait_until(partial(has_roster, state), HANG_SECONDS)

    def _pause(self, name, seconds):
        family = self.services.family(name)
        for process in family:
            process.suspend()
        time.sleep(seconds)
        for process in family:
            process.resume()


# Those that start a site again are rare, since importing PyTorch costs the most.
SHARES = {
    "kill_site": 3,
    "spin_site": 2,
    "kill_coordinator": 4,
    "kill_working_process": 8,
    "hang_working_process": 2,
    "spin_working_process": 2,
    "pause_site": 13,
    "pause_coordinator": 13,
    "stop_and_submit": 16,
    "coordinator_away": 3,
    "network_away": 2,
    "silent_connection": 2,
    "cut_connection": 16,
    "full_disk": 14,
}
MASKED_SHARES = SHARES | {"lose_site": 3}


def schedule(number, is_masked, chance, options):
    """A part's faults, as (kind, its length, the seconds from a round's end to it)."""
    shares = MASKED_SHARES if is_masked else SHARES
    kinds = chance.choices(list(shares), list(shares.values()), k=options.part)
    lengths = [min(8, 1 + chance.expovariate(1)) for _ in kinds]
    if options.kinds:
        named = [kind for kind in options.kinds.split(",") if kind in shares]
        kinds = [named[turn % len(named)] for turn in range(options.part)]
    else:
        kinds[0] = OUTAGES[-1 - number % len(OUTAGES)]
        lengths[0] = LONG_OUTAGES[number % len(LONG_OUTAGES)]
    delays = [chance.choice([0, chance.uniform(0, 0.4)]) for _ in kinds]
    return list(zip(kinds, lengths, delays, strict=True))


def await_rounds(services, run, rounds):
    def done():
        path = run.path / "rounds.jsonl"
        return path.read_bytes().count(b"\n") if path.exists() else 0

    # One round may have been all but finished when the fault came.
    target, deadline = done() + 2, time.monotonic() + HANG_SECONDS
    if target >= rounds:
        sys.exit("The study ran out of rounds before the faults were over.")
    while done() < target:
        if time.monotonic() > deadline:
            sys.exit(f"No round for {HANG_SECONDS} s: {services.progress(run.path.name)}")
        time.sleep(0.05)


def run_part(services, number, settings, calm, options):
    chance, recoveries = random.Random(f"{options.seed} {number}"), defaultdict(list)
    name, is_masked = f"part-{number}", settings["secure_aggregation"]
    run, faults = services.submit(name, **settings), Faults(services, name, chance, settings)
    await_rounds(services, run, settings["rounds"])
    for kind, seconds, delay in schedule(number, is_masked, chance, options):
        time.sleep(delay)
        getattr(faults, kind)(seconds)
        ended = time.monotonic()
        await_rounds(services, run, settings["rounds"])
        recoveries[kind].append(took := round(time.monotonic() - ended, 2))
        print(f"{name} {kind}: two rounds after {took:.1f} s", file=sys.stderr)
    wait_until(lambda: (run.path / "summary.json").exists(), 10 * settings["rounds"])
    ours, theirs = (ModelFile.read(r.path / "model.safetensors").prompts for r in (run, calm))
    return {
        "part": number,
        "masked": is_masked,
        "rounds": len(run.rounds),
        "same_model": all(np.array_equal(ours[key], theirs[key]) for key in theirs),
        "same_scores": all(run.summary[k] == calm.summary[k] for k in ("sites", "confusion")),
        "recoveries": recoveries,
    }


def is_online(services, site):
    return api.status(kit=services.kit)["sites"][site] == "online"


def run_parts(folder, numbers, is_masked, options):
    """Yields their results. They share one federation, and one undisturbed study."""
    shutil.rmtree(folder, ignore_errors=True)  # That of an interrupted run.
    with Services(folder, sites=3 if is_masked else 2) as services:
        api.provision(folder / "kits", sites=[SPARE])
        settings = {"method": options.method, "rounds": ROUNDS_FOR_A_FAULT * options.part + 6}
        settings |= {
            "secure_aggregation": is_masked,
            "sites": services.sites,
            "round_timeout": 1800,
        }
        settings["validation_period"] = 3  # Scoring takes half of a round's messages.
        for name in ("server", *services.sites):
            spinning.start(services, name)
        wait_until(lambda: all(map(partial(is_online, services), services.sites)), 600)
        calm = services.submit("calm", wait=True, **settings)
        for number in numbers:
            yield run_part(services, number, settings, calm, options)


def summarise(parts):
    recoveries = defaultdict(list)
    for part in parts:
        for kind, seconds in part["recoveries"].items():
            recoveries[kind] += seconds
    return {
        "count": sum(map(len, recoveries.values())),
        "rounds": sum(part["rounds"] for part in parts),
        "same_model": all(part["same_model"] for part in parts),
        "same_scores": all(part["same_scores"] for part in parts),
        "faults": {
            kind: {
                "count": len(all_),
                "median": round(median(all_), 1),
                "most": round(max(all_), 1),
            }
            for kind, all_ in sorted(recoveries.items())
        },
    }


def soak(out, options):
    """All parts' results, those of an earlier run with the same options included."""
    count = -(-options.faults // options.part)
    first_masked = count - round(options.masked * count)
    own = {key: vars(options)[key] for key in ("seed", "part", "method", "kinds")}
    path = out / "parts.jsonl"
    parts = list(map(json.loads, path.read_text().splitlines())) if path.exists() else []
    if any(part["options"] != own for part in parts):
        sys.exit(f"{path} is of a run with other options.")
    for is_masked, numbers in ((False, range(first_masked)), (True, range(first_masked, count))):
        if left := sorted({*numbers} - {part["part"] for part in parts}):
            for part in run_parts(out / f"from-part-{left[0]}", left, is_masked, options):
                parts.append(part | {"options": own})
                with path.open("a") as file:
                    print(json.dumps(parts[-1]), file=file)
    return parts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--part", type=int, default=25, help="how many faults a study gets")
    parser.add_argument("--masked", type=float, default=0.5, help="the share of masked studies")
    parser.add_argument("--kinds", help="only these faults, in turn, as full_disk,lose_site")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--method", default="fedmgp")
    parser.add_argument("--out", type=Path, help="a folder that keeps the logs and the results")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that its processes end too.
    with tempfile.TemporaryDirectory() as scratch:
        parts = soak((options.out or Path(scratch)).resolve(), options)
    result = summarise(parts) | {"masked": summarise([part for part in parts if part["masked"]])}
    print(json.dumps(result, indent=1))
    slowest = max(result["faults"].get(kind, {"most": 0})["most"] for kind in OUTAGES)
    is_same = result["same_model"] and result["same_scores"]
    sys.exit(not is_same or slowest > MOST_SECONDS_AFTER_OUTAGE)


if __name__ == "__main__":
    main()
