"""`audit` and `repair`."""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedprompt.cli.display import printable

if TYPE_CHECKING:
    from fedprompt.api import Audit

_UNCOVERED = re.compile("exact (trained|sums)")


def audit(
    state: Annotated[Path, typer.Argument(help="The site's state folder.")],
    expect: Annotated[
        str | None,
        typer.Option(help="The last hash of an earlier audit, which must still be there."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="Also write a page to file, as FILE.html.")
    ] = None,
) -> None:
    """Verify a site's audit log, and sum up what has left. Exits with 1 unless it is intact."""
    from fedprompt.api import audits

    found = (
        audits.write_audit(state, out, expect=expect) if out else audits.audit(state, expect=expect)
    )
    if as_json:
        print(json.dumps(found, indent=1, default=vars))
    else:
        print("\n".join(map(printable, _lines(found))))


def repair(state: Annotated[Path, typer.Argument(help="The site's state folder.")]) -> None:
    """Let a stopped site go on whose audit log or privacy ledger is damaged. Nothing is deleted."""
    from fedprompt.api import audits

    print("\n".join(map(printable, audits.repair(state) or ["Nothing is damaged."])))


def _lines(found: "Audit") -> Iterator[str]:
    from fedprompt.server.report.formatting import bound

    state = f"intact only since {found.whole_since}" if found.whole_since else "intact"
    yield f"The audit log is {state}: {found.lines} lines, last hash {found.last_hash}"
    yield from (f"Repair at {repair}" for repair in found.repairs)
    yield from (f"Decision at {decision}" for decision in found.decisions)
    for study in found.studies:
        yield f"{study.name}, {study.first[:19]} to {study.last[:19]} UTC"
        yield f"  sent {study.messages.total()} messages, {study.tensor_values:,} tensor values"
        yield from (f"  {what}: in {count}" for what, count in study.contents.items())
        if study.declined:
            yield f"  declined: {_counted(study.declined)}"
        if study.epsilon:
            yield f"  epsilon {bound(study.epsilon)} at delta {study.delta:g}"
    if found.epsilon is not None:
        total = bound(found.epsilon)
        yield f"All private studies together: epsilon {total} at delta {found.delta:g}"
        if exact := [s.name for s in found.studies if any(map(_UNCOVERED.search, s.contents))]:
            yield f"That does not cover what was trained without privacy: {', '.join(exact)}"


def _counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count} by the rule {rule}" for rule, count in counts.items())
