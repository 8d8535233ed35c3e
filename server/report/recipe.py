"""The study as a file that repeats it, without the paths of the machine that ran it."""

from pathlib import PurePath
from typing import Any

import tomlkit

from fedprompt.common.settings.data import PUBLIC
from fedprompt.common.settings.loading import flatten
from fedprompt.common.settings.rules import drop_unused
from fedprompt.common.settings.study import SHARED_CODEBOOK, Study, method_sections

_LOCAL_DIR = "local-dir:"


def study_file(study: Study) -> str:
    values = study.model_dump(mode="json", exclude_none=True)
    for key in (flat := flatten(values)).keys() - drop_unused(flat).keys():
        section, _, name = key.rpartition(".")
        del (values[section] if section else values)[name]
    for method in method_sections().keys() - {study.section}:
        values.pop(method, None)
    if study.codebook_key and study.codebook:
        values[study.section]["codebook"] = study.codebook
    elif study.codebook_key:  # Unset, it might get a built-in one.
        section, _, key = SHARED_CODEBOOK.partition(".")
        values.setdefault(section, {})[key] = "none"
    values["compute"] = {"precision": study.compute.precision}
    if study.data.path is None:
        del values["partition"], values["compute"]
    sections = {
        name: {key: _without_folders(value) for key, value in section.items()}
        for name, section in values.items()
        if isinstance(section, dict)
    }
    return tomlkit.dumps(values | sections)


def _without_folders(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.startswith(PUBLIC):
        return ":".join(value.split(":")[:2])
    if value.startswith(_LOCAL_DIR):
        return _LOCAL_DIR + PurePath(value.removeprefix(_LOCAL_DIR)).name
    return PurePath(value).name if PurePath(value).is_absolute() else value
