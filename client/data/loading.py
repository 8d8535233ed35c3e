"""Opens `DATA`, of whichever kind, and matches its labels to a study's classes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal

from fedprompt.client.data import masks
from fedprompt.client.data.dataset import Dataset, Sample, Skipped, Source
from fedprompt.client.data.folders import read_folders
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.images.files import KINDS, is_image, visible_files
from fedprompt.client.data.labels import as_findings, match_labels
from fedprompt.client.data.npz import Npz, read_npz
from fedprompt.client.data.paths import apply_path_structure
from fedprompt.client.data.public import catalogue
from fedprompt.client.data.tables.labelled import (
    image_root,
    list_table_images,
    open_table,
    read_labelled,
)
from fedprompt.client.pacs.copies import Copies
from fedprompt.common.errors import InputError, needs_extra
from fedprompt.common.language.names import match_class
from fedprompt.common.observer import Observer
from fedprompt.common.settings.data import PUBLIC, DataSettings
from fedprompt.common.settings.study import Study
from fedprompt.common.tasks.base import TaskName


def open_dataset(
    data: str | Path | None,
    classes: Sequence[str] = (),
    settings: DataSettings | None = None,
    task: TaskName = "single-label",
) -> Dataset:
    """Lists the images without decoding them. Without `classes`, the data's own are used."""
    kind, path, settings = _kind_of(data), Path(data or ""), settings or DataSettings()
    if settings.pacs and kind != "table":
        raise InputError(
            f"With data.pacs the data is a table of studies or series, and {data} is none."
        )
    multi_label, aliased = task == "multi-label", [label for label, _ in settings.aliases]
    if kind == "public":
        name, _, folder = str(data).removeprefix(PUBLIC).partition(":")
        dataset = catalogue.read_public(name, Path(folder) if folder else None, classes)
    elif kind == "npz":
        dataset = read_npz(path, classes, multi_label, aliased)
    elif kind == "folder":
        dataset = apply_path_structure(read_folders(path, settings, [*classes, *aliased]), settings)
    else:
        dataset = apply_path_structure(
            read_labelled(path, classes, settings, multi_label), settings
        )
    if multi_label and not dataset.multi_label:
        dataset = as_findings(dataset)
    return match_labels(dataset, classes, settings)


def fetch_from_pacs(data: str | Path | None, settings: DataSettings, observer: Observer) -> None:
    """With `data.pacs`, copies what a table names. Listing the data only reads those copies."""
    if not settings.pacs or _kind_of(data) != "table":
        return
    with needs_extra("pacs", "Reading from a PACS"):
        from fedprompt.client.pacs.fetching import fetch_rows
    table, locator, settings = open_table(Path(data or ""), settings)
    assert isinstance(locator, Copies) and settings.pacs
    fetch_rows(
        settings.pacs, locator, table.columns[table.header.index(settings.image_column)], observer
    )


def open_study_data(study: Study) -> Dataset:
    """Lists the images at the study's `data.path`, labelled for its task and classes."""
    return open_dataset(study.data.path, study.all_classes, study.data, study.task)


def list_images(data: Path | list[Path], study: Study) -> Dataset:
    """Lists what `open_dataset` takes, or a list of files, whether or not there are labels.

    The labels that there are serve only to tell masks from scans as `open_dataset` does.
    """
    settings, labels = study.data, dict[str, str]()
    if isinstance(data, list):
        source = Files(Path(), settings)
        listed = Dataset((), [Sample(source, str(path)) for path in data])
        labels = {str(path): path.parent.name for path in data}
    elif (kind := _kind_of(data)) == "public":
        return open_dataset(data)
    elif kind == "npz":
        npz = Npz(data)
        return Dataset((), [Sample(npz, name) for name in npz.names()])
    else:
        listed = (_list_folder if kind == "folder" else list_table_images)(data, settings)
        with suppress(InputError):
            own = settings if kind == "table" else settings.model_copy(update={"pacs": None})
            labels = {s.name: s.label for s in open_dataset(data, (), own, study.task).samples}
    # A folder of masks is a class only if the model has it.
    used = set(labels.values())
    others = {n for n in used if masks.is_mask_name(n) and not match_class(n, study.classes)}
    labels = {name: label for name, label in labels.items() if label not in others}
    aside = {} if settings.keep_all_images else masks.find_by_name([s.name for s in listed.samples])
    samples = [
        replace(s, label=labels.get(s.name, "")) for s in listed.samples if s.name not in aside
    ]
    skipped = listed.skipped + [Skipped.no_case(name, reason) for name, reason in aside.items()]
    return replace(listed, samples=samples, skipped=skipped, is_export=True)


def _list_folder(root: Path, settings: DataSettings) -> Dataset:
    source, samples, skipped = Files(root, settings), [], []
    for name in visible_files(root):
        if is_image(root / name):
            samples.append(Sample(source, name))
        else:
            skipped.append(Skipped(name, f"it is not a {KINDS} image", is_fault=False))
    if not samples:
        raise InputError(f"No images in {root}.")
    return Dataset((), samples, skipped=skipped)


def open_source(settings: DataSettings) -> Source:
    """What opens the data's images by name. A user's folder or table is not read for it."""
    kind, path = _kind_of(settings.path), Path(settings.path or "")
    if kind == "public":
        return open_dataset(settings.path).samples[0].source
    if kind == "npz":
        return Npz(path)
    return Files(path if kind == "folder" else image_root(path, settings), settings)


def _kind_of(data: str | Path | None) -> Literal["public", "folder", "npz", "table"]:
    if data is None:
        raise InputError("No data was given. Add --data, or `path` under [data] in the study file.")
    if str(data).startswith(PUBLIC):
        return "public"
    if (path := Path(data)).is_dir():
        return "folder"
    if not path.exists():
        name = catalogue.known_name(path.name) or ""
        hint = name and f" To download the public set, give {PUBLIC}{name}."
        raise InputError(f"The data {path} does not exist.{hint}")
    if path.suffix.lower() == ".npz":
        return "npz"
    if not path.is_file() or (path.stat().st_size and is_image(path)):
        raise InputError(f"{path} is not a folder of class folders, a label table or an .npz file.")
    return "table"
