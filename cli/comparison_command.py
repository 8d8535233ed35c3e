"""`compare`."""

from pathlib import Path
from typing import Annotated

import typer
from rich.table import Column, Table

from fedprompt.cli.display import LiveProgress, console, printable
from fedprompt.cli.options import (
    BackboneOption,
    ClientsOption,
    Commands,
    DataOption,
    RayAddressOption,
    RoundsOption,
    StudyArgument,
    WorkersOption,
    settings_from,
)
from fedprompt.common.methods import registry

_IF_INTERRUPTED = "Stopped. The same command goes on from here."
_METHODS = (
    f"Some of {', '.join(registry.installed())}, joined by commas (default: all). METHOD-LABEL is "
    "a variant of a method, with settings of its own."
)
_SET = "Any setting. As NAME:KEY=VALUE, it is for that method or variant alone."


def compare(
    out: Annotated[Path, typer.Option(help="A new folder, or a comparison to go on with.")],
    study: StudyArgument = None,
    methods: Annotated[str | None, typer.Option(help=_METHODS)] = None,
    seeds: Annotated[int | None, typer.Option(help="Runs of each method (default: 3).")] = None,
    seed: Annotated[int | None, typer.Option(help="The first seed (default: 0).")] = None,
    data: DataOption = None,
    backbone: BackboneOption = None,
    clients: ClientsOption = None,
    rounds: RoundsOption = None,
    workers: WorkersOption = None,
    ray_address: RayAddressOption = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help=_SET)
    ] = None,
    validation: Annotated[
        bool | None,
        typer.Option("--validation/--test", help="The scores to show from now on; at first, test."),
    ] = None,
) -> None:
    """Run several methods over several seeds, on identical splits, and tabulate their scores."""
    from fedprompt import api
    from fedprompt.common.settings.loading import parse_assignment

    flags = {
        "data.path": data,
        "backbone.model": backbone,
        "partition.clients": clients,
        "rounds": rounds,
        "seed": seed,
        "compute.workers": workers,
        "compute.ray_address": ray_address,
    }
    settings = settings_from(flags, None)
    for assignment in assignments or []:
        name, colon, _ = assignment.partition("=")[0].rpartition(":")
        key, value = parse_assignment(assignment.removeprefix(name + colon))
        settings[name + colon + key] = value
    with LiveProgress(_IF_INTERRUPTED) as progress:
        comparison = api.compare(
            study,
            out=out,
            methods=methods,
            seeds=seeds,
            settings=settings,
            validation=validation,
            observer=progress,
        )
    output = console()
    if not output.is_terminal:  # A log file has no edge at which to fold a cell.
        output.width = 200
    for table in comparison.tables:
        first, *others = map(printable, table.columns)
        shown = Table(
            Column(first, overflow="fold"),
            *(Column(title, justify="right", overflow="fold") for title in others),
        )
        for cells in table.rows:
            shown.add_row(*cells)
        output.print(table.title, shown, sep="\n")
    places = f"The tables are in {out / 'comparison.csv'} and {out / 'report.html'}"
    for line in (*comparison.caption, places):
        output.print(printable(line), soft_wrap=True)


COMMANDS: Commands = (compare,)
