"""The Flower ServerApp."""

import threading
from contextlib import suppress
from pkgutil import resolve_name

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedprompt.common.errors import RunError
from fedprompt.common.observer import Observer
from fedprompt.server.exchange import Exchange, SiteKeys
from fedprompt.server.run_folder import RunFolder
from fedprompt.server.run_info import require_no_removed_settings
from fedprompt.server.session import Session, TooFewSitesError


def server_app(
    folder: RunFolder,
    observer: Observer,
    stop: threading.Event,
    *,
    site_keys: SiteKeys | None = None,
    news: threading.Event | None = None,
) -> ServerApp:
    """Runs the study in `folder` until it is done or `stop` is set."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        run_study(folder, Exchange(grid, observer, stop, site_keys, news or threading.Event()))

    return app


def run_study(folder: RunFolder, exchange: Exchange) -> None:
    require_no_removed_settings(folder)
    folder.forget_failure()
    session = Session(folder, exchange)
    try:
        session.wait_for_sites()
        for phase in session.study.phases:
            resolve_name(phase)(session)
    except RunError as error:
        if not exchange.stop.is_set():
            refused = error.left_out if isinstance(error, TooFewSitesError) else {}
            with suppress(OSError):  # A full disk must not hide the error itself.
                folder.write_failure(str(error), session.left_out(refused))
        raise
