"""Gives a backbone's folder, and installs the backbone first if need be."""

from pathlib import Path

from fedprompt.client.model import store
from fedprompt.common.errors import InputError


def pull(name: str) -> Path:
    """The backbone's folder. It calls out only if the backbone is not installed yet."""
    if folder := store.find(name):
        return folder
    if name.startswith(store.LOCAL_DIR):
        raise InputError(
            f"The backbone folder {name.removeprefix(store.LOCAL_DIR)} does not exist."
        )
    from fedprompt.client.model.download import install  # It imports every library.

    return install(name)
