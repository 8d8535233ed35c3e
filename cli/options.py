"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

# The setting that each flag stands for.
_FLAG_SETTINGS = {
    "method": "method",
    "model": "given_model",
    "data": "data.path",
    "backbone": "backbone.model",
    "clients": "partition.clients",
    "rounds": "rounds",
    "seed": "seed",
    "workers": "compute.workers",
    "ray_address": "compute.ray_address",
}

JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
KitOption = Annotated[Path, typer.Option(help="The coordinator's kit, KITS/server.")]
LeadKitOption = Annotated[Path, typer.Option(help="A lead's kit, or the coordinator's own.")]
StudyArgument = Annotated[Path | None, typer.Argument(help="A study file. Flags override it.")]
DATA_HELP = "Class folders, a label table (CSV, TSV, xlsx), an .npz file, or public:NAME."
DataOption = Annotated[str | None, typer.Option(help=DATA_HELP)]
ClientsOption = Annotated[int | None, typer.Option(help="How many sites to simulate.")]
BACKBONE_HELP = "hf:REPOSITORY, timm:NAME, local-dir:FOLDER, an open_clip NAME:TAG, or vit-minilm."
BackboneOption = Annotated[
    str | None, typer.Option(help=f"{BACKBONE_HELP} Default: ViT-B-32:openai.")
]
ModelOption = Annotated[
    Path | None,
    typer.Option(help="Train nothing: score this run or exported model on all the sites' images."),
]
RoundsOption = Annotated[int | None, typer.Option(help="How many rounds to train.")]
WorkersOption = Annotated[int | None, typer.Option(help="Processes that play the sites.")]
RayAddressOption = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Run on this Ray cluster.")
]
SeedOption = Annotated[int | None, typer.Option(help="Fixes every random choice.")]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any setting, such as training.epochs=2."),
]


def flag_settings(context: typer.Context) -> dict[str, Any]:
    """The settings that the command's flags, such as `--rounds`, were given."""
    flags = {key: context.params.get(flag) for flag, key in _FLAG_SETTINGS.items()}
    return {key: value for key, value in flags.items() if value is not None}


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    """The settings that `--set` was given."""
    from fedprompt.common.settings.loading import parse_assignment

    return dict(map(parse_assignment, assignments or []))
