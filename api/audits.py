"""Verifying and mending a site's records."""

from pathlib import Path

from fedprompt.client.deployment.state import SiteState
from fedprompt.client.gate.audit import Audit, audit
from fedprompt.client.gate.repair import Records
from fedprompt.common.errors import InputError
from fedprompt.common.observer import Observer
from fedprompt.server.run_folder import timestamp

__all__ = ["Audit", "audit", "repair", "write_audit"]


def write_audit(state: str | Path, out: str | Path, *, expect: str | None = None) -> Audit:
    """As `audit`, and writes what has left as a page to file."""
    from fedprompt.server.report.page import environment
    from fedprompt.server.report.writing import write_page

    found, site = audit(state, expect=expect), SiteState(Path(state))
    name = site.name() if site.exists() else site.path.resolve().name
    page = (
        environment().get_template("audit.html").render(site=name, audit=found, written=timestamp())
    )
    write_page(Path(out), lambda: page.encode(errors="backslashreplace"))
    return found


def repair(state: str | Path) -> list[str]:
    """Lets a stopped site go on whose audit log or ledger is damaged. Returns what was done.

    Damaged files are kept. The ledger gets the charges that the log still shows.
    """
    site = SiteState(Path(state).resolve())
    if not site.exists():
        raise InputError(f"{state} is not a site's state folder: it has no site.json.")
    with site.locked():
        records = Records(site.path, site.policy(None), Observer())
        records.mend(at_a_loss=True)
    return records.repairs
