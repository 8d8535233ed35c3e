"""`codebook`."""

import os
from pathlib import Path
from typing import Annotated

import typer

from fedprompt.cli.display import LiveProgress, printable
from fedprompt.cli.options import Commands
from fedprompt.common.errors import InputError

_KEY_VARIABLE = "FEDPROMPT_API_KEY"


def codebook(
    study: Annotated[
        Path | None, typer.Argument(help="A study file, for its classes and its backbone.")
    ] = None,
    classes: Annotated[str | None, typer.Option(help="Such as melanoma,nevus.")] = None,
    modality: Annotated[str | None, typer.Option(help="Such as dermoscopy.")] = None,
    endpoint: Annotated[
        str | None, typer.Option(help="An OpenAI-compatible one: http://localhost:11434/v1.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="The language model's name there.")] = None,
    out: Annotated[Path | None, typer.Option(help="The new file: .toml or .json.")] = None,
    count: Annotated[int, typer.Option(help="Descriptions of each class.")] = 5,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for a reply.")] = 120,
    retries: Annotated[int, typer.Option(help="Further tries after a bad reply, or none.")] = 3,
    backbone: Annotated[
        str | None, typer.Option(help="The one on which the classes' anchors are compared.")
    ] = None,
    check: Annotated[
        str | None, typer.Option(metavar="CODEBOOK", help="Draft nothing: check this one.")
    ] = None,
) -> None:
    """Have a language model describe classes. Only their names and the modality are sent.

    An API key is read from FEDPROMPT_API_KEY.
    """
    from fedprompt import api
    from fedprompt.client.model import store
    from fedprompt.common.settings.loading import given_values, resolve

    flags = {"classes": classes and classes.split(","), "backbone.model": backbone}
    values = given_values(study, {key: value for key, value in flags.items() if value})
    chosen = resolve(values)
    name, needed = chosen.backbone.model, (modality, endpoint, model, out)
    if check is not None and needed != (None,) * len(needed):
        raise InputError(
            "--check drafts nothing: leave out --modality, --endpoint, --model, --out."
        )
    with LiveProgress() as progress:
        if check is None:
            if modality is None or endpoint is None or model is None or out is None:
                raise InputError("A draft needs --modality, --endpoint, --model and --out.")
            api.draft_codebook(
                chosen.all_classes,
                modality=modality,
                endpoint=endpoint,
                model=model,
                out=out,
                count=count,
                timeout=timeout,
                retries=retries,
                api_key=os.environ.get(_KEY_VARIABLE),
                observer=progress,
            )
            print(printable(f"Wrote {out}. It is model-written: have a clinician read it."))
            if "backbone.model" not in values and not store.find(name):
                progress.note(
                    f"The anchors were not compared, since {name} is not installed. For that, "
                    f"run: fedprompt codebook --check {out} --backbone BACKBONE"
                )
                return
        progress.working(f"comparing the anchors on {name}")
        warnings = api.check_codebook(check or out or "", backbone=name, classes=chosen.all_classes)
    for line in [f"Warning: {text}" for text in warnings] or [f"No anchors coincide on {name}."]:
        print(printable(line))


COMMANDS: Commands = (codebook,)
