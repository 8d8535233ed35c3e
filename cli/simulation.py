"""The commands that simulate studies on one machine, and `report`."""

import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedprompt.cli import api
from fedprompt.cli.display import (
    console,
    echo,
    number_table,
    percent,
    print_summary,
    printable,
)
from fedprompt.cli.options import (
    BackboneOption,
    ClientsOption,
    DataOption,
    ModelOption,
    RayAddressOption,
    RoundsOption,
    SeedOption,
    SetOption,
    StudyArgument,
    WorkersOption,
    flag_settings,
    parse_settings,
    set_option,
)
from fedprompt.cli.progress import LiveProgress
from fedprompt.cli.stopping import stopping_cleanly
from fedprompt.common.methods import registry

if TYPE_CHECKING:
    from fedprompt.simulation.probe import SiteAlone

_INSTALLED = ", ".join(registry.installed())
MethodOption = Annotated[
    str | None,
    typer.Option(help=f"The method to run (default: {registry.DEFAULT_METHOD}): {_INSTALLED}."),
]
_METHODS = (
    f"The methods to compare, joined by commas (default: all): {_INSTALLED}. To run one method "
    "with different settings, add a label to its name, as in capt,capt-fast."
)
_SET = (
    "Change one setting for all methods, such as rounds=10. With a method's name in front, as in "
    "capt-fast:rounds=5, it is for that one alone."
)


def simulate(
    context: typer.Context,
    out: Annotated[
        Path,
        typer.Option(
            help="The folder for the results. It must be new or empty, unless you resume."
        ),
    ],
    study: StudyArgument = None,
    method: MethodOption = None,
    data: DataOption = None,
    backbone: BackboneOption = None,
    clients: ClientsOption = None,
    rounds: RoundsOption = None,
    seed: SeedOption = None,
    workers: WorkersOption = None,
    ray_address: RayAddressOption = None,
    model: ModelOption = None,
    assignments: SetOption = None,
    resume: Annotated[
        bool, typer.Option("--resume", help="Go on from the last finished round in --out.")
    ] = False,
) -> None:
    """Run a study with simulated sites.

    It divides one data set among the sites, trains, and writes the model and a report to --out. The
    sites run on Flower's simulation engine, which uses Ray.
    """
    settings = flag_settings(context) | parse_settings(assignments)
    with stopping_cleanly(lambda: _how_to_resume([out])), LiveProgress() as progress:
        run = api.simulate(study, out=out, settings=settings, resume=resume, observer=progress)
    print_summary(run.summary, run.path)


def demo(
    context: typer.Context,
    method: MethodOption = None,
    out: Annotated[
        Path | None, typer.Option(help="The folder for the results (default: runs/demo-METHOD).")
    ] = None,
    assignments: SetOption = None,
) -> None:
    """Run a small simulated study on a bundled sample of Fashion-MNIST.

    Fashion-MNIST is a public set of small pictures of clothes.
    """
    settings = flag_settings(context) | parse_settings(assignments)
    earlier = set(Path("runs").glob("demo-*"))

    def advice() -> str:
        return _how_to_resume([out] if out else sorted({*Path("runs").glob("demo-*")} - earlier))

    with stopping_cleanly(advice), LiveProgress() as progress:
        run = api.demo(out=out, settings=settings, observer=progress)
        from fedprompt.server.run_folder import RunFolder
        from fedprompt.simulation.probe import score_sites_alone

        found = score_sites_alone(RunFolder(run.path.resolve()), progress)
    print_summary(run.summary, run.path)
    _print_gains(found, run.summary or {})
    echo(f"Open the report: {run.path / 'report.html'}")
    print("Next, try it on your own images: fedprompt check FOLDER --sheet sheet.png")


def _how_to_resume(folders: Sequence[Path]) -> str:
    for folder in folders:
        if (folder / "run.json").exists():
            return f"To go on: fedprompt simulate --resume --out {shlex.quote(str(folder))}"
    return "The run had not begun. The same command starts it."


def _print_gains(found: "Sequence[SiteAlone]", summary: dict[str, Any]) -> None:
    table = number_table("site", "images", "alone", "global", "alone, own", "personal, own")
    for each in found:
        own = summary["sites"].get(each.site, {}).get("personal", {}).get("accuracy")
        scores = (each.on_all_sites, summary["accuracy"], each.on_its_own, own)
        table.add_row(each.site, str(each.train_images), *map(percent, scores))
    print("\nWhat the sites gained: accuracy on all sites' test images, and on each one's own.")
    print("Alone, a site fits a linear classifier to its images' features on the same backbone.")
    console().print(table)


def partition(
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="The folder in which each site's data folder is made.")],
    study: StudyArgument = None,
    data: DataOption = None,
    clients: ClientsOption = None,
    seed: SeedOption = None,
    assignments: Annotated[
        list[str] | None, set_option("Change one setting, such as partition.alpha=0.1.")
    ] = None,
    from_demo: Annotated[
        bool, typer.Option("--demo", help="Use the bundled sample of Fashion-MNIST as the data.")
    ] = False,
    if_missing: Annotated[
        bool, typer.Option("--if-missing", help="Skip the sites whose folder is not empty.")
    ] = False,
) -> None:
    """Split a data set into a folder for each site.

    The sites are those that `fedprompt simulate` would make. Use the folders to rehearse a real
    deployment.
    """
    settings = flag_settings(context) | parse_settings(assignments)
    for site in api.partition(
        study, out=out, settings=settings, demo=from_demo, if_missing=if_missing
    ):
        echo(f"Wrote {out / site}")


def compare(
    context: typer.Context,
    out: Annotated[
        Path,
        typer.Option(
            help="A new folder for the results, or that of an earlier comparison to continue."
        ),
    ],
    study: StudyArgument = None,
    methods: Annotated[str | None, typer.Option(help=_METHODS)] = None,
    seeds: Annotated[
        int | None, typer.Option(help="How many seeds to run each method with (default: 3).")
    ] = None,
    seed: Annotated[int | None, typer.Option(help="The first seed (default: 0).")] = None,
    data: DataOption = None,
    backbone: BackboneOption = None,
    clients: ClientsOption = None,
    rounds: RoundsOption = None,
    workers: WorkersOption = None,
    ray_address: RayAddressOption = None,
    assignments: Annotated[list[str] | None, set_option(_SET)] = None,
    validation: Annotated[
        bool | None,
        typer.Option(
            "--validation/--test",
            help="Show the validation scores while you tune, or the test scores. The comparison "
            "remembers your choice. A new one shows the test scores.",
        ),
    ] = None,
) -> None:
    """Compare several methods, each with several seeds.

    All methods get identical splits of the data. Their scores are printed, and written to --out as
    a table and a report.
    """
    settings = flag_settings(context)
    for assignment in assignments or []:
        name, colon, _ = assignment.partition("=")[0].rpartition(":")
        own = parse_settings([assignment.removeprefix(name + colon)])
        settings |= {name + colon + key: value for key, value in own.items()}
    with (
        stopping_cleanly(lambda: "The same command goes on from here."),
        LiveProgress() as progress,
    ):
        comparison = api.compare(
            study,
            out=out,
            methods=methods,
            seeds=seeds,
            settings=settings,
            validation=validation,
            observer=progress,
        )
    output = console()
    if not output.is_terminal:  # A log file has no edge at which to fold a cell.
        output.width = 200
    for table in comparison.tables:
        shown = number_table(*map(printable, table.columns), overflow="fold")
        for cells in table.rows:
            shown.add_row(*cells)
        output.print(table.title, shown, sep="\n")
    places = f"The tables are in {out / 'comparison.csv'} and {out / 'report.html'}"
    echo(*comparison.caption, places)


def report(
    run: Annotated[Path, typer.Argument(help="A run folder or a comparison, finished or not.")],
    out: Annotated[
        Path | None, typer.Option(help="The file to write (default: RUN/report.html).")
    ] = None,
) -> None:
    """Write the report of a run or a comparison.

    The report is one HTML file, which opens without a network.
    """
    from fedprompt.api.comparisons import is_comparison

    results = api.load_comparison(run) if is_comparison(run) else api.load_run(run)
    echo(f"Wrote {results.report(out)}")
    if not is_comparison(run) and not (run / "summary.json").exists():
        echo(f"{run} has no summary.json, so the report lacks the final test. Resume the study.")
