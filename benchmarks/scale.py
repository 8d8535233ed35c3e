"""Simulations of hundreds of clients on Ray.

    python benchmarks/scale.py memory [--methods M ...]   1,000 clients, 100 a round, 30 rounds
    python benchmarks/scale.py overhead                   500 of 500 clients, against empty ones
    python benchmarks/scale.py smallest                   the command with 2 clients and 1 round
    python benchmarks/scale.py growth                     all of 100 to 1,000 clients a round
    python benchmarks/scale.py clustering                 CAPT's, 1,000 clients of 100 classes
    python benchmarks/scale.py real --data FOLDER         200 clients on the default backbone

All but `real` use `tiny` on seeded noise, with 8 training images a client. Memory is the
proportional set size of all the simulation's processes. A round includes its validation and its
checkpoint, and the first ones, which fill the cache, are left out.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from statistics import median

import numpy as np
import psutil
from empty_cache import empty_cache

from fedprompt import api

METHODS = ("promptfl", "fedmgp", "capt", "fedmap")


def processor_time():
    """Of this process and all that it has started."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:2])
    return total


class Watch(api.Observer):
    def __init__(self, weigh_every, clock):
        self.clock = clock
        self.ends, self.gigabytes, self.weigh_every = [], {}, weigh_every

    def round_finished(self, record):
        self.ends.append(self.clock())
        if self.weigh_every and record["round"] % self.weigh_every == 0:
            total = 0
            for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
                with suppress(psutil.Error):
                    total += process.memory_full_info().pss
            self.gigabytes[record["round"]] = round(total / 1e9, 2)

    @property
    def round_seconds(self):
        return median(later - earlier for earlier, later in pairwise(self.ends[1:]))


def simulate(settings, weigh_every=0, clock=time.perf_counter):
    watch = Watch(weigh_every, clock)
    with tempfile.TemporaryDirectory() as scratch:
        run = api.simulate(out=Path(scratch) / "run", settings=settings, observer=watch)
        return watch, run.summary


def noise(folder, clients, **more):
    random, arrays = np.random.default_rng(0), {}
    for part, each in (("train", 8), ("val", 1), ("test", 1)):
        arrays[f"{part}_images"] = random.integers(0, 256, (clients * each, 32, 32), np.uint8)
        arrays[f"{part}_labels"] = np.arange(clients * each) % 4
    np.savez(folder / "noise.npz", **arrays)
    partition = {"partition.clients": clients, "partition.scheme": "iid"}
    partition |= {"compute.workers": 2}  # Left open, the shortest studies would do without Ray.
    return {"data.path": folder / "noise.npz", "backbone.model": "tiny"} | partition | more


def memory(options, folder):
    method, *others = options.methods
    watch, _ = simulate(noise(folder, 1000, method=method, rounds=30, site_fraction=0.1), 5)
    print(f"{method}: {watch.round_seconds:.2f} s a round; GB by round: {watch.gigabytes}")
    if others:  # Each in a process of its own, which holds nothing of the one before.
        sys.stdout.flush()
        subprocess.run([sys.executable, __file__, "memory", "--methods", *others], check=True)


def growth(options, folder):
    for clients in (100, 250, 500, 1000):
        seconds = simulate(noise(folder, clients, rounds=4))[0].round_seconds
        print(f"{clients} clients: {seconds:.2f} s a round, {1000 * seconds / clients:.1f} ms each")


def overhead(options, folder):
    import empty_clients

    clock = processor_time if options.processor_time else time.perf_counter
    for method in options.methods:
        settings = noise(folder, 500, method=method, rounds=4)
        ours = simulate(settings, clock=clock)[0].round_seconds
        training, workers, flower = empty_clients.measure(settings, folder, clock)
        training /= 1 if options.processor_time else workers
        print(
            f"{method}: ours {ours:.2f} s; bare training {training:.2f} s; empty clients "
            f"{flower:.2f} s, ratio {ours / (flower + training):.2f}"
        )


def smallest(options, folder):
    """Processor seconds of the whole command. Ray does not wait for its workers, so it samples."""
    command = [Path(sys.executable).with_name("fedprompt"), "simulate", "--backbone", "tiny"]
    command += ["--data", noise(folder, 5)["data.path"], "--clients", "2", "--rounds", "1"]
    subprocess.run([command[0], "pull", "tiny"], check=True, capture_output=True)
    for label, flags in (("as it is", []), ("on two Ray workers", ["--workers", "2"])):
        out, used = ["--out", folder / str(len(flags))], {}
        with psutil.Popen([*command, *out, *flags], stdout=subprocess.DEVNULL) as process:
            while process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
                for each in (process, *process.children(recursive=True)):
                    with suppress(psutil.Error):
                        used[each.pid] = sum(each.cpu_times()[:2])
        if process.returncode:
            raise RuntimeError("the simulation failed")
        print(f"{label}: {sum(used.values()):.1f} processor seconds", flush=True)


def clustering(options, folder):
    from fedprompt.strategies.capt.clustering import heterogeneity_clusters, similarity_clusters

    random = np.random.default_rng(0)
    for images in (50, 5000):
        counts = random.multinomial(images, random.dirichlet(np.full(100, 0.5), 1000))
        start = time.perf_counter()
        similarity_clusters(counts, 4), heterogeneity_clusters(counts, 4)
        print(f"{images} images a client: {time.perf_counter() - start:.2f} s")


def real(options, folder):
    settings = {"data.path": options.data}
    settings |= {"partition.clients": 200, "site_fraction": 0.1, "validation_sites": 20}
    start = time.perf_counter()
    watch, summary = simulate(settings, 5)
    print(
        f"{time.perf_counter() - start:.0f} s in all; rounds {summary['round_seconds']}; GB by "
        f"round {watch.gigabytes}; balanced accuracy {summary['balanced_accuracy']:.1%}"
    )


def main():
    benchmarks = {
        each.__name__: each for each in (memory, overhead, smallest, growth, clustering, real)
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("benchmark", choices=benchmarks)
    parser.add_argument("--methods", nargs="+", default=METHODS, choices=METHODS)
    parser.add_argument("--data")
    parser.add_argument(
        "--processor-time", action="store_true", help="for `overhead` on busy cores"
    )
    options = parser.parse_args()
    with empty_cache(), tempfile.TemporaryDirectory() as scratch:
        benchmarks[options.benchmark](options, Path(scratch))


if __name__ == "__main__":
    main()
