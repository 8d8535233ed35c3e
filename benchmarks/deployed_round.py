"""A deployed round of ours beside an empty one of stock Flower, and what idling costs.

    python benchmarks/deployed_round.py [--rounds 20]

Ours is FedMAP on `tiny` at two sites of 32 training images, over TLS on loopback: training, then
validation. Flower's is its own SuperLink and two SuperNodes, without TLS, passing one empty message
to each node and back. A time is the median of the rounds after the first.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).parents[1] / "tests/support"))

from fedprompt.common.wire.kits import LOOPBACK  # noqa: I001  (before Flower)
from ports import free_port
import psutil
from commands import wait_until
from services import Services

BIN = Path(sys.executable).parent
IDLE_SECONDS = 30
STOCK_ROUNDS = 4
EMPTY_APP = """
import json, pathlib, time
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server = ServerApp()
client = ClientApp()

@client.train()
def train(message, context):
    return Message(RecordDict(), reply_to=message)

@server.main()
def main(grid, context):
    while len(nodes := list(grid.get_node_ids())) < 2:
        time.sleep(0.5)
    seconds = []
    for _ in range({rounds}):
        start = time.monotonic()
        replies = grid.send_and_receive([Message(RecordDict(), node, "train") for node in nodes])
        assert [reply.has_content() for reply in replies] == [True, True]
        seconds.append(time.monotonic() - start)
    pathlib.Path({out!r}).write_text(json.dumps(seconds))
"""
PROJECT = """
[project]
name = "empty"
version = "1.0.0"
description = "An empty round"
license = "Apache-2.0"
[tool.flwr.app]
publisher = "fedprompt"
[tool.flwr.app.components]
serverapp = "empty:server"
clientapp = "empty:client"
"""


def ours(folder, rounds):
    with Services(folder, relayed=False) as services:
        for name in ("server", *services.sites):
            services.start(name)
        records = services.submit("timed", wait=True, method="fedmap", rounds=rounds).rounds

        def used(name):
            return sum(sum(process.cpu_times()[:2]) for process in services.family(name))

        before = {name: used(name) for name in services.processes}
        time.sleep(IDLE_SECONDS)
        idle = {name: (used(name) - before[name]) / IDLE_SECONDS for name in before}
    return {
        "seconds": median(record["seconds"] for record in records[1:]),
        "idle_percent_of_a_core": {name: round(100 * share, 2) for name, share in idle.items()},
    }


def end(process):
    for each in (*process.children(recursive=True), process):
        with suppress(psutil.NoSuchProcess):
            each.kill()


def stock(folder):
    app, out, control = folder / "app", folder / "seconds.json", free_port()
    app.mkdir(parents=True)
    (app / "empty.py").write_text(EMPTY_APP.format(rounds=STOCK_ROUNDS, out=str(out)))
    (app / "pyproject.toml").write_text(PROJECT)
    (folder / "config.toml").write_text(
        f'[superlink.own]\naddress = "{LOOPBACK}:{control}"\ninsecure = true\n'
    )
    environment = {k: v for k, v in os.environ.items() if not k.lower().endswith("_proxy")}
    environment["PATH"] = f"{BIN}{os.pathsep}{os.environ['PATH']}"

    def start(program, port, *flags):
        command = [BIN / program, "--insecure", f"--host={LOOPBACK}", f"--port={port}", *flags]
        home = {"FLWR_HOME": str(folder / str(port))}
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        started.callback(end, psutil.Popen(command, env=environment | home, **quiet))

    def is_submitted():
        home = {"FLWR_HOME": str(folder)}
        command = [BIN / "flwr", "run", app, "own"]
        return not subprocess.run(command, env=environment | home, capture_output=True).returncode

    with ExitStack() as started:
        start("flower-superlink", control)
        for _ in range(2):
            start("flower-supernode", free_port(), f"--superlink={LOOPBACK}:{control}")
        wait_until(is_submitted)
        wait_until(lambda: out.exists() and out.read_text())
    return {"seconds": round(median(json.loads(out.read_text())[1:]), 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=20)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        found = {"ours": ours(folder / "ours", rounds), "stock_flower": stock(folder / "stock")}
    print(json.dumps(found, indent=1))


if __name__ == "__main__":
    main()
