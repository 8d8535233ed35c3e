"""`report` and `monitor`."""

from pathlib import Path
from typing import Annotated

import typer

from fedprompt.cli.display import printable
from fedprompt.cli.options import Commands
from fedprompt.cli.service import as_a_service


def report(
    run: Annotated[Path, typer.Argument(help="A run folder or a comparison, finished or not.")],
    out: Annotated[Path | None, typer.Option(help="The file (default: RUN/report.html).")] = None,
) -> None:
    """Write a run's report: one HTML file that opens with no network."""
    from fedprompt import api
    from fedprompt.api.comparisons import is_comparison

    results = api.load_comparison(run) if is_comparison(run) else api.load_run(run)
    print(printable(f"Wrote {results.report(out)}"))


def monitor(
    runs: Annotated[Path, typer.Argument(help="A folder of run folders, or one run folder.")],
    port: Annotated[int | None, typer.Option(help="The port (default: 9192).")] = None,
    listen: Annotated[
        str | None, typer.Option(help="The address to listen on (default: 127.0.0.1).")
    ] = None,
) -> None:
    """Serve Prometheus metrics for the runs under a folder."""
    from fedprompt import api

    with as_a_service() as log:
        api.monitor(runs, port=port, listen=listen, observer=log)


COMMANDS: Commands = (report, monitor)
