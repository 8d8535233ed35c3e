"""The clinical scores as figures and tables, for a study's report and for `evaluate` alike."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedprompt.common.settings.study import Study
from fedprompt.server.history import Record
from fedprompt.server.report import drawing, formatting
from fedprompt.server.report.drawing import BLUE, GREY, ORANGE
from fedprompt.server.report.tables import as_csv, leading_rows

_MOST_NAMED_CURVES, _MOST_SITES = 10, 16
_WITHOUT_INTERVAL = ("ece", "worst_class_ece", "observed_over_expected", "calibration_slope")


def sections(study: Study, scores: Record) -> dict[str, Any]:
    """What `clinical.html` is filled with."""
    with drawing.style():
        drawn = {
            "curves": _curves(scores) if scores["reliability"] else None,
            "forest": _forest(scores),
        }
        svgs = {name: figure and drawing.svg(figure, study) for name, figure in drawn.items()}
    rows = list(scores["per_class"].items())
    return svgs | {
        "scores": scores,
        "rows": rows,
        "leading": leading_rows(rows, lambda row: row[1]["auroc"]),
        "miscalibrated": leading_rows(rows, lambda row: 1 - (row[1].get("ece") or 0)),
        "are_sites_cut": len(scores["sites"]) > _MOST_SITES,
        "csv": tables(scores)["scores.csv"],
    }


def tables(scores: Record) -> dict[str, bytes]:
    roc = ((name, *point) for name, points in scores["roc"].items() for point in points)
    risks = (
        (name, *each.values())
        for name, row in scores["per_class"].items()
        for each in row.get("risk_bins", ())
    )
    return {
        "calibration.csv": as_csv("class images risk observed", risks),
        "scores.csv": as_csv("of name class images patients score value low high", _lines(scores)),
        "roc.csv": as_csv("class false_positive_rate sensitivity", roc),
        "reliability.csv": as_csv(
            "images confidence accuracy", (row.values() for row in scores["reliability"])
        ),
    }


def _lines(scores: Record) -> Iterator[tuple[object, ...]]:
    sets = [("all", "", scores)] + [
        (kind, name, each)
        for kind in ("site", "subgroup")
        for name, each in scores[f"{kind}s"].items()
    ]
    for kind, name, each in sets:
        rows = [("", each), *each["per_class"].items()]
        rows += [("(flagged)", each["operating_point"])] if each["operating_point"] else []
        for title, row in rows:
            for key in [
                *row["intervals"],
                *(k for k in _WITHOUT_INTERVAL if row.get(k) is not None),
            ]:
                heading = (kind, name, title, row.get("images"), row.get("patients"))
                yield (*heading, key, row[key], *row["intervals"].get(key, (None, None)))


def _curves(scores: Record) -> Figure:
    figure, (roc, reliability) = drawing.panels(2, 4.3)
    is_named = len(scores["roc"]) <= _MOST_NAMED_CURVES
    handles, titles = [], []
    for name, points in scores["roc"].items():
        style: dict[str, Any] = {} if is_named else {"color": BLUE, "alpha": 0.25, "lw": 1}
        handles += roc.plot(*np.transpose(points), clip_on=False, **style)
        titles.append(f"{drawing.label(name)} ({scores['per_class'][name]['auroc']:.2f})")
    if (point := scores["operating_point"]) and None not in point.values():
        handles += roc.plot(1 - point["specificity"], point["sensitivity"], "kD", ms=6, zorder=4)
        titles.append("Operating point")
    if is_named and handles:
        roc.legend(handles, titles, loc="lower right")
    roc.set(title="ROC curves", xlabel="False alarms (1 - specificity)", ylabel="Sensitivity")
    colours = {name: line.get_color() for name, line in zip(scores["roc"], handles, strict=False)}
    by_class = {
        name: bins for name, row in scores["per_class"].items() if (bins := row.get("risk_bins"))
    }
    # An earlier release stored only the bins of the most probable class.
    for name, bins in (by_class or {"": scores["reliability"]}).items():
        images, stated, observed = np.transpose([list(row.values()) for row in bins])
        sizes, colour = 8 + 300 * images / images.sum(), colours.get(name, GREY if name else BLUE)
        alpha = 0.7 if is_named else 0.2
        reliability.scatter(stated, observed, sizes, color=colour, alpha=alpha, lw=0, clip_on=False)
    title = "Calibration by class" if by_class else "Reliability"
    reliability.set(title=title, xlabel="Stated probability", ylabel="Share that came true")
    for axes in (roc, reliability):
        axes.plot([0, 1], [0, 1], color=GREY, ls="--", lw=1)
        axes.set_xlim(0, 1.03)
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        drawing.in_percent(axes)
    return figure


def _forest(scores: Record) -> Figure | None:
    largest = sorted(scores["sites"], key=lambda site: -scores["sites"][site]["images"])
    sites = sorted(largest[:_MOST_SITES], key=formatting.natural_sort_key)
    rows = [("All", scores, "black"), *((site, scores["sites"][site], BLUE) for site in sites)]
    rows += [(name, group, ORANGE) for name, group in scores["subgroups"].items()]
    if len(rows) == 1:
        return None
    figure, panels = drawing.panels(2, 1.1 + 0.27 * len(rows))
    titles = {"balanced_accuracy": "Balanced accuracy", "auroc": "AUROC"}
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
        for place, (_, row, colour) in enumerate(rows):
            if row[key] is None:
                axes.text(0.02, place, formatting.MISSING, va="center", color=GREY)
                continue
            axes.plot(row["intervals"][key], [place] * 2, color=colour, alpha=0.6, clip_on=False)
            axes.plot(row[key], place, "o", color=colour, ms=5, clip_on=False)
        if scores[key] is not None:
            axes.axvline(scores[key], color=GREY, ls="--", lw=1)
        axes.set(title=title, xlim=(0, 1), ylim=(len(rows) - 0.4, -0.6), yticks=[])
        axes.grid(axis="x")
    names = [f"{drawing.label(name, 30)} ({row['patients']:,})" for name, row, _ in rows]
    panels[0].set_yticks(range(len(rows)), names)
    panels[0].xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure
