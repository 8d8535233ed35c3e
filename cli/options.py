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

JsonOption = Annotated[bool, typer.Option("--json", help="Print the result as JSON, for scripts.")]
KitOption = Annotated[Path, typer.Option(help="The coordinator's kit, such as kits/server.")]
LeadKitOption = Annotated[Path, typer.Option(help="A lead's kit, or the coordinator's own.")]
StudyArgument = Annotated[
    Path | None, typer.Argument(help="A TOML file with the study's settings. Flags override it.")
]
DATA_HELP = (
    "The labelled images: a folder with a subfolder for each class, a label table "
    "(CSV, TSV or xlsx), an .npz file, or public:NAME for a public data set."
)
DataOption = Annotated[str | None, typer.Option(help=DATA_HELP)]
ClientsOption = Annotated[int | None, typer.Option(help="How many sites to simulate.")]
BACKBONE_HELP = (
    "The pretrained model: NAME:TAG for open_clip, hf:REPOSITORY for Hugging Face, "
    "timm:NAME, local-dir:FOLDER, or vit-minilm."
)
BackboneOption = Annotated[
    str | None, typer.Option(help=f"{BACKBONE_HELP} The default is ViT-B-32:openai.")
]
ModelOption = Annotated[
    Path | None,
    typer.Option(
        help="A run folder or an exported model to validate. The study then trains nothing, "
        "and scores that model on all of the sites' images."
    ),
]
RoundsOption = Annotated[int | None, typer.Option(help="How many rounds to train.")]
WorkersOption = Annotated[
    int | None,
    typer.Option(
        help="How many processes run the simulated sites (default: what the machine fits)."
    ),
]
RayAddressOption = Annotated[
    str | None,
    typer.Option(metavar="HOST:PORT", help="Run the simulated sites on this Ray cluster."),
]
SeedOption = Annotated[
    int | None, typer.Option(help="The seed of the study's random choices (default: 0).")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change one setting, such as training.epochs=2. Can be repeated. It overrides the "
        "study file and the other flags.",
    ),
]


def set_option(help_text: str) -> Any:
    """`--set`, for a command that takes only some settings."""
    return typer.Option("--set", metavar="KEY=VALUE", help=f"{help_text} Can be repeated.")


def flag_settings(context: typer.Context) -> dict[str, Any]:
    """The settings that the command's flags, such as `--rounds`, were given."""
    flags = {key: context.params.get(flag) for flag, key in _FLAG_SETTINGS.items()}
    return {key: value for key, value in flags.items() if value is not None}


def parse_settings(assignments: list[str] | None) -> dict[str, Any]:
    """The settings that `--set` was given."""
    from fedprompt.common.settings.loading import parse_assignment

    return dict(map(parse_assignment, assignments or []))
