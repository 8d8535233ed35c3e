"""Builds the images, and takes both compose files from empty volumes to a finished study."""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

import engines
import images
import scenario
import stand_ins
from programs import RehearsalError, expect, require, run, say


def rehearse(name: str, wants_stand_ins: bool, scratch: Path) -> None:
    compose = engines.compose_command()
    run(name, "info")
    bases = images.Bases.real()
    if wants_stand_ins or not bases.can_be_had(name):
        expect(
            name == "podman",
            f"Without {bases.python} and {bases.prometheus} it takes stand-ins, which need Podman.",
        )
        stand_ins.prepare(scratch)
        bases = images.STAND_INS
    say(f"{run(name, '--version')}, {run(*compose, 'version')}, on {bases.python}.")
    builder = images.Builder(name, bases)
    builder.build_all()
    builder.check_an_edit(scratch)
    with engines.started(name, scratch, is_offline=bases == images.STAND_INS) as engine:
        scenario.rehearse(engine, bases.prometheus, scratch)
    say("The rehearsal has passed. Its containers, networks and volumes are removed.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="make rehearse ARGS=", description=__doc__)
    parser.add_argument("--engine", choices=["docker", "podman"], help="default: what is there")
    parser.add_argument(
        "--stand-ins", action="store_true", help="make the base images without trying to pull them"
    )
    parser.add_argument(
        "--clean", action="store_true", help="only remove the images and wheels of earlier runs"
    )
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    name = options.engine or engines.installed()
    try:
        require(name)
        with tempfile.TemporaryDirectory(prefix="fedprompt-rehearsal-") as folder:
            if name == "podman":
                engines.configure_podman(Path(folder))
            if options.clean:
                images.remove(name)
            else:
                rehearse(name, options.stand_ins, Path(folder))
    except RehearsalError as error:
        sys.exit(f"Error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
