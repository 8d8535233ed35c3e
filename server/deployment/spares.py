"""Spare copies of what a deployed study cannot go on without."""

from collections.abc import Callable
from pathlib import Path

from fedprompt.common.errors import DamagedError, InputError
from fedprompt.common.files import storage
from fedprompt.common.files.model_file import ModelFile
from fedprompt.common.observer import Observer
from fedprompt.server.run_folder import RunFolder

_SPARES = ".spares"


def holds_study(folder: RunFolder) -> bool:
    """Whether the folder holds a study, even one that has lost its `run.json`."""
    return folder.holds_run() or RunFolder(folder.path / _SPARES).holds_run()


def repair_run(folder: RunFolder, observer: Observer) -> None:
    """Replaces damaged files and renews the spares of sound ones. The folder must be locked."""
    spares = RunFolder(folder.path / _SPARES)
    spares.path.mkdir(exist_ok=True)
    has_restored = False
    for path, read in (
        (folder.info_path, RunFolder.info),
        (folder.checkpoint_path, RunFolder.checkpoint),
    ):
        has_restored |= _keep_or_restore(folder, spares, path, read, observer)
    checkpoint = folder.checkpoint()
    needed = checkpoint.round - 1 if checkpoint else 0

    def read_rounds(where: RunFolder) -> None:
        """The last round may be missing, since the checkpoint holds it too."""
        if len(where.rounds()) < needed:
            raise DamagedError(f"{where.rounds_path} is missing rounds.")

    # From one round to the next, the earlier lines are neither read nor copied again.
    log = folder.round_log
    is_known_sound = log.extend_copy(spares.rounds_path) and not has_restored
    is_behind = not is_known_sound and _keep_or_restore(
        folder, spares, folder.rounds_path, read_rounds, observer
    )
    if not is_known_sound:
        log.note_copy(spares.rounds_path)
    for path, read_derived in (
        (folder.model_path, lambda: ModelFile.read(folder.model_path)),
        (folder.summary_path, folder.summary),
        (folder.evidence_path, folder.evidence),
        (folder.failure_path, folder.failure),
    ):
        if path.exists() and _find_damage(read_derived):
            observer.note(f"{path} was damaged, and is kept as {storage.set_aside(path).name}.")
    if checkpoint and (is_behind or not folder.model_path.exists()):
        folder.publish(folder.info(), checkpoint)
    if is_known_sound and checkpoint:
        return
    try:
        folder.require_resumable()
    except InputError as error:
        raise _unrepairable(folder, error) from error


def _keep_or_restore(
    folder: RunFolder,
    spares: RunFolder,
    path: Path,
    read: Callable[[RunFolder], object],
    observer: Observer,
) -> bool:
    """Copies a sound file to its spare, or else the spare back. Returns whether it restored."""
    spare, damage = spares.path / path.name, _find_damage(lambda: read(folder))
    if not damage and path.exists():
        storage.write_atomically(spare, path.read_bytes(), durable=False)
        return False
    if not spare.exists() or _find_damage(lambda: read(spares)):
        if damage:
            raise _unrepairable(folder, damage)
        return False
    fate = f"damaged, and is kept as {storage.set_aside(path).name}" if path.exists() else "missing"
    storage.write_atomically(path, spare.read_bytes())
    observer.note(f"{path} was {fate}. The study goes on from a spare copy.")
    return True


def _find_damage(read: Callable[[], object]) -> DamagedError | None:
    try:
        read()
    except DamagedError as error:
        return error
    return None


def _unrepairable(folder: RunFolder, error: InputError) -> InputError:
    return InputError(
        f"{error} There is no undamaged spare copy. To run the study anew, keeping this folder: "
        f"fedprompt submit STUDY_FILE --kit KIT --set name={folder.path.name}-2"
    )
