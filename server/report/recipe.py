"""The study as a file that repeats it, without the paths of the machine that ran it."""

from pathlib import PurePath
from typing import Any, get_args

from fedprompt.common.files.user_files import as_toml
from fedprompt.common.settings.data import PUBLIC
from fedprompt.common.settings.methods import Method
from fedprompt.common.settings.study import Study

_LOCAL_DIR = "local-dir:"


def study_file(study: Study) -> str:
    values = study.model_dump(mode="json", exclude_none=True)
    for method in set(get_args(Method)) - {study.section}:
        values.pop(method, None)
    if study.codebook_key and study.codebook:
        values[study.section]["codebook"] = study.codebook
    elif study.codebook_key:  # Unset, it might get a built-in one.
        values.setdefault("fedmap", {})["codebook"] = "none"
    values["compute"] = {"precision": study.compute.precision}
    if study.data.path is None:
        del values["partition"], values["compute"]
    sections = {
        name: {key: _without_folders(value) for key, value in section.items()}
        for name, section in values.items()
        if isinstance(section, dict)
    }
    blocks = [_assignments({key: values[key] for key in values if key not in sections})]
    blocks += [f"[{name}]\n{_assignments(section)}" for name, section in sections.items()]
    return "\n".join(blocks)


def _without_folders(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value.startswith(PUBLIC):
        return ":".join(value.split(":")[:2])
    if value.startswith(_LOCAL_DIR):
        return _LOCAL_DIR + PurePath(value.removeprefix(_LOCAL_DIR)).name
    return PurePath(value).name if PurePath(value).is_absolute() else value


def _assignments(values: dict[str, Any]) -> str:
    return "".join(f"{key} = {as_toml(value)}\n" for key, value in values.items())
