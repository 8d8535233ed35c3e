"""The commands that set up a federation, and steer its studies at the coordinator."""

import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from fedprompt.cli import api
from fedprompt.cli.display import (
    console,
    echo,
    number_table,
    print_json,
    print_summary,
    printable,
    privacy_unit_line,
)
from fedprompt.cli.options import (
    JsonOption,
    KitOption,
    LeadKitOption,
    ModelOption,
    SetOption,
    StudyArgument,
    flag_settings,
    parse_settings,
)
from fedprompt.cli.progress import LiveProgress, as_a_service
from fedprompt.common.errors import InputError

_SITES_A_TABLE = 3


def provision(
    out: Annotated[Path, typer.Option(help="The folder of the kits.")],
    host: Annotated[
        list[str] | None,
        typer.Option(help="The coordinator's name or address. Repeats; sites use the first."),
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="The coordinator's port (default: 9092).")
    ] = None,
    site: Annotated[
        list[str] | None,
        typer.Option(help="NAME, or NAME=FILE.pub for a site that made its own key. Repeats."),
    ] = None,
    lead: Annotated[
        list[str] | None,
        typer.Option(help="The same for a lead, who can then run studies from elsewhere. Repeats."),
    ] = None,
    if_missing: Annotated[
        bool, typer.Option("--if-missing", help="For scripts: skip existing and revoked kits.")
    ] = False,
) -> None:
    """Make a kit for the coordinator and for each site and lead, or add some to a federation."""
    pairs = [entry.partition("=") for entry in (*(site or ()), *(lead or ()))]
    names = [name.strip() for name, _, _ in pairs]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"The name {twice[0]!r} is given twice.")
    own = {name.strip(): file for name, equals, file in pairs if equals}
    sites, leads = names[: len(site or ())], names[len(site or ()) :]
    made = api.provision(
        out,
        hosts=host or [],
        port=port,
        sites=sites,
        leads=leads,
        public_keys=own,
        if_missing=if_missing,
    )
    if not made and not if_missing:
        raise InputError(f"These kits exist already in {out}, and a kit is never overwritten.")
    for name in made:
        lacking = (
            " (the lead adds their key, as lead.key)"
            if name in leads
            else " (the site adds its key)"
        )
        echo(f"Made {out / name}{lacking * (name in own)}")


def revoke(
    site: Annotated[str, typer.Argument(help="The site's or lead's name.")], kit: KitOption
) -> None:
    """Shut a site or a lead out for good. A running coordinator drops it within seconds."""
    api.revoke(site, kit=kit)
    echo(f"{site} is revoked.")


def renew(
    kit: KitOption,
    host: Annotated[list[str] | None, typer.Option(help="A further name or address.")] = None,
) -> None:
    """Issue a new certificate to the coordinator. The sites' kits stay valid."""
    api.renew(kit=kit, hosts=host or [])
    print("The certificate is renewed. Restart the coordinator to use it.")


def server(
    kit: Annotated[Path, typer.Argument(help="The coordinator's kit, KITS/server.")],
    runs: Annotated[Path, typer.Option(help="Where the run folders and the server's state go.")],
    listen: Annotated[
        str | None, typer.Option(help="The address to listen on (default: every interface).")
    ] = None,
    metrics_port: Annotated[
        int | None, typer.Option(help="For Prometheus (default: 9192). 0 serves no metrics.")
    ] = None,
    metrics_listen: Annotated[
        str | None, typer.Option(help="The address for the metrics (default: 127.0.0.1).")
    ] = None,
) -> None:
    """Run the coordinator."""
    with as_a_service() as log:
        api.serve_coordinator(
            kit,
            runs=runs,
            listen=listen,
            metrics_port=metrics_port,
            metrics_listen=metrics_listen,
            observer=log,
        )


def submit(
    context: typer.Context,
    kit: LeadKitOption,
    study: Annotated[Path | None, typer.Argument(help="The study file.")] = None,
    model: ModelOption = None,
    wait: Annotated[bool, typer.Option("--wait", help="Show the rounds until it ends.")] = False,
    assignments: SetOption = None,
) -> None:
    """Start or resume a study."""
    settings = flag_settings(context) | parse_settings(assignments)
    with LiveProgress("The study goes on. `fedprompt stop` ends it.") as progress:
        run = api.submit(study, kit=kit, settings=settings, wait=wait, observer=progress)
    summary, name = run.summary, run.study.name
    folder = run.path if isinstance(run, api.Run) else None
    if summary and summary["rounds_completed"] == run.study.rounds:
        print_summary(summary, folder)
    else:
        echo(f"Submitted {name}." + (f" Its run folder is {folder}" if folder else ""))
    if folder is None:
        command = shlex.join(["fedprompt", "download", name, "--kit", str(kit), "--out", name])
        echo(f"To get its report and model: {command}")


def survey(
    kit: LeadKitOption,
    study: StudyArgument = None,
    assignments: SetOption = None,
    as_json: JsonOption = False,
    out: Annotated[
        Path | None, typer.Option(help="Also write a page with a picture, as FILE.html.")
    ] = None,
) -> None:
    """Ask the sites what they hold, and flag one that differs. A study gives the classes."""
    from fedprompt.server.report.survey import survey_remarks, survey_rows, survey_verdict

    with LiveProgress() as progress:
        progress.working("asking the sites")
        found = api.survey(study, kit=kit, settings=parse_settings(assignments))
    page = out and api.write_survey(found, out)
    if as_json:
        print_json(found)
        return
    rows = survey_rows(found)
    for start in range(0, len(rows), _SITES_A_TABLE):
        sites = list(rows)[start : start + _SITES_A_TABLE]
        table = number_table("", *map(printable, sites))
        for title in rows[sites[0]]:
            table.add_row(title.lower(), *(rows[site][title] for site in sites))
        console().print(table)
    flags = [
        f"Flag: {site}. {text}" for site, own in found["sites"].items() for text in own["flags"]
    ]
    echo(*survey_remarks(found), *(flags or [survey_verdict(found)]))
    echo(f"The picture is in {page}" if page else "For a picture, add --out survey.html")


def download(
    name: Annotated[str, typer.Argument(help="The study's name.")],
    kit: LeadKitOption,
    out: Annotated[
        Path, typer.Option(help="A new folder, or an earlier copy to bring up to date.")
    ],
) -> None:
    """Copy a study's run folder, with its report and model, from the coordinator."""
    run = api.download(name, kit=kit, out=out)
    state = (
        "" if run.summary else f" It has finished {len(run.rounds)} of {run.study.rounds} rounds."
    )
    echo(f"Copied {name} to {run.path}.{state}")


def status(
    kit: Annotated[Path | None, typer.Option(help="The coordinator's or a lead's kit.")] = None,
    state: Annotated[Path | None, typer.Option(help="Or, at a site, its state folder.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the sites and the studies. Exits with 1 unless the service is up."""
    if kit and not state:
        found = api.status(kit=kit)
        is_up, lines = found["running"], list(_coordinator_lines(found))
    elif state and not kit:
        found = api.site_status(state)
        doing = "has joined" if found["joined"] else "is running, but has not joined"
        doing = doing if found["running"] else "is not running, or only lingers"
        is_up, lines = found["joined"] and not found["fault"], [f"{found['site']} {doing}."]
        if found["fault"]:
            lines.append(found["fault"])
        if found["problem"]:
            since = f" since {found['problem_since']}" if found["problem_since"] else ""
            lines.append(f"Out of touch{since}: {found['problem']}")
        if found["doing"]:
            lines.append(f"It is busy: {found['doing']}.")
        if waiting := found["awaiting_approval"]:
            lines.append(f"To decide on {', '.join(waiting)}: fedprompt studies {state}")
        if found["epsilon"] is not None:
            lines.append(f"Its private studies have spent epsilon {found['epsilon']:.3g} in all.")
            lines.append(privacy_unit_line(found["privacy_unit"]))
    else:
        raise InputError(
            "Give --kit with the coordinator's or a lead's kit, or --state DIR at a site."
        )
    if as_json:
        print_json(found)
    else:
        echo(*lines)
    raise typer.Exit(0 if is_up else 1)


def stop(
    kit: LeadKitOption,
    study: Annotated[str | None, typer.Argument(help="By default, the one under way.")] = None,
) -> None:
    """Stop a study. Submitting it again goes on from its last finished round."""
    echo(f"Stopped {api.stop(study, kit=kit)}.")


def _coordinator_lines(found: dict[str, Any]) -> Iterator[str]:
    yield f"The coordinator is {'running' if found['running'] else 'not running'}."
    for state in ("online", "offline"):
        if sites := [site for site, its_state in found["sites"].items() if its_state == state]:
            yield f"Sites {state}: {', '.join(sites)}"
    for name, study in found["studies"].items():
        done = f"{study['rounds_completed']} of {study['rounds']} rounds done"
        yield f"{name}: {study['state']}, {done}"
        if late := study.get("waiting_for"):
            until = f" until {study['deadline']}" if study["deadline"] else ""
            yield f"  {study['task']}: waiting for {', '.join(late)}{until}"
        if study["epsilon"] is not None:
            yield f"  epsilon: {study['epsilon']:.3g} of {study['epsilon_budget']:g} spent"
        if study["clipped_updates"]:
            yield f"  updates clipped: {study['clipped_updates']}"
        for declining, rule in study["declined"].items():
            yield f"  declined by {declining} (rule {rule})"
        for left_out, reason in study["left_out"].items():
            if left_out not in study["declined"]:
                yield f"  left out of the last round: {left_out} ({reason})"
        for text in [*study.get("notes", [])[-5:], *filter(None, [study.get("error")])]:
            yield f"  {text}"
        if study["submitted_by"]:
            yield f"  submitted by {study['submitted_by']}"


def monitor(
    runs: Annotated[Path, typer.Argument(help="A folder of run folders, or one run folder.")],
    port: Annotated[int | None, typer.Option(help="The port (default: 9192).")] = None,
    listen: Annotated[
        str | None, typer.Option(help="The address to listen on (default: 127.0.0.1).")
    ] = None,
) -> None:
    """Serve Prometheus metrics for the runs under a folder."""
    with as_a_service() as log:
        api.monitor(runs, port=port, listen=listen, observer=log)
