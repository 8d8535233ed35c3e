"""What a run starts from, and what may change when it is resumed."""

from collections.abc import Sequence

from fedprompt.common.codebook import Codebook, open_codebook, shipped_for
from fedprompt.common.errors import InputError
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import amend, flatten
from fedprompt.common.settings.study import CODEBOOK_KEYS, Study
from fedprompt.server.run_folder import RunFolder, RunInfo

# The paths are checked by what they hold.
_MAY_CHANGE = (
    "rounds",
    "min_sites",
    "round_timeout",
    "join_timeout",
    "compute.",
    "data.path",
    *CODEBOOK_KEYS,
    "privacy.epsilon",
)


def new_info(study: Study, notes: Sequence[str]) -> RunInfo:
    if study.codebook_key is None:
        return RunInfo.new(study, None, notes)
    if study.codebook:
        return RunInfo.new(study, _codebook(study), notes)
    note = f"No codebook was given ({study.codebook_key}), so templates on the class names serve."
    if fitting := shipped_for(study.all_classes):
        note += f" The built-in codebook {fitting!r} describes these classes."
    return RunInfo.new(study, _codebook(study), [*notes, note])


def _codebook(study: Study) -> Codebook:
    if study.codebook:
        return open_codebook(study.codebook, study.all_classes)
    return Codebook.from_templates(study.all_classes)


def amended_info(folder: RunFolder, values: Values) -> RunInfo:
    info = folder.info()
    study = amend(info.study, values)
    before, after = flatten(info.study.model_dump()), flatten(study.model_dump())
    for key in before:
        if before[key] != after[key] and not key.startswith(_MAY_CHANGE):
            raise InputError(
                f"Cannot resume {folder.path}: it ran with {key} = {before[key]!r}, not "
                f"{after[key]!r}. A different study needs a run folder of its own."
            )
    completed = folder.require_resumable()
    # A method may hold work back for the last round, as CAPT does its merge: that must lie ahead.
    if study.rounds != info.study.rounds and study.rounds <= completed:
        raise InputError(
            f"{folder.path} has finished {completed} rounds, so `rounds` can only change to "
            f"{completed + 1} or more."
        )
    _check_budget(folder, info.study, study, completed)
    named = study.codebook != info.study.codebook or any(values.get(key) for key in CODEBOOK_KEYS)
    if info.codebook and named and _codebook(study).digest != info.codebook.digest:
        raise InputError(f"Cannot resume {folder.path}: it ran with another codebook.")
    return info.model_copy(update={"study": study})


def _check_budget(folder: RunFolder, before: Study, after: Study, completed: int) -> None:
    had, has = before.privacy.epsilon, after.privacy.epsilon
    if had != has and (had is None or has is None or has < had):
        raise InputError(
            f"Cannot resume {folder.path}: it ran with privacy.epsilon = {had!r}, not {has!r}. "
            "Only a private study's epsilon can change, and only upwards."
        )
    if had is not None and had == has and before.rounds == completed < after.rounds:
        raise InputError(
            f"{folder.path} has spent its epsilon of {had:g}. More rounds need a larger "
            "privacy.epsilon, which counts the finished rounds too."
        )
