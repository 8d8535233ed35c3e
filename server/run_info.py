"""What a run starts from, and what may change when it is resumed."""

from collections.abc import Sequence

from fedprompt.common.errors import InputError
from fedprompt.common.language.codebook import AUTO
from fedprompt.common.language.vocabulary import load_codebook, match_given_names, settle_vocabulary
from fedprompt.common.settings import rules
from fedprompt.common.settings.defaults import Values
from fedprompt.common.settings.loading import amend, flatten, read_given_model
from fedprompt.common.settings.study import Study
from fedprompt.server.run_folder import RunFolder, RunInfo

# What may change on resuming. Data and codebook may move, and are checked by their content.
_MAY_CHANGE = (
    "rounds",
    "min_sites",
    "round_timeout",
    "join_timeout",
    "compute.",
    "data.path",
    "privacy.epsilon",
    "evidence.",
)


def new_info(study: Study, notes: Sequence[str], reads_text: bool = True) -> RunInfo:
    """What a new run stores. Without `reads_text`, the notes on the wording are left out."""
    if study.given_model:
        rules.require_readable_evidence(study)
        return RunInfo.new(study, read_given_model(study.given_model).codebook, list(notes))
    vocabulary = settle_vocabulary(study)
    rules.require_readable_evidence(vocabulary.study)
    if study.sums_features and not study.spec.has_text_prompts:
        reads_text = False
    notes = [*notes, *vocabulary.notes] if reads_text else notes
    if study.secure_aggregation and study.spec.trains:
        for key, (value, reason) in study.spec.under_masking.items():
            notes = [*notes, f"Under masking {study.spec.key(key)} is {value}: {reason}."]
    return RunInfo.new(vocabulary.study, vocabulary.codebook, list(notes))


def amended_info(folder: RunFolder, values: Values) -> RunInfo:
    """The stored run with `values` applied. Raises `InputError` if it cannot resume with them.

    Settings that its method cannot honour are passed over, since the run may have begun with them.
    """
    info = folder.info()
    values = rules.drop_unused(values, info.study.method)
    study = amend(info.study, _keep_stored_choices(info.study, values))
    before, after = flatten(info.study.model_dump()), flatten(study.model_dump())
    for key in before:
        if before[key] != after[key] and not key.startswith((*_MAY_CHANGE, *study.codebooks)):
            raise InputError(
                f"Cannot resume {folder.path}: it ran with {key} = {before[key]!r}, not "
                f"{after[key]!r}. A different study needs a run folder of its own."
            )
    rules.require_readable_evidence(study)
    rules.require_compatible(study)
    if not folder.is_finished(study):
        require_no_removed_settings(folder)
    if study.given_model and study.rounds != 1:
        raise InputError(f"{folder.path} validates a given model, and has no rounds to add to.")
    completed = folder.require_resumable()
    # A method may hold work back for its last round, so that round must still be to come.
    if study.rounds != info.study.rounds and study.rounds <= completed:
        raise InputError(
            f"{folder.path} has finished {completed} rounds, so `rounds` can only change to "
            f"{completed + 1} or more."
        )
    _check_budget(folder, info.study, study, completed)
    named = study.codebook != info.study.codebook or any(map(values.get, study.codebooks))
    stored = info.codebook.descriptions if info.codebook else {}
    if stored and named and load_codebook(study).descriptions != stored:
        raise InputError(f"Cannot resume {folder.path}: it ran with another codebook.")
    return info.model_copy(update={"study": study})


def require_no_removed_settings(folder: RunFolder) -> None:
    """Raises `InputError` if the run trained with a setting that this release cannot follow."""
    info = folder.info()
    for key, value in rules.drop_unused(info.removed_settings, info.study.method).items():
        if key.partition(".")[0] in (info.study.section, *Study.model_fields):
            raise InputError(
                f"{folder.path} ran with {key} = {value!r}, a setting that has been removed. Its "
                "model still works. To train it further, use fedprompt 0.2.0, or start a new "
                "study."
            )


def _keep_stored_choices(stored: Study, values: Values) -> Values:
    """Where `values` say "auto", the run keeps what it chose at its start."""
    chosen = (*stored.codebooks, "evidence.subgroups", "oneshot.leave_one_out")
    values = {key: v for key, v in values.items() if not (key in chosen and v == AUTO)}
    if "wording.names" not in values:
        return values
    return values | {
        "wording.names": dict(stored.wording.names) | match_given_names(amend(stored, values))
    }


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
