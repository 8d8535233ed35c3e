"""The commands that a hospital runs at its site."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from fedprompt.cli import api
from fedprompt.cli.display import echo, print_json, privacy_unit_line
from fedprompt.cli.options import JsonOption, parse_settings
from fedprompt.cli.progress import as_a_service

StateArgument = Annotated[Path, typer.Argument(help="The site's state folder.")]
CodeArgument = Annotated[str, typer.Argument(help="The study's code, from `fedprompt studies`.")]
ByOption = Annotated[str | None, typer.Option(help="Who decides (default: the system's user).")]

_UNCOVERED = re.compile("exact (trained|sums)")


def keygen(
    out: Annotated[Path, typer.Option(help="The private key's file.")] = Path("site.key"),
) -> None:
    """Make a site's own key, so that the coordinator never sees the private half."""
    public = api.keygen(out)
    echo(f"Send {public} to the coordinator. Put {out} into your kit as site.key.")


def site(
    kit: Annotated[Path, typer.Argument(help="This site's kit.")],
    data: Annotated[Path, typer.Option(help="This site's images. They are only ever read.")],
    state: Annotated[Path, typer.Option(help="Where personal prompts, the cache and logs go.")],
    backbone: Annotated[
        list[str] | None, typer.Option(help="Install this backbone before joining. Repeats.")
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(help="`default`, `strict` or a file. It replaces STATE/policy.toml."),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A compute.* key, or a local data.* key."),
    ] = None,
    linger: Annotated[
        bool,
        typer.Option(
            "--linger",
            help="Under a restart policy: after an error, idle for 5 minutes before exiting, "
            "and for good once revoked.",
        ),
    ] = False,
) -> None:
    """Run a hospital's site."""
    settings = parse_settings(assignments)
    with as_a_service(linger) as log:
        api.serve_site(
            kit,
            data=data,
            state=state,
            backbones=backbone or [],
            policy=policy,
            settings=settings,
            observer=log,
        )


def studies(
    state: StateArgument,
    every: Annotated[bool, typer.Option("--all", help="Describe decided ones too.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show the studies that a site has been asked to approve, and what each would send."""
    found = api.proposals(state)
    if as_json:
        print_json(found)
        return
    lines = [] if found else ["No study has asked for a decision."]
    for each in found:
        lines.append(f"{each.name}: {each.verdict}. Code {each.code}, asked {each.asked[:19]} UTC")
        for title, texts in each.description.items() if every or each.verdict == "waiting" else ():
            lines += [f"  {title}", *(f"    {text}" for text in texts)]
        if each.verdict == "waiting":
            lines += [f"  fedprompt {verb} {state} {each.code}" for verb in ("approve", "decline")]
    echo(*lines)


def approve(state: StateArgument, code: CodeArgument, by: ByOption = None) -> None:
    """Let a study run at this site. The site need not be restarted."""
    echo(f"Approved {api.approve(state, code, by=by).name}.")


def decline(state: StateArgument, code: CodeArgument, by: ByOption = None) -> None:
    """Refuse a study, or withdraw from one that is under way."""
    echo(f"Declined {api.decline(state, code, by=by).name}. It gets nothing more.")


def audit(
    state: StateArgument,
    expect: Annotated[
        str | None,
        typer.Option(help="The last hash of an earlier audit, which must still be there."),
    ] = None,
    as_json: JsonOption = False,
    out: Annotated[
        Path | None, typer.Option(help="Also write a page to file, as FILE.html.")
    ] = None,
) -> None:
    """Verify a site's audit log, and sum up what has left. Exits with 1 unless it is intact."""
    found = api.write_audit(state, out, expect=expect) if out else api.audit(state, expect=expect)
    if as_json:
        print_json(found)
    else:
        echo(*_audit_lines(found))


def repair(state: StateArgument) -> None:
    """Let a stopped site go on whose audit log or privacy ledger is damaged. Nothing is deleted."""
    echo(*api.repair(state) or ["Nothing is damaged."])


def _audit_lines(found: "api.Audit") -> Iterator[str]:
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
            rules = (f"{count} by the rule {rule}" for rule, count in study.declined.items())
            yield f"  declined: {', '.join(rules)}"
        if study.epsilon:
            spent = f"epsilon {bound(study.epsilon)} at delta {study.delta:g}"
            yield f"  {spent}, for one {study.privacy_unit}"
    if found.epsilon is not None:
        total = bound(found.epsilon)
        yield f"All private studies together: epsilon {total} at delta {found.delta:g}"
        yield privacy_unit_line(found.privacy_unit)
        if exact := [s.name for s in found.studies if any(map(_UNCOVERED.search, s.contents))]:
            yield f"That does not cover what was trained without privacy: {', '.join(exact)}"
