"""Each method's own picture. A method without an entry in `PICTURES` has none."""

from collections import Counter
from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedprompt.server.history import History
from fedprompt.server.report import drawing
from fedprompt.server.report.drawing import BLUE, GREY, ORANGE
from fedprompt.server.report.formatting import counted, in_order

_MOST_NAMED_SITES = 16
_MODALITY_COLOURS = {"text": "#0b7a75", "visual": "#7b4ea3"}


def _draws(history: History) -> Figure:
    modalities, rounds = history.study.fedmgp.modalities, len(history.rounds)
    figure, (*grids, similarity) = drawing.panels(len(modalities) + 1)
    for axes, modality in zip(grids, modalities, strict=True):
        details = [record["method"][modality] for record in history.rounds]
        accepted = [record["accepted"] for record in history.rounds]
        shares = np.array([each["draws"] for each in details]).T / accepted  # (groups, rounds)
        extent = (0.5, rounds + 0.5, len(shares) + 0.5, 0.5)
        image = axes.imshow(
            shares, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="none", extent=extent
        )
        drawing.over_rounds(axes, f"{modality.capitalize()} groups sent", rounds)
        axes.grid(False)
        axes.set_ylabel("Group")
        axes.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        # In round 1 there are no global groups to compare with.
        cosines = [None, *(each["similarity"] for each in details[1:])]
        drawing.line(similarity, cosines, _MODALITY_COLOURS[modality], modality.capitalize())
    figure.colorbar(image, ax=grids[-1], format="{x:.0%}")
    similarity.set_ylabel("Mean cosine")
    drawing.over_rounds(similarity, "Similarity to global", rounds)
    similarity.legend()
    return figure


def _clusters(history: History) -> Figure:
    details = [record["method"] for record in history.rounds]
    clusters = details[-1]["clusters"]
    alike, mixed = clusters["similarity"], clusters["heterogeneity"]
    figure, (grid, periods) = drawing.panels(2, 3.6)
    cells: dict[tuple[int, int], list[str]] = {}
    for site in sorted(alike, key=in_order):
        cells.setdefault((alike[site] + 1, mixed[site] + 1), []).append(site)
    columns, rows = (max(axis) for axis in zip(*cells, strict=True))
    sizes = Counter({cell: len(sites) for cell, sites in cells.items()})
    is_named = len(alike) <= _MOST_NAMED_SITES and max(sizes.values()) * rows <= 12
    for (column, row), sites in cells.items():
        shade = 0.08 + 0.3 * sizes[column, row] / max(sizes.values())
        grid.bar(column, 0.94, 0.96, bottom=row - 0.47, color=BLUE, alpha=shade)
        names = "\n".join(drawing.label(site, 48 // columns) for site in sites)
        text = names if is_named else counted(len(sites), "site") if columns < 6 else len(sites)
        grid.text(column, row, str(text), ha="center", va="center", size=8.5, in_layout=False)
    grid.set(title="Clusters in the last round", xlim=(0.5, columns + 0.5), ylim=(rows + 0.5, 0.5))
    grid.set(xlabel="Cluster of similar sites", ylabel="Cluster of complementary sites")

    numbers = np.arange(1, len(details) + 1)
    lengths = np.array([each["period"] for each in details])
    merged = np.array([each["global_round"] for each in details])
    periods.step(numbers, lengths, where="mid", color=GREY, lw=1.2)
    periods.plot(numbers[merged], lengths[merged], "o", color=ORANGE, label="All clusters merged")
    drawing.over_rounds(periods, "Rounds between merges", len(details))
    periods.set_ylim(0, lengths.max() + 1)
    periods.legend(loc="upper left")
    for axis in (grid.xaxis, grid.yaxis, periods.yaxis):
        axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return figure


def _geometry(history: History) -> Figure | None:
    titles = {"effective_rank": "Effective rank", "misalignment": "Misalignment"}
    means = {key: [record["method"].get(key) for record in history.rounds] for key in titles}
    if not (keys := [key for key in titles if set(means[key]) != {None}]):
        return None
    figure, panels = drawing.panels(len(keys))
    for axes, key in zip(panels, keys, strict=True):
        ranges = []
        for record in history.rounds:
            sent = ((site.get("diagnostics") or {}).get(key) for site in record["sites"].values())
            values = [value for value in sent if value is not None] or [np.nan]
            ranges.append((min(values), max(values)))
        low, high = zip(*ranges, strict=True)
        drawing.line(axes, means[key], BLUE, "Mean over sites")
        numbers = range(1, len(ranges) + 1)
        axes.fill_between(numbers, low, high, color=BLUE, alpha=0.13, lw=0, label="Range of sites")
        drawing.over_rounds(axes, titles[key], len(ranges))
        axes.set_ylim(bottom=0)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper left", ncols=2)
    return figure


PICTURES: dict[str, Callable[[History], Figure | None]] = {
    "fedmgp": _draws,
    "capt": _clusters,
    "fedmap": _geometry,
}
