"""Writes a comparison's CSV files and its report."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fedprompt.common.files.storage import write_atomically
from fedprompt.common.files.user_files import escape_csv_cell
from fedprompt.server.report import drawing
from fedprompt.server.report.page import fill
from fedprompt.simulation.comparison.scores import Difference, HeldOut, Row
from fedprompt.simulation.comparison.tables import caption, tables

_DRAWN = {
    "balanced_accuracy": "Global model: balanced accuracy",
    "personal_balanced_accuracy": "Personal models: balanced accuracy",
}


def write_tables(
    out: Path, rows: Sequence[Row], differences: Sequence[Difference], part: HeldOut
) -> None:
    """Scores are from 0 to 1, as in `summary.json`."""
    scores = list(dict.fromkeys(key for row in rows for run in row.runs for key in run.scores))
    means, runs, sites = [], [], []
    for row in rows:
        line: dict[str, Any] = {"method": row.name, "seeds": len(row.runs), "part": part}
        for run in row.runs:
            study, heading = run.study, {"method": row.name, "seed": run.seed, "part": part}
            about = {
                "backbone": study.backbone.shown_name,
                "prompt_mode": study.backbone.prompt_mode,
                "rounds": study.rounds,
                "upload_values": run.upload_values,
            }
            line |= about
            runs.append(heading | about | {"seconds": run.seconds} | run.scores)
            sites += [
                heading | {"site": site, "personal_balanced_accuracy": score}
                for site, score in run.sites.items()
            ]
        for key in scores:
            if spread := row.spread(key):
                line |= {f"{key}_mean": spread.mean, f"{key}_std": spread.deviation}
        means.append(line)
    paired = [vars(each) | {"part": part} for each in differences]
    files = {"comparison": means, "runs": runs, "sites": sites, "differences": paired}
    for name, lines in files.items():
        write_atomically(out / f"{name}.csv", _csv(lines))


def render_report(
    out: Path,
    rows: Sequence[Row],
    differences: Sequence[Difference],
    seeds: int,
    part: HeldOut,
    path: Path,
) -> bytes:
    """The HTML page for `path`. It links to the runs' reports only if that lies in `out`."""
    studies = [run.study for row in rows for run in row.runs]
    stamp = "; ".join(dict.fromkeys(map(drawing.backbone_stamp, studies)))
    with drawing.style():
        figure = (
            drawing.stamped_svg(_plot_scores(rows), f"{part} images · {stamp}") if studies else None
        )
    return fill(
        "comparison.html",
        name=studies[0].name if studies else out.name,
        caption=caption(rows, differences, seeds, part),
        tables=tables(rows, differences),
        figure=figure,
        rows=rows if path.resolve().parent == out.resolve() else [],
    )


def _plot_scores(rows: Sequence[Row]) -> Figure:
    figure, panels = drawing.panels(len(_DRAWN), 1.1 + 0.3 * len(rows))
    for axes, (key, title) in zip(panels, _DRAWN.items(), strict=True):
        colour = drawing.ORANGE if key.startswith("personal") else drawing.BLUE
        for place, row in enumerate(rows):
            if spread := row.spread(key):
                values = [100 * each for run in row.runs if (each := run.scores[key]) is not None]
                axes.barh(place, 100 * spread.mean, 0.6, color=colour, alpha=0.25)
                axes.plot(values, [place] * len(values), "o", color=colour)
        axes.set_yticks(range(len(rows)), [drawing.label(row.name) for row in rows])
        axes.set(title=title, xlabel="Percent", xlim=(0, 101), ylim=(len(rows) - 0.5, -0.5))
        axes.grid(axis="x")
    return figure


def _csv(lines: Sequence[dict[str, Any]]) -> bytes:
    text = io.StringIO()
    columns = list(dict.fromkeys(key for line in lines for key in line))
    writer = csv.DictWriter(text, columns, lineterminator="\n")
    writer.writeheader()
    for line in lines:
        writer.writerow({key: _cell(value) for key, value in line.items()})
    return text.getvalue().encode(errors="backslashreplace")


def _cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6f}"
    return escape_csv_cell(value) if isinstance(value, str) else value
