"""Runs the programs that the rehearsal drives, each with a deadline."""

import shlex
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class RehearsalError(Exception):
    pass


def say(text: str) -> None:
    print(f"{time.strftime('%T')} {text}", flush=True)


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise RehearsalError(otherwise)


def require(*programs: str) -> None:
    missing = [program for program in programs if not shutil.which(program)]
    expect(not missing, f"Install {', '.join(missing)}: see docs/guides/containers.md.")


def run(
    *command: object,
    environment: Mapping[str, str] | None = None,
    folder: Path = ROOT,
    seconds: float = 600,
) -> str:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(
            words,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired as error:
        raise RehearsalError(f"`{shlex.join(words)}` took over {seconds:g} s.") from error
    except OSError as error:
        raise RehearsalError(f"Cannot run {words[0]}: {error}.") from error
    last_words = "\n".join([*result.stdout.splitlines()[-15:], *result.stderr.splitlines()[-15:]])
    expect(
        result.returncode == 0,
        f"`{shlex.join(words)}` exited with {result.returncode}:\n{last_words}",
    )
    return result.stdout.strip()


def succeeds(*command: object, seconds: float = 60) -> bool:
    try:
        run(*command, seconds=seconds)
    except RehearsalError:
        return False
    return True


def wait_for(what: str, condition: Callable[[], object], seconds: float = 600) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        expect(time.monotonic() < deadline, f"Gave up waiting for {what} after {seconds:g} s.")
        time.sleep(1)
