"""Setting up and steering a real federation."""

import threading
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from fedprompt.api.runs import Run
from fedprompt.common.errors import InputError
from fedprompt.common.observer import Observer
from fedprompt.common.settings.data import LOCAL_KEYS
from fedprompt.common.settings.loading import backbone_name, given_values, resolve
from fedprompt.common.wire.kits import ServerKit, SiteKit
from fedprompt.server.deployment import provisioning, submission

_SITE_DATA_KEYS = [f"data.{key}" for key in (*LOCAL_KEYS, "aliases")]


def provision(
    out: str | Path,
    *,
    hosts: Sequence[str] = (),
    port: int | None = None,
    sites: Iterable[str] = (),
    public_keys: Mapping[str, str | Path] | None = None,
    if_missing: bool = False,
) -> list[str]:
    """Makes the kits that `out` lacks, and returns their names.

    `public_keys` adds sites that made their own key, each with the file of its public half.
    With `if_missing`, a site that was revoked stays so.
    """
    own = {name: Path(file) for name, file in (public_keys or {}).items()}
    return provisioning.provision(Path(out), hosts, port, dict.fromkeys(sites) | own, if_missing)


def keygen(out: str | Path) -> Path:
    """Writes a site's private key to `out`, and returns the file of its public half."""
    return provisioning.keygen(Path(out))


def revoke(site: str, *, kit: str | Path) -> None:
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
    from fedprompt.client.deployment.state import SiteState
    from fedprompt.client.gate.policy import read_policy

    values = given_values(None, settings or {})
    for key in values:
        if not key.startswith("compute.") and key not in _SITE_DATA_KEYS:
            raise InputError(
                f"{key} is the study's to set. A site sets only compute.* keys, and "
                f"{', '.join(_SITE_DATA_KEYS)}."
            )
    own = resolve(values | given_values(None, {"data.path": data}))
    service.serve(
        SiteKit.read(Path(kit)),
        own.data,
        SiteState(Path(state).resolve()),
        [backbone_name(name) for name in backbones],
        own.compute,
        None if policy is None else read_policy(policy),
        observer or Observer(),
        stop or threading.Event(),
    )


def submit(
    study: str | Path | None = None,
    *,
    kit: str | Path,
    settings: Mapping[str, Any] | None = None,
    wait: bool = False,
    observer: Observer | None = None,
) -> Run:
    """Starts or resumes a study on the running coordinator, from the same machine."""
    server, observer = ServerKit.read(Path(kit)), observer or Observer()
    values = given_values(None if study is None else Path(study), settings or {})
    folder = submission.submit(server, values, observer)
    if wait:
        submission.follow(server, folder, observer)
    return Run(folder.path)


def status(*, kit: str | Path) -> dict[str, Any]:
    """Whether the coordinator is `running`, its `sites`, and its `studies`."""
    return submission.status(ServerKit.read(Path(kit)))


def site_status(state: str | Path) -> dict[str, Any]:
    """Whether the site with this state folder is `running`, has `joined`, and its `epsilon`.

    It has joined only after a recent `last_contact`. Otherwise `problem` says why not.
    """
    from fedprompt.client.deployment.state import SiteState

    return SiteState(Path(state)).status()


def stop(study: str | None = None, *, kit: str | Path) -> str:
    """Stops a study, by default the one under way, and returns its name."""
    return submission.stop(ServerKit.read(Path(kit)), study)
