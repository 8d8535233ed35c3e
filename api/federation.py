"""Setting up a real federation, and running its coordinator and sites."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedprompt.common.observer import Observer
from fedprompt.common.wire.kits import ServerKit, SiteKit
from fedprompt.server.deployment import provisioning


def provision(
    out: str | Path,
    *,
    hosts: Sequence[str] = (),
    port: int | None = None,
    sites: Iterable[str] = (),
    leads: Iterable[str] = (),
    public_keys: Mapping[str, str | Path] | None = None,
    if_missing: bool = False,
) -> list[str]:
    """Makes the kits that `out` lacks, and returns their names.

    `public_keys` has the public half of each that made its own key. It adds those that are no
    `leads` as sites. With `if_missing`, one that was revoked stays so.
    """
    own = {name: Path(file) for name, file in (public_keys or {}).items()}
    of_leads = {name: own.pop(name, None) for name in leads}
    return provisioning.provision(
        Path(out), hosts, port, dict.fromkeys(sites) | own, of_leads, if_missing
    )


def keygen(out: str | Path) -> Path:
    """Writes a site's private key to `out`, and returns the file of its public half."""
    return provisioning.keygen(Path(out))


def revoke(site: str, *, kit: str | Path) -> None:
    """Withdraws a site's or a lead's key. A running coordinator notices within a second."""
    provisioning.revoke(ServerKit.read(Path(kit)), site)


def renew(*, kit: str | Path, hosts: Sequence[str] = ()) -> None:
    """Issues a new certificate to the coordinator, also valid for `hosts`."""
    provisioning.renew(ServerKit.read(Path(kit)), hosts)


def serve_coordinator(
    kit: str | Path,
    *,
    runs: str | Path,
    listen: str | None = None,
    metrics_port: int | None = None,
    metrics_listen: str | None = None,
    observer: Observer | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Runs the coordinator until `stop` is set. A `metrics_port` of 0 serves no metrics."""
    from fedprompt.server.deployment.coordinator import Coordinator

    server, observer = ServerKit.read(Path(kit)), observer or Observer()
    coordinator = Coordinator(server, Path(runs), listen, observer, metrics_port, metrics_listen)
    coordinator.serve(stop or threading.Event())


def serve_site(
    kit: str | Path,
    *,
    data: str | Path,
    state: str | Path,
    backbones: Iterable[str] = (),
    policy: str | Path | None = None,
    settings: Mapping[str, Any] | None = None,
    observer: Observer | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Runs a site until `stop` is set. `settings` takes compute.* and the local data.* keys.

    `policy` is `default`, `strict` or a file. It replaces the one in the state folder.
    """
    from fedprompt.client.deployment import service

    config = service.SiteConfig.parse(data, state, backbones, policy, settings or {})
    service.serve(
        SiteKit.read(Path(kit)), config, observer or Observer(), stop or threading.Event()
    )


def site_status(state: str | Path) -> dict[str, Any]:
    """Whether the site with this state folder is `running`, has `joined`, and its `epsilon`.

    It has joined only after a recent `last_contact`. Otherwise `problem` says why not.
    A `fault`, such as a full disk, keeps it from answering though it may have joined.
    """
    from fedprompt.client.deployment.state import SiteState

    return SiteState(Path(state)).status()
