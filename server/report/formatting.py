"""Numbers and codes, as the report says them."""

import math
import re

from fedprompt.common.methods import registry
from fedprompt.common.settings.study import Study
from fedprompt.strategies.screening import DECLINED

MISSING = "\N{EN DASH}"
_REASONS = {
    f"{DECLINED}not_installed": "declined, since the method is not installed there",
    f"{DECLINED}awaiting_approval": "waits for someone there to approve or decline",
    f"{DECLINED}approval": "declined, by the decision of someone there",
    f"{DECLINED}overlap": "needs a decision there, since it overlaps with an earlier study",
    "no-reply": "did not answer in time",
    "not-connected": "was not connected",
    "not-finite": "its training diverged",
    "no-samples": "had no training images",
    "stale": "answered for another round",
    "malformed": "sent an invalid reply",
    "wrong-shape": "sent prompts of the wrong size",
    "wrong-backbone": "has another backbone",
    "wrong-classes": "has other classes",
    "wrong-protocol": "runs another release",
    "backbone-unavailable": "lacks the backbone",
    "data-unreadable": "could not read its images",
    "state-unavailable": "could not read its saved state",
    "out-of-memory": "ran out of memory",
}


def reason(code: str) -> str:
    """Why a site was left out, as words that follow its name."""
    if code.startswith(DECLINED) and code not in _REASONS:
        return f"declined under its rule {code.removeprefix(DECLINED)}"
    return _REASONS.get(code, f"failed with {code}")


def prompt_mode(study: Study, pattern: str = ", prompt mode {}") -> str:
    """The study's prompt mode in `pattern`, or nothing if its method has no visual prompts."""
    has_one = registry.has_prompt_mode(study.method)
    return pattern.format(study.backbone.prompt_mode) if has_one else ""


def percent(value: float | None, digits: int = 1) -> str:
    return MISSING if value is None else f"{value:.{digits}%}"


def number(value: float | None, digits: int = 0) -> str:
    return MISSING if value is None else f"{value:,.{digits}f}"


def bound(value: float | None) -> str:
    """Rounded up: a privacy loss must never read smaller than it is."""
    return MISSING if value is None else number(math.ceil(round(value * 100, 9)) / 100, 2)


def duration(seconds: float) -> str:
    for unit, scale in (("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * scale:
            return f"{seconds / scale:.1f} {unit}"
    return f"{seconds:.1f} seconds"


def natural_sort_key(name: str) -> list[str | int]:
    """A sort key that puts site-2 before site-10."""
    parts = re.split(r"([0-9]+)", name.casefold())
    return [int(part) if index % 2 else part for index, part in enumerate(parts)]
