"""Drafting a codebook, and checking one."""

import os
from collections.abc import Sequence
from pathlib import Path

from fedprompt.common.errors import InputError, RunError
from fedprompt.common.language.codebook import open_codebook
from fedprompt.common.observer import Observer
from fedprompt.common.settings.loading import checked_values, resolve
from fedprompt.common.settings.study import SHARED_CODEBOOK, BackboneSettings

_MOST_DESCRIPTIONS = 50


def draft_codebook(
    classes: Sequence[str],
    *,
    modality: str,
    endpoint: str,
    model: str,
    out: str | Path,
    count: int = 5,
    timeout: float = 120,
    retries: int = 3,
    api_key: str | None = None,
    observer: Observer | None = None,
) -> Path:
    """Writes a language model's descriptions of `classes` to `out`. It never replaces a file."""
    from fedprompt.server.drafting.chat import Chat
    from fedprompt.server.drafting.descriptions import drafts

    path, names = Path(out), resolve({"classes": list(classes)}).classes
    if not names:
        raise InputError("No classes were given. Add --classes A,B or a study file that has them.")
    if not modality.strip():
        raise InputError("--modality says what kind the images are, such as dermoscopy.")
    if not 1 <= count <= _MOST_DESCRIPTIONS:
        raise InputError(f"--count takes a number from 1 to {_MOST_DESCRIPTIONS}, not {count}.")
    chat = Chat(endpoint, model, timeout, retries, api_key and api_key.strip())
    if path.exists():
        raise InputError(f"{path} already exists. Give the codebook a new file name.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write {path}: {folder} is no folder that may be written to.")
    try:
        for codebook in drafts(chat, names, modality.strip(), count, observer or Observer()):
            codebook.write(path)
    except (InputError, RunError) as error:
        if not path.exists():
            raise
        kept = f"{path} has the first {len(codebook.descriptions)} of {len(names)} classes."
        raise type(error)(f"{error} {kept}") from error
    return path


def check_codebook(
    codebook: str | Path, *, backbone: str, classes: Sequence[str] = ()
) -> list[str]:
    """A warning for each pair of classes whose anchors nearly coincide on that backbone."""
    values = checked_values({SHARED_CODEBOOK: codebook, "backbone.model": backbone})
    found = open_codebook(values[SHARED_CODEBOOK], classes or None)
    from fedprompt.client.model.backbone import Backbone, find_close_anchors
    from fedprompt.client.model.pull import pull

    settings = BackboneSettings(model=values["backbone.model"])
    return find_close_anchors(Backbone.from_folder(pull(settings.model), settings), found)
