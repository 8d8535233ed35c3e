"""The `fedprompt` command: argument parsing and printing."""

from importlib import import_module
from typing import TYPE_CHECKING


class _LazyApi:
    """Imports `fedprompt.api` at first use, so that `--help` does not wait for it."""

    def __getattr__(self, name: str) -> object:
        return getattr(import_module("fedprompt.api"), name)


if TYPE_CHECKING:
    from fedprompt import api as api
else:
    api = _LazyApi()
