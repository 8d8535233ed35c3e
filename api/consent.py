"""Deciding on studies at a site."""

import getpass
from pathlib import Path

from fedprompt.client.deployment.state import SiteState
from fedprompt.client.gate.approval import Consent, Proposal
from fedprompt.client.gate.audit_log import AuditLog

__all__ = ["Proposal", "approve", "decline", "proposals"]


def proposals(state: str | Path) -> list[Proposal]:
    """The studies that the site has held for a decision, the oldest first."""
    return _consent(Path(state)).proposals()


def approve(state: str | Path, code: str, *, by: str | None = None) -> Proposal:
    return _consent(Path(state)).decide(code, "approved", by or _user())


def decline(state: str | Path, code: str, *, by: str | None = None) -> Proposal:
    """Also withdraws an approval. A reply that the site is working on then stays there."""
    return _consent(Path(state)).decide(code, "declined", by or _user())


def _consent(folder: Path) -> Consent:
    if not AuditLog(folder).exists():  # A simulated site has only that.
        SiteState(folder).name()
    return Consent(folder)


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "unnamed"
