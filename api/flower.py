"""A simulation as a Flower app, for `flwr run`. `examples/flower-app` shows its use.

The run's config holds the study's settings, and `out`. Flower decides the number of sites.
"""

import logging
import threading
import time
from pathlib import Path
from typing import Any

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedprompt.api.studies import DEMO
from fedprompt.client.app import client_app
from fedprompt.client.site import Site
from fedprompt.common.files.user_files import require_outside
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import given_values, resolve
from fedprompt.server.app import play
from fedprompt.server.exchange import Exchange
from fedprompt.server.report.writing import reporting
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation.preparation import plan_new
from fedprompt.simulation.sites import SimulatedSites

server = ServerApp()


class _Log(Observer):
    def note(self, text: str) -> None:
        logging.getLogger("flwr").info(text)

    def round_finished(self, record: dict[str, Any]) -> None:
        accuracy = record["validation"]["accuracy"]
        score = "" if accuracy is None else f", validation accuracy {accuracy:.1%}"
        self.note(f"Round {record['round']}: {record['accepted']} sites{score}")


@server.main()
def _main(grid: Grid, context: Context) -> None:
    folder, log = _folder(context), _Log()
    given = {
        key: value for key, value in context.run_config.items() if key != "out" and value != ""
    }
    values = {"data.path": given_values(DEMO, {})["data.path"]} | given_values(None, given)
    require_outside(folder.path, values["data.path"])
    plan = plan_new(resolve(values | {"partition.clients": _node_count(grid)}), log)
    with folder.locked(), reporting(folder, log):
        plan.write(folder)
        for note in plan.info.notes:
            log.note(note)
        play(folder, Exchange(grid, log, threading.Event()))
    log.note(f"The report is {folder.report_path}")


def _site(context: Context) -> Site:
    return SimulatedSites.of(_folder(context), torch.get_num_threads())(context)


def _folder(context: Context) -> RunFolder:
    return RunFolder(
        Path(str(context.run_config["out"]), str(context.run_id)).expanduser().resolve()
    )


def _node_count(grid: Grid) -> int:
    """Flower starts this app while it still registers them, and does not say how many."""
    before, count = -1, 0
    while not count or count != before:
        time.sleep(1)
        before, count = count, len(list(grid.get_node_ids()))
    return count


client = client_app(_site)
