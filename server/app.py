"""The Flower ServerApp."""

import threading
from contextlib import suppress

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedprompt.common.errors import RunError
from fedprompt.common.observer import Observer
from fedprompt.server.exchange import Exchange, SiteKeys
from fedprompt.server.rounds import RoundLoop
from fedprompt.server.run_folder import RunFolder
from fedprompt.strategies.screening import Refusal


def server_app(
    folder: RunFolder,
    observer: Observer,
    stop: threading.Event,
    *,
    site_keys: SiteKeys | None = None,
    simulated_nodes: int = 0,
    news: threading.Event | None = None,
) -> ServerApp:
    """Runs the study in `folder` until it is done or `stop` is set."""
    app = ServerApp()

    @app.main()
    def main(grid: Grid, context: Context) -> None:
        exchange = Exchange(grid, observer, stop, site_keys, news or threading.Event())
        while len(exchange.nodes()) < simulated_nodes:
            exchange.pause()
        folder.forget_failure()
        loop = RoundLoop(folder, exchange)
        try:
            loop.run()
        except RunError as error:
            if not stop.is_set():
                absent = dict.fromkeys(loop.handshake.absent(), Refusal.NOT_CONNECTED.value)
                refused = loop.handshake.refused | loop.strategy.training.refused
                with suppress(OSError):  # A full disk must not hide the error itself.
                    folder.write_failure(str(error), refused | absent)
            raise

    return app
