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
    set_option,
)
from fedprompt.cli.progress import LiveProgress, as_a_service
from fedprompt.common.errors import InputError

_SITES_A_TABLE = 3


def provision(
    out: Annotated[
        Path, typer.Option(help="The folder that gets the kits, or that has them already.")
    ],
    host: Annotated[
        list[str] | None,
        typer.Option(
            help="The coordinator's host name or IP address. Can be repeated. The sites connect to "
            "the first."
        ),
    ] = None,
    port: Annotated[
        int | None, typer.Option(help="The coordinator's port (default: 9092).")
    ] = None,
    site: Annotated[
        list[str] | None,
        typer.Option(
            help="A site's name. If the site made its own key with `fedprompt keygen`, give "
            "NAME=FILE.pub. Can be repeated."
        ),
    ] = None,
    lead: Annotated[
        list[str] | None,
        typer.Option(
            help="The name of a lead, a person who runs studies from another machine. It takes "
            "NAME=FILE.pub too. Can be repeated."
        ),
    ] = None,
    if_missing: Annotated[
        bool,
        typer.Option(
            "--if-missing",
            help="Skip the kits that exist or were revoked, without an error. This is for scripts "
            "that run at every start.",
        ),
    ] = False,
) -> None:
    """Make the credentials for a federation, or add sites to one.

    The coordinator, each site and each lead get a kit, which is a folder with their keys and
    certificates. A new federation needs --host and at least one --site.
    """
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
    """Remove a site or a lead from the federation for good.

    Its key stops working. A running coordinator disconnects it within seconds.
    """
    api.revoke(site, kit=kit)
    echo(f"{site} is revoked.")


def renew(
    kit: KitOption,
    host: Annotated[
        list[str] | None,
        typer.Option(help="Add this host name or IP address to the certificate. Can be repeated."),
    ] = None,
) -> None:
    """Issue a new TLS certificate to the coordinator.

    Restart the coordinator afterwards. The sites' kits stay valid.
    """
    api.renew(kit=kit, hosts=host or [])
    print("The certificate is renewed. Restart the coordinator to use it.")


def server(
    kit: Annotated[Path, typer.Argument(help="The coordinator's kit, such as kits/server.")],
    runs: Annotated[
        Path, typer.Option(help="The folder for the studies' results and the coordinator's state.")
    ],
    listen: Annotated[
        str | None,
        typer.Option(
            help="The address to listen on (default: every interface, unless the kit was made for "
            "localhost alone)."
        ),
    ] = None,
    metrics_port: Annotated[
        int | None,
        typer.Option(help="The port for Prometheus metrics (default: 9192). 0 turns them off."),
    ] = None,
    metrics_listen: Annotated[
        str | None, typer.Option(help="The address to serve the metrics on (default: 127.0.0.1).")
    ] = None,
) -> None:
    """Run the coordinator, the server that the sites connect to.

    It keeps running until you stop it. Start a study on it with `fedprompt submit`.
    """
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
    study: Annotated[
        Path | None, typer.Argument(help="A TOML file with the study's settings.")
    ] = None,
    model: ModelOption = None,
    wait: Annotated[
        bool, typer.Option("--wait", help="Wait until the study ends, and show each round.")
    ] = False,
    assignments: SetOption = None,
) -> None:
    """Start a study on the real sites, or resume it."""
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
    assignments: Annotated[
        list[str] | None, set_option("Change one setting, such as classes=melanoma,nevus.")
    ] = None,
    as_json: JsonOption = False,
    out: Annotated[
        Path | None, typer.Option(help="Also write the survey to this HTML file, with a picture.")
    ] = None,
) -> None:
    """Ask the sites what data they hold, before any training.

    Each site answers as far as its policy allows. A site that differs from the others is flagged.
    If you give a study file, the sites look for its classes.
    """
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
    state: Annotated[
        Path | None, typer.Option(help="A site's state folder, to show that site instead.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Show the state of the coordinator, or of one site.

    With --kit it lists the coordinator's sites and studies. With --state it says whether that site
    is connected. The exit code is 1 if the coordinator is not running, or if the site is not
    connected and able to answer.
    """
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
            "Give --kit to see the coordinator, or --state to see a site, but not both."
        )
    if as_json:
        print_json(found)
    else:
        echo(*lines)
    raise typer.Exit(0 if is_up else 1)


def stop(
    kit: LeadKitOption,
    name: Annotated[
        str | None, typer.Argument(help="The study's name (default: the one under way).")
    ] = None,
) -> None:
    """Stop a study that is under way.

    If you submit it again, it goes on from its last finished round.
    """
    echo(f"Stopped {api.stop(name, kit=kit)}.")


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
    """Serve Prometheus metrics for the runs in a folder."""
    with as_a_service() as log:
        api.monitor(runs, port=port, listen=listen, observer=log)
