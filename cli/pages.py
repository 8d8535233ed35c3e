"""The command that serves the web console."""

from pathlib import Path
from typing import Annotated

import typer

from fedprompt.cli.progress import as_a_service


def _announce(address: str) -> None:
    print(f"Open the console at {address}", flush=True)


def console(
    folder: Annotated[
        Path, typer.Argument(help="A site's state folder, a lead's kit, or a folder of runs.")
    ],
    port: Annotated[int | None, typer.Option(help="The port (default: any free one).")] = None,
    listen: Annotated[
        str | None,
        typer.Option(
            help="The address to listen on (default: 127.0.0.1). On an address that other machines "
            "can reach, the pages use HTTPS."
        ),
    ] = None,
    certificate: Annotated[
        Path | None,
        typer.Option(
            help="A PEM file with the HTTPS certificate and its key (default: self-signed)."
        ),
    ] = None,
) -> None:
    """Serve web pages on which to approve studies, or to run them.

    It prints the address to open in a browser. With a site's state folder, the pages are for
    approving studies and seeing what has left the site. With a lead's kit, they are for running
    studies. With a folder of runs, they show the results.
    """
    from fedprompt.console.serving import serve

    with as_a_service() as log:
        serve(folder, listen, port, certificate, _announce, log)
