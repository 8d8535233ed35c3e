"""A site's decisions on studies, its audit log, and the repair of its records."""

import getpass
from pathlib import Path
from typing import Any

from fedprompt.client.deployment.state import SiteState
from fedprompt.client.gate.approval import Approvals, Proposal
from fedprompt.client.gate.audit import Audit, audit
from fedprompt.client.gate.audit_log import AuditLog
from fedprompt.client.gate.repair import Records
from fedprompt.client.own_scores import read_own_scores
from fedprompt.common.errors import InputError
from fedprompt.common.observer import Observer

_LONGEST_NAME = 100


def proposals(state: str | Path) -> list[Proposal]:
    """The studies that the site has held for a decision, the oldest first."""
    return _consent(Path(state)).proposals()


def approve(state: str | Path, code: str, *, by: str | None = None) -> Proposal:
    """Lets the study with this code run at the site. `by` is by default the system's user."""
    return _consent(Path(state)).decide(code, "approved", _decider(by))


def decline(state: str | Path, code: str, *, by: str | None = None) -> Proposal:
    """Also withdraws an approval. A reply that the site is working on then stays there."""
    return _consent(Path(state)).decide(code, "declined", _decider(by))


def _consent(folder: Path) -> Approvals:
    if not AuditLog(folder).exists():  # A simulated site has only that.
        SiteState(folder).name()
    return Approvals(folder)


def _decider(typed: str | None) -> str:
    name = " ".join((system_user() if typed is None else typed).split())
    if not (0 < len(name) <= _LONGEST_NAME and name.isprintable()):
        raise InputError(f"Give your name for the record, in at most {_LONGEST_NAME} characters.")
    return name


def system_user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "unnamed"


def write_audit(state: str | Path, out: str | Path, *, expect: str | None = None) -> Audit:
    """As `audit`, and also writes what has left the site to `out`, a web page for the files."""
    from fedprompt.server.report.page import fill
    from fedprompt.server.report.writing import write_page

    found, site = audit(state, expect=expect), SiteState(Path(state))
    name = site.name() if site.exists() else site.path.resolve().name
    write_page(Path(out), lambda: fill("audit.html", site=name, audit=found))
    return found


def site_scores(state: str | Path) -> list[dict[str, Any]]:
    """The site's exact test scores of each study, the latest first. They never leave it."""
    SiteState(Path(state)).name()
    return read_own_scores(Path(state))


def repair(state: str | Path) -> list[str]:
    """Lets a stopped site go on whose audit log or ledger is damaged. Returns what was done.

    Damaged files are kept. The ledger gets the charges that the log still shows.
    """
    site = SiteState(Path(state).resolve())
    if not site.exists():
        raise InputError(f"{state} is not a site's state folder: it has no site.json.")
    with site.locked():
        records = Records(site.path, site.policy(None), Observer())
        records.repair(at_a_loss=True)
    return records.repairs
