"""A new release of Flower may move its internal names, so few modules may import them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
SOURCE = ("api", "cli", "client", "common", "console", "server", "simulation", "strategies")
PUBLIC = {"flwr.app", "flwr.clientapp", "flwr.serverapp", "flwr.serverapp.strategy"}


def test_only_the_transport_and_the_engine_import_flowers_internal_names():
    found = {
        path.relative_to(ROOT).as_posix()
        for folder in SOURCE
        for path in (ROOT / folder).rglob("*.py")
        if set(re.findall(r"^\s*(?:from|import) (flwr\S*)", path.read_text(), re.M)) - PUBLIC
    }
    assert found == {
        "client/transport/connection.py",
        "common/wire/transport.py",
        "server/transport/fleet.py",
        "simulation/runtime/grid.py",
        "simulation/runtime/ray_grid.py",
        "simulation/runtime/workers.py",
    }
