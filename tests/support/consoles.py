"""Starts the console as a user does."""

import subprocess
from contextlib import contextmanager

from commands import FEDPROMPT


@contextmanager
def console(folder, *flags):
    """Gives the address that it printed."""
    command = [FEDPROMPT, "console", str(folder), *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(line for line in process.stdout if line.startswith("Open")).split()[-1]
        finally:
            process.terminate()
