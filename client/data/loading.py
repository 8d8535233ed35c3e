"""Opens `DATA`, of whichever kind, and matches its labels to a study's classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from fedprompt.client.data.dataset import Dataset, Source
from fedprompt.client.data.folders import read_folders
from fedprompt.client.data.images.decoding import Files
from fedprompt.client.data.images.files import is_image
from fedprompt.client.data.labels import as_findings, match_labels
from fedprompt.client.data.npz import Npz, read_npz
from fedprompt.client.data.paths import apply_path_structure
from fedprompt.client.data.public import catalogue
from fedprompt.client.data.tables.labelled import image_root, read_labelled
from fedprompt.common.errors import InputError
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
    multi_label = task == "multi-label"
    if kind == "public":
        name, _, folder = str(data).removeprefix(PUBLIC).partition(":")
        dataset = catalogue.read_public(name, Path(folder) if folder else None, classes)
    elif kind == "npz":
        dataset = read_npz(path, classes, multi_label)
    elif kind == "folder":
        dataset = apply_path_structure(read_folders(path, settings), settings)
    else:
        dataset = apply_path_structure(
            read_labelled(path, classes, settings, multi_label), settings
        )
    if multi_label and not dataset.multi_label:
        dataset = as_findings(dataset)
    return match_labels(dataset, classes, settings)


def open_study_data(study: Study) -> Dataset:
    """Lists the images at the study's `data.path`, labelled for its task and classes."""
    return open_dataset(study.data.path, study.all_classes, study.data, study.task)


def open_source(settings: DataSettings) -> Source:
    """What opens the data's images by name. A user's folder or table is not read for it."""
    kind, path = _kind_of(settings.path), Path(settings.path or "")
    if kind == "public":
        return open_dataset(settings.path).samples[0].source
    if kind == "npz":
        return Npz(path)
    return Files(path if kind == "folder" else image_root(path, settings), settings.window)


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
