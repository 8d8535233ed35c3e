"""The commands that prepare what a study needs: its data, its backbone and its codebook."""

import os
from pathlib import Path
from typing import Annotated

import typer

from fedprompt.cli import api
from fedprompt.cli.display import console, echo, number_table, print_json, printable
from fedprompt.cli.options import BACKBONE_HELP, DATA_HELP, JsonOption, parse_settings, set_option
from fedprompt.cli.progress import LiveProgress
from fedprompt.common.errors import InputError

_MOST_SKIPPED = 50
_MOST_CLASSES = 20


def check(
    data: Annotated[str, typer.Argument(help=DATA_HELP)],
    as_json: JsonOption = False,
    preview: Annotated[
        Path | None,
        typer.Option(
            help="Write every image to this folder as it is decoded. The folder also gets a "
            "contact sheet, as with --sheet."
        ),
    ] = None,
    sheet: Annotated[
        Path | None,
        typer.Option(
            help="Write a contact sheet to this file. It is one picture with examples of what the "
            "model will see."
        ),
    ] = None,
    study: Annotated[
        Path | None, typer.Option(help="Use this study file's classes, seed and data settings.")
    ] = None,
    assignments: Annotated[
        list[str] | None, set_option("Change one setting, such as data.label_column=diagnosis.")
    ] = None,
    state: Annotated[
        Path | None,
        typer.Option(
            help="A site's state folder. The counts then follow the split into training, "
            "validation and test that the site has stored."
        ),
    ] = None,
) -> None:
    """Read a data set, and show what a site would train on.

    It counts each class, and lists the files that it would skip. The exit code is 2 if a study
    would refuse the data.
    """
    settings = parse_settings(assignments)
    with LiveProgress() as progress:
        progress.working("checking the images")
        report = api.check(
            data,
            study=study,
            settings=settings,
            state=state,
            preview=preview,
            sheet=sheet,
            observer=progress,
        )
    if as_json:
        print_json(report)
    else:
        _print_report(report)
        if report.images and (preview or sheet):
            echo(f"The contact sheet is in {sheet or preview}")
        elif report.images:
            print("To see what the model will see, add --sheet sheet.jpg")
    if report.refusal:
        raise InputError(report.refusal)


def clear_cache(
    state: Annotated[
        Path | None,
        typer.Argument(
            help="A site's state folder. Without one, the cache of simulations is cleared."
        ),
    ] = None,
) -> None:
    """Delete what the backbone has cached from the images.

    The cache holds numbers that the backbone has computed from each image: its features, and
    results of the backbone's inner layers. They are computed again when a study needs them.
    """
    print(f"Deleted {api.clear_cache(state) / 1e6:.1f} MB.")


def _print_report(report: "api.DataReport") -> None:
    table = number_table("class", *report.splits, "all", overflow="fold")
    for name in report.classes:
        counts = [part[name] for part in report.case_splits.values()]
        table.add_row(printable(name), *map(str, counts), str(sum(counts)))
    table.add_section()
    table.add_row("all", *map(str, report.case_parts.values()), str(report.cases))
    console().print(table)
    cases = f"{report.cases} cases with " * (report.cases != report.images)
    lines = [f"{cases}{report.images} images in {len(report.classes)} classes."]
    if report.sites:
        lines.append(
            "Images at each site: "
            + ", ".join(f"{site} {n}" for site, n in report.sites.items())
            + "."
        )
    lines += _prompt_lines(report) + report.notes
    if report.skipped:
        lines.append(f"Skipped {len(report.skipped)}:")
        lines += [f"  {s['file']}: {s['reason']}" for s in report.skipped[:_MOST_SKIPPED]]
    if len(report.skipped) > _MOST_SKIPPED:
        lines.append(f"  and {len(report.skipped) - _MOST_SKIPPED} more, which --json lists")
    echo(*lines)


def _prompt_lines(report: "api.DataReport") -> list[str]:
    lines = ["Prompts:"] if report.prompts else []
    for name, texts in list(report.prompts.items())[:_MOST_CLASSES]:
        lines.append(f"  {name}: {report.sentences[name]}")
        if texts != [report.sentences[name]]:
            lines += [f"    anchor: {text}" for text in texts]
    if len(report.prompts) > _MOST_CLASSES:
        lines.append(f"  and {len(report.prompts) - _MOST_CLASSES} more, which --json lists")
    return lines


def pull(
    backbone: Annotated[str | None, typer.Argument(help=BACKBONE_HELP)] = None,
    export_to: Annotated[
        Path | None,
        typer.Option(
            "--export",
            help="Also save the backbone as this file, to take to a machine without a network.",
        ),
    ] = None,
    import_from: Annotated[
        Path | None,
        typer.Option(
            "--import", help="Install from a file that --export wrote, and download nothing."
        ),
    ] = None,
) -> None:
    """Download a backbone, the pretrained model that a study adapts.

    After that, a study can use it without a network.
    """
    name = api.pull(backbone, export_to=export_to, import_from=import_from)
    echo(f"{name} is installed." + (f" Exported to {export_to}." if export_to else ""))


def backbones() -> None:
    """List the installed backbones, and some published medical ones."""
    from fedprompt.client.model import store

    installed = api.list_backbones()
    print("Installed:" if installed else "None is installed. To get one: fedprompt pull NAME")
    for each in installed:
        echo(f"  {each.name}, {each.bytes / 1e6:,.0f} MB")
        if each.problem:
            echo(f"      {each.problem}")
            continue
        prompts = "takes prompts" if each.takes_prompts else "frozen features only"
        print(f"      {each.image_size} px, {prompts}, {_text(each.has_text)}")
        print(f"      fingerprint {each.fingerprint}")
    print("\nPublished medical backbones. Read the licence on a model's card before you use it.")
    for known in store.PUBLISHED:
        gated = "; gated" if known.is_gated else ""
        print(f"  {known.name} (untried with fedprompt)")
        print(f"      {known.modality}; {_text(known.has_text)}; licence: {known.licence}{gated}")


def _text(has_text: bool | None) -> str:
    return "with a text tower" if has_text else "no text tower"


def codebook(
    study: Annotated[
        Path | None, typer.Argument(help="A study file, for its classes and its backbone.")
    ] = None,
    classes: Annotated[
        str | None, typer.Option(help="The classes to describe, such as melanoma,nevus.")
    ] = None,
    modality: Annotated[
        str | None, typer.Option(help="The kind of image, such as dermoscopy.")
    ] = None,
    endpoint: Annotated[
        str | None,
        typer.Option(
            help="The address of an OpenAI-compatible API, such as http://localhost:11434/v1."
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="The name of the language model at that address.")
    ] = None,
    out: Annotated[Path | None, typer.Option(help="The new codebook file, .toml or .json.")] = None,
    count: Annotated[int, typer.Option(help="How many descriptions each class gets.")] = 5,
    timeout: Annotated[float, typer.Option(help="How many seconds to wait for a reply.")] = 120,
    retries: Annotated[
        int, typer.Option(help="How often to ask again after a bad or missing reply.")
    ] = 3,
    backbone: Annotated[
        str | None,
        typer.Option(
            help="The backbone that must be able to tell the classes' descriptions apart."
        ),
    ] = None,
    check: Annotated[
        str | None,
        typer.Option(
            metavar="CODEBOOK",
            help="Check this codebook and write none. Give a file, or the name of a built-in one.",
        ),
    ] = None,
) -> None:
    """Have a language model describe the classes, or check such a codebook.

    A codebook is a file with several descriptions of each class, for the methods fedmap and hybrid.
    Writing one needs --modality, --endpoint, --model and --out. Only the classes' names and the
    modality are sent. An API key is read from the environment variable FEDPROMPT_API_KEY. The check
    warns of classes whose descriptions the backbone can hardly tell apart.
    """
    from fedprompt.client.model import store
    from fedprompt.common.settings.loading import given_values, resolve

    flags = {"classes": classes and classes.split(","), "backbone.model": backbone}
    values = given_values(study, {key: value for key, value in flags.items() if value})
    chosen = resolve(values)
    name, needed = chosen.backbone.model, (modality, endpoint, model, out)
    if check is not None and needed != (None,) * len(needed):
        raise InputError(
            "--check writes no codebook. Leave out --modality, --endpoint, --model and --out."
        )
    with LiveProgress() as progress:
        if check is None:
            if modality is None or endpoint is None or model is None or out is None:
                raise InputError("A new codebook needs --modality, --endpoint, --model and --out.")
            api.draft_codebook(
                chosen.all_classes,
                modality=modality,
                endpoint=endpoint,
                model=model,
                out=out,
                count=count,
                timeout=timeout,
                retries=retries,
                api_key=os.environ.get("FEDPROMPT_API_KEY"),
                observer=progress,
            )
            echo(f"Wrote {out}. It is model-written: have a clinician read it.")
            if "backbone.model" not in values and not store.find(name):
                progress.note(
                    f"The anchors were not compared, since {name} is not installed. For that, "
                    f"run: fedprompt codebook --check {out} --backbone BACKBONE"
                )
                return
        progress.working(f"comparing the anchors on {name}")
        warnings = api.check_codebook(check or out or "", backbone=name, classes=chosen.all_classes)
    echo(*[f"Warning: {text}" for text in warnings] or [f"No anchors coincide on {name}."])
