"""The commands that a hospital runs at its site."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated

import typer

from fedprompt.cli import api
from fedprompt.cli.display import echo, print_json, privacy_unit_line
from fedprompt.cli.options import JsonOption, parse_settings, set_option
from fedprompt.cli.progress import as_a_service
from fedprompt.common.errors import counted
from fedprompt.common.glossary import explain_content, explain_terms

StateArgument = Annotated[Path, typer.Argument(help="The site's state folder.")]
CodeArgument = Annotated[str, typer.Argument(help="The study's code, from `fedprompt studies`.")]
ByOption = Annotated[
    str | None, typer.Option(help="Your name, for the audit log (default: your login name).")
]

_UNCOVERED = re.compile("exact (trained|sums)")


def keygen(
    out: Annotated[Path, typer.Option(help="The file to write the private key to.")] = Path(
        "site.key"
    ),
) -> None:
    """Make a site's own key pair.

    Send the public key to the coordinator, and put the private key into your kit. The coordinator
    then never sees the private key. A lead can make their own key pair in the same way.
    """
    public = api.keygen(out)
    echo(f"Send {public} to the coordinator. Put {out} into your kit as site.key.")


def site(
    kit: Annotated[
        Path,
        typer.Argument(help="This site's kit, the folder of credentials from the coordinator."),
    ],
    data: Annotated[
        Path,
        typer.Option(
            help="This site's labelled images, such as a folder with a subfolder for each class, "
            "or a label table. They are never changed."
        ),
    ],
    state: Annotated[
        Path,
        typer.Option(
            help="The site's state folder, where it keeps its policy, models, cache and logs."
        ),
    ],
    backbone: Annotated[
        list[str] | None,
        typer.Option(help="Install this backbone before connecting. Can be repeated."),
    ] = None,
    policy: Annotated[
        str | None,
        typer.Option(
            help="The rules on what may leave the site: a TOML file, `default` or `strict`. It "
            "replaces the policy that is stored in the state folder."
        ),
    ] = None,
    assignments: Annotated[
        list[str] | None,
        set_option(
            "Change a setting of this machine or of its files, such as compute.device=cpu or "
            "data.label_column=diagnosis."
        ),
    ] = None,
    linger: Annotated[
        bool,
        typer.Option(
            "--linger",
            help="Keep Docker or systemd from restarting the site in a tight loop. After an error "
            "it waits 5 minutes before it exits. If it was revoked, it waits until it is "
            "stopped.",
        ),
    ] = False,
) -> None:
    """Run a hospital's site.

    It connects to the coordinator, and takes part in the studies that its policy allows. It keeps
    running until you stop it.
    """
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
    every: Annotated[
        bool, typer.Option("--all", help="Also describe the studies that are already decided.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """List the studies that a site has been asked to approve.

    It gives each study's code. For a study that is waiting, it says what would leave the site.
    """
    found = api.proposals(state)
    if as_json:
        print_json(found)
        return
    lines = [] if found else ["No study has asked for a decision."]
    described: list[str] = []
    for each in found:
        lines.append(f"{each.name}: {each.verdict}. Code {each.code}, asked {each.asked[:19]} UTC")
        for title, texts in each.description.items() if every or each.verdict == "waiting" else ():
            lines += [f"  {title}", *(f"    {text}" for text in texts)]
            described += texts
        if each.verdict == "waiting":
            lines += [f"  fedprompt {verb} {state} {each.code}" for verb in ("approve", "decline")]
    echo(*lines, *_meanings("What these words mean", explain_terms(described)))


def _meanings(title: str, meanings: Mapping[str, str]) -> list[str]:
    lines = [f"  {term}: {meaning}" for term, meaning in meanings.items()]
    return ["", title, *lines] if lines else []


def approve(state: StateArgument, code: CodeArgument, by: ByOption = None) -> None:
    """Let a study run at this site.

    The site need not be restarted.
    """
    echo(f"Approved {api.approve(state, code, by=by).name}.")


def decline(state: StateArgument, code: CodeArgument, by: ByOption = None) -> None:
    """Refuse a study, or withdraw an earlier approval.

    This also works while the study is under way. What has already left cannot be called back.
    """
    echo(f"Declined {api.decline(state, code, by=by).name}. It gets nothing more.")


def audit(
    state: StateArgument,
    expect: Annotated[
        str | None,
        typer.Option(
            help="The last hash that an earlier audit printed. The audit fails if the log no "
            "longer holds it."
        ),
    ] = None,
    as_json: JsonOption = False,
    out: Annotated[
        Path | None, typer.Option(help="Also write the result to this HTML file, to print or keep.")
    ] = None,
) -> None:
    """Verify a site's audit log, and sum up what has left the site.

    The exit code is 1 if the log is not intact.
    """
    found = api.write_audit(state, out, expect=expect) if out else api.audit(state, expect=expect)
    if as_json:
        print_json(found)
    else:
        lines = list(_audit_lines(found))
        sent = {what: explain_content(what) for each in found.studies for what in each.contents}
        lines += _meanings("What each of these is", sent)
        echo(*lines, *_meanings("What these words mean", explain_terms(lines)))


def repair(state: StateArgument) -> None:
    """Repair a site's damaged audit log or privacy ledger.

    The privacy ledger records how much of its privacy budget the site has spent. Stop the site
    before the repair. Afterwards it can start again. The damaged files are kept.
    """
    echo(*api.repair(state) or ["Nothing is damaged."])


def _audit_lines(found: "api.Audit") -> Iterator[str]:
    from fedprompt.server.report.formatting import bound

    state = f"intact only since {found.whole_since}" if found.whole_since else "intact"
    yield f"The audit log is {state}: {found.lines} lines, last hash {found.last_hash}"
    yield from (f"Repair at {repair}" for repair in found.repairs)
    yield from (f"Decision at {decision}" for decision in found.decisions)
    for study in found.studies:
        yield f"{study.name}, {study.first[:19]} to {study.last[:19]} UTC"
        messages = counted(study.messages.total(), "message")
        yield f"  sent {messages}, whose lists held {counted(study.tensor_values, 'number')}"
        yield from (
            f"  {what}: in {counted(count, 'message')}" for what, count in study.contents.items()
        )
        if study.declined:
            rules = (
                f"{counted(count, 'request')} by the rule {rule}"
                for rule, count in study.declined.items()
            )
            yield f"  declined: {', '.join(rules)}"
        if study.epsilon:
            spent = f"epsilon {bound(study.epsilon)} at delta {study.delta:g}"
            yield f"  {spent}, for one {study.privacy_unit}"
    if found.epsilon is not None:
        total = bound(found.epsilon)
        yield f"All private studies together: epsilon {total} at delta {found.delta:g}"
        yield privacy_unit_line(found.privacy_unit)
        if exact := [s.name for s in found.studies if any(map(_UNCOVERED.search, s.contents))]:
            yield f"That does not cover the studies that added no noise: {', '.join(exact)}"
