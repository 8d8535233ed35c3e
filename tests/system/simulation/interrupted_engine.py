"""Presses Ctrl-C while a site is at work. Prints the threads within Ray as Ray is shut down."""

import os
import signal
import sys
import time
import traceback
from pathlib import Path

import ray
from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import resolve
from fedprompt.simulation.runtime import engine
from fedprompt.simulation.runtime.ray_grid import RayGrid
from fedprompt.simulation.runtime.workers import WorkerPool

server, client, driver = ServerApp(), ClientApp(), os.getpid()
shutdown = ray.shutdown


@server.main()
def ask_twice(grid, context):
    while not (nodes := list(grid.get_node_ids())):
        time.sleep(0.05)
    grid.push_messages([Message(RecordDict(), nodes[0], "train") for _ in range(2)])
    while True:
        list(grid.pull_messages([]))


@client.train()
def work(message, context):
    os.kill(driver, signal.SIGINT)
    time.sleep(300)


def watched_shutdown():
    stacks = map(traceback.extract_stack, sys._current_frames().values())
    asking = [[frame for frame in stack if frame.name == "auto_init_wrapper"] for stack in stacks]
    print(sum(map(bool, asking)), "threads within Ray", flush=True)
    shutdown()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    ray.shutdown = watched_shutdown
    study = resolve({"backbone.model": "tiny", "compute.workers": 1, "compute.threads": 1})
    try:
        with engine.ray_for(study, 1, Path(sys.argv[1])) as resources:
            RayGrid(client, 1, WorkerPool(resources, Observer(), None)).serve(server)
    except KeyboardInterrupt:
        print("interrupted")
