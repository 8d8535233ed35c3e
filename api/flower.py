"""The ServerApp and ClientApp for `flwr run`. `examples/flower-app` shows their use.

The run's config holds the study's settings, `out` and `supernodes`. With `supernodes` unset or 0
the sites are simulated, one for each of Flower's nodes. Otherwise each node is a real site.
"""

import logging
import threading
import time
from pathlib import Path
from typing import Any

import torch
from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from fedprompt.api.studies import DEMO
from fedprompt.client.app import client_app
from fedprompt.client.deployment.service import SiteConfig, load_site
from fedprompt.common.errors import InputError
from fedprompt.common.files.user_files import require_outside
from fedprompt.common.observer import Observer
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import given_values, parse_assignment, resolve
from fedprompt.common.settings.rules import drop_unused
from fedprompt.common.wire.messages import Failure, FailureReply, pack
from fedprompt.server.app import run_study
from fedprompt.server.deployment.submission import (
    require_deployable,
    split_notes,
    without_local_settings,
)
from fedprompt.server.exchange import Exchange
from fedprompt.server.report.writing import reporting
from fedprompt.server.run_folder import RunFolder
from fedprompt.server.run_info import new_info
from fedprompt.simulation.preparation import plan_new
from fedprompt.simulation.sites import SimulatedSites

_LOGGER = logging.getLogger("flwr")

server = ServerApp()


class _Log(Observer):
    def note(self, text: str) -> None:
        _LOGGER.info(text)

    def round_finished(self, record: dict[str, Any]) -> None:
        accuracy = record["validation"]["accuracy"]
        score = "" if accuracy is None else f", validation accuracy {accuracy:.1%}"
        self.note(f"Round {record['round']}: {record['accepted']} sites{score}")


class _SuperLinkExchange(Exchange):
    def explain_error(self, reply: Message) -> str:
        return (
            f"A SuperNode or a simulated node has died or is out of reach (Flower's error code "
            f"{reply.error.code}). Its own log says why. The finished rounds are kept, but `flwr "
            "run` cannot resume: bring the node back, and start the study again."
        )

    def pause(self) -> None:
        time.sleep(0.5)  # Each look for replies is a call to the SuperLink.


@server.main()
def _main(grid: Grid, context: Context) -> None:
    folder, log = _run_folder(context), _Log()
    given: Values = {key: v for key, v in context.run_config.items() if key != "out" and v != ""}
    supernodes = int(given.pop("supernodes", 0))
    if "classes" in given:  # Flower's config has no lists.
        _, given["classes"] = parse_assignment(f"classes={given['classes']}")
    values = given_values(None, given)
    # The app's own settings serve any method. Those of --run-config must suit it.
    values = drop_unused(values) | {
        k: v for k, v in values.items() if k in grid.run.override_config
    }
    if supernodes:
        _prepare_deployment(folder, values, grid, supernodes)
    else:
        _prepare_simulation(folder, values, grid, log)
    with folder.locked(), reporting(folder, log):
        for note in folder.info().notes:
            log.note(note)
        run_study(folder, _SuperLinkExchange(grid, log, threading.Event()))
    log.note(f"The report is {folder.report_path}")


def _prepare_deployment(folder: RunFolder, values: Values, grid: Grid, supernodes: int) -> None:
    study = resolve(without_local_settings(values))
    require_deployable(study)
    if study.secure_aggregation or study.sites:
        raise InputError(
            "secure_aggregation and `sites` need kits, which a Flower app does not have. Use "
            "`fedprompt server`."
        )
    info = new_info(study, split_notes(values))
    with folder.locked():
        folder.write_info(info)
    deadline = time.monotonic() + study.join_timeout
    while len(list(grid.get_node_ids())) < supernodes and time.monotonic() < deadline:
        time.sleep(1)


def _prepare_simulation(folder: RunFolder, values: Values, grid: Grid, log: Observer) -> None:
    before, count = -1, 0
    while not count or count != before:  # Flower is still registering the nodes.
        time.sleep(1)
        before, count = count, len(list(grid.get_node_ids()))
    values = {"data.path": given_values(DEMO, {})["data.path"]} | values
    require_outside(folder.path, values["data.path"])
    plan = plan_new(resolve(values | {"partition.clients": count}), log)
    with folder.locked():
        plan.write(folder)


def _run_folder(context: Context) -> RunFolder:
    out = Path(str(context.run_config["out"])).expanduser()
    return RunFolder(out.resolve() / str(context.run_id))


class _Client(ClientApp):
    def __call__(self, message: Message, context: Context) -> Message:
        if "partition-id" in context.node_config:  # Flower's simulation numbers its nodes so.
            sites = SimulatedSites.of(_run_folder(context), torch.get_num_threads())
            return client_app(sites)(message, context)
        try:
            return _answer_as_site(message, context)
        except Exception:  # Flower would send its text, with file names, to the SuperLink.
            _LOGGER.exception("The site cannot start")
            return Message(pack(FailureReply(failure=Failure.INTERNAL)), reply_to=message)


def _answer_as_site(message: Message, context: Context) -> Message:
    """A SuperNode starts a process for each message, so the site is loaded each time."""
    settings = {key: str(value) for key, value in context.node_config.items()}
    if not {"name", "data.path", "state"} <= settings.keys():
        raise InputError("The SuperNode needs name, data.path and state in its --node-config.")
    name, data, state = settings.pop("name"), settings.pop("data.path"), settings.pop("state")
    backbones = [settings.pop("backbone")] if "backbone" in settings else []
    config = SiteConfig.parse(data, state, backbones, settings.pop("policy", None), settings)
    with config.state.locked():
        config.state.claim(name, _Log())
        app, _ = load_site(name, config, _Log())
        return app(message, context)


client = _Client()
