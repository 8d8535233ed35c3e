"""The commands that use a trained model."""

import csv
import io
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from fedprompt.cli import api
from fedprompt.cli.display import (
    clinical_lines,
    console,
    echo,
    number_table,
    percent,
    printable,
)
from fedprompt.cli.options import DATA_HELP, parse_settings, set_option
from fedprompt.cli.progress import LiveProgress
from fedprompt.common.errors import InputError, counted
from fedprompt.common.files.user_files import escape_csv_cell

_TRUTHS = {True: "true", False: "false", None: ""}

SourceArgument = Annotated[
    Path,
    typer.Argument(
        metavar="MODEL", help="A run folder, a site's state folder, or an exported model."
    ),
]
SiteOption = Annotated[
    str | None, typer.Option(help="Use this site's personal model in place of the global one.")
]
StudyOption = Annotated[
    str | None, typer.Option(help="The study's name, if a site's state folder holds several.")
]
BackbonePlaceOption = Annotated[
    str | None,
    typer.Option(
        help="Where the model's backbone is on this machine, if it has moved: local-dir:FOLDER."
    ),
]
PrecisionOption = Annotated[
    str,
    typer.Option(
        help="The precision of the arithmetic: fp32, bf16 or auto. fp32 gives the same answers "
        "on every machine. The others can be faster."
    ),
]
DataArgument = Annotated[str, typer.Argument(help=DATA_HELP)]
DataSetOption = Annotated[
    list[str] | None, set_option("Say how to read the data, such as data.image_column=file.")
]
_COLUMNS = ("sensitivity", "specificity", "ppv", "npv", "auroc")
_CALIBRATION = ("observed_over_expected", "calibration_slope", "ece")


def predict(
    run: SourceArgument,
    paths: Annotated[
        list[Path],
        typer.Argument(help="Images, folders, tables or .npz files. They need no labels."),
    ],
    site: SiteOption = None,
    study: StudyOption = None,
    backbone: BackbonePlaceOption = None,
    precision: PrecisionOption = "fp32",
    uncertainty: Annotated[
        bool,
        typer.Option(
            "--uncertainty",
            help="Add two columns. `candidates` lists the classes that cannot be ruled out. "
            "`unfamiliar` marks a case that is unlike the study's images (out of distribution). "
            "The model must be calibrated.",
        ),
    ] = False,
    flagged: Annotated[
        bool,
        typer.Option(
            "--flagged",
            help="Add the column `flagged`: whether the case reaches the model's operating point. "
            "`fedprompt calibrate --flag` chooses one.",
        ),
    ] = False,
    uids: Annotated[
        bool,
        typer.Option("--uids", help="Add the DICOM identifiers, as `study_uid` and `series_uid`."),
    ] = False,
    heatmaps: Annotated[
        Path | None,
        typer.Option(
            help="Write a heat map of each case to this folder. It shows which parts of the image "
            "speak for the predicted class."
        ),
    ] = None,
    dicom: Annotated[
        Path | None,
        typer.Option(help="Write each result to this folder, as a DICOM report and picture."),
    ] = None,
    store: Annotated[
        bool,
        typer.Option(
            "--store",
            help="Send each result, as DICOM, to the PACS that the setting data.pacs names.",
        ),
    ] = False,
    assignments: DataSetOption = None,
) -> None:
    """Classify images, volumes or slides.

    It prints CSV, with a row for each case. A case is what gets one prediction, such as an image or
    a CT series. A row has the case's path, its predicted label, and the probability of each class.
    """
    model = _open_model(run, site, study, backbone)
    if flagged and not (model.calibration and model.calibration.operating_point):
        raise InputError(
            "This model has no operating point. To choose one: fedprompt calibrate MODEL DATA "
            "--flag CLASS --out FILE"
        )
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    with LiveProgress() as progress:
        predictions = model.predict(
            paths,
            precision=precision,
            uncertainty=uncertainty,
            heatmaps=heatmaps,
            dicom=dicom,
            store=store,
            settings=parse_settings(assignments),
            observer=progress,
        )
        more = ["candidates", "unfamiliar"] * uncertainty + ["flagged"] * flagged
        _print_rows(predictions, model, more + ["study_uid", "series_uid"] * uids)


def _print_rows(
    predictions: "Iterable[api.Prediction]", model: "api.Model", more: list[str]
) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "label", *map(escape_csv_cell, model.study.classes), *more])
    for row in _noting_rarer_labels(predictions, model):
        cells = [escape_csv_cell(row.path), escape_csv_cell(row.label)]
        cells += [f"{value:.6f}" for value in row.probabilities.values()]
        for value in (getattr(row, name) for name in more):
            text = "|".join(value) if isinstance(value, tuple) else _TRUTHS.get(value, value)
            cells.append(escape_csv_cell(text))
        writer.writerow(cells)


def _noting_rarer_labels(
    predictions: "Iterable[api.Prediction]", model: "api.Model"
) -> "Iterator[api.Prediction]":
    """Passes them on, and then says how many labels are not the most probable answer."""
    calibration, total, differing, unreadable = model.calibration, 0, 0, None
    try:
        for row in predictions:
            total += 1
            if calibration:
                differing += not calibration.label_is_most_probable([*row.logits.values()])
            yield row
    except InputError as error:
        unreadable = error
    if differing:
        what = (
            "is not the most probable class. The label weighs all classes equally, so it can "
            "prefer a rarer class"
            if model.study.task == "single-label"
            else "is not just the findings over 50%. The label weighs presence and absence "
            "equally, so it can prefer the rarer of the two"
        )
        console(stderr=True).print(
            f"Note: in {differing} of {counted(total, 'row')} the label {what}. The probabilities "
            "allow for how common each was among the images that the model was calibrated on.",
            soft_wrap=True,
        )
    if unreadable:
        raise unreadable


def export(
    run: SourceArgument,
    out: Annotated[Path, typer.Option(help="The new file: NAME.safetensors or NAME.onnx.")],
    site: SiteOption = None,
    study: StudyOption = None,
) -> None:
    """Save a trained model as one file.

    A .safetensors file is for fedprompt's own commands, such as `fedprompt predict`. An .onnx file
    includes the backbone, and runs in ONNX Runtime.
    """
    model = _open_model(run, site, study)
    whose = f"personal model of {model.site}" if model.site else "global model"
    echo(f"Wrote {model.export(out)}: the {whose} after round {model.round}.")


def _open_model(
    source: Path, site: str | None, study: str | None, backbone: str | None = None
) -> "api.Model":
    from fedprompt.client.deployment.state import SiteState

    if source.is_file():
        model = api.load_model(source)
        if site not in (None, model.site) or study not in (None, model.study.name):
            raise InputError(f"{source} holds one model only. Leave out --site and --study.")
    elif study is not None or SiteState(source).exists():
        model = api.load_site_models(source, study).model(site)
    else:
        model = api.load_run(source).model(site)
    return model.with_backbone(backbone) if backbone else model


def evaluate(
    model: SourceArgument,
    data: DataArgument,
    as_json: Annotated[bool, typer.Option("--json", help="Print all scores as JSON.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="Also write a report and tables to this new folder.")
    ] = None,
    site: SiteOption = None,
    study: StudyOption = None,
    backbone: BackbonePlaceOption = None,
    precision: PrecisionOption = "fp32",
    assignments: Annotated[
        list[str] | None,
        set_option("Say how to read the data (data.*), or choose evidence.subgroups."),
    ] = None,
) -> None:
    """Score a model on labelled data.

    It leaves out any patient who is known to have been used to train or calibrate the model.
    """
    from fedprompt.api.models import require_unused

    if out:
        require_unused(out)
    opened, settings = _open_model(model, site, study, backbone), parse_settings(assignments)
    with LiveProgress() as progress:
        found = opened.evaluate(data, settings=settings, precision=precision, observer=progress)
    for warning in found.scores["warnings"]:
        console(stderr=True).print(f"Warning: {warning}", soft_wrap=True)
    report = out and found.write(out)
    if as_json:
        print(found.as_json())
        return
    _print_scores(found.scores)
    if report:
        echo(f"The report is {report}")


def calibrate(
    model: SourceArgument,
    data: DataArgument,
    out: Annotated[Path, typer.Option(help="The new model file, .safetensors or .onnx.")],
    flag: Annotated[
        str | None,
        typer.Option(
            help="Also choose an operating point for this class: the probability above which a "
            "case is flagged."
        ),
    ] = None,
    sensitivity: Annotated[
        float | None,
        typer.Option(
            help="The share of that class's cases that the operating point should flag (default: "
            "0.95)."
        ),
    ] = None,
    site: SiteOption = None,
    study: StudyOption = None,
    backbone: BackbonePlaceOption = None,
    precision: PrecisionOption = "fp32",
    assignments: DataSetOption = None,
) -> None:
    """Calibrate a model's probabilities on labelled images.

    Afterwards a probability of 80% should be right about 8 times in 10. Use images that the model
    was not trained on. The calibrated model is saved as a new file.
    """
    if out.exists():
        raise InputError(f"{out} already exists. Give the model a new file name.")
    opened = _open_model(model, site, study, backbone)
    flags = {"evidence.flag": flag, "evidence.sensitivity": sensitivity}
    settings = {key: value for key, value in flags.items() if value is not None}
    settings |= parse_settings(assignments)
    with LiveProgress() as progress:
        fitted = opened.calibrated(data, settings=settings, precision=precision, observer=progress)
        assert fitted.calibration
        for note in fitted.calibration.notes:
            progress.note(note)
    echo(f"Wrote {fitted.export(out)}, calibrated on {fitted.calibration.images} images.")


def _print_scores(scores: dict[str, Any]) -> None:
    def cells(row: dict[str, Any], columns: tuple[str, ...] = _COLUMNS) -> list[str]:
        return ["-" if row.get(key) is None else f"{row[key]:.3f}" for key in columns]

    table = number_table("class", units := f"{scores['unit']}s", *_COLUMNS)
    for name, row in scores["per_class"].items():
        table.add_row(printable(name), str(row["images"]), *cells(row))
    if point := scores["operating_point"]:
        name = scores["calibration"]["operating_point"]["class"]
        table.add_row(printable(f"flagged as {name}"), "", *cells(point))
    print(
        f"{scores['images']} {units} of {scores['patients']} patients: accuracy "
        f"{percent(scores['accuracy'])}, balanced accuracy {percent(scores['balanced_accuracy'])}."
    )
    console().print(table)
    table = number_table("calibration of", "observed/expected", "slope", "error")
    for name, row in scores["per_class"].items():
        table.add_row(printable(name), *cells(row, _CALIBRATION))
    console().print(table)
    print(*clinical_lines(scores), sep="\n")
    if scores["coverage"] is not None:
        print(
            f"Candidate sets hold the truth for {scores['coverage']:.1%} of the {units}, and "
            f"{percent(scores['unfamiliar'])} are unfamiliar."
        )
    for name, group in (scores["sites"] | scores["subgroups"]).items():
        if group["images"]:
            score = percent(group["balanced_accuracy"])
            echo(f"{name}: {group['images']} {units}, balanced accuracy {score}")
