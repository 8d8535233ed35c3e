"""CAPT's clusters, and how often they merge."""

from collections import Counter
from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedprompt.common.errors import counted
from fedprompt.server.diagnostics.base import Diagnostics, MetricSample
from fedprompt.server.history import History, Record
from fedprompt.server.report import drawing
from fedprompt.server.report.drawing import BLUE, GREY, ORANGE
from fedprompt.server.report.formatting import natural_sort_key

_MOST_NAMED_SITES = 16


class CAPTDiagnostics(Diagnostics):
    def metrics(self) -> dict[str, str]:
        return {
            "period_rounds": "Rounds from one merge of all clusters to the next.",
            "merges_total": "Rounds that merged all clusters.",
            "cluster_sites": "Sites in a cluster.",
            "site_cluster": "The number of the site's cluster.",
        }

    def samples(self, history: History, sites: list[str]) -> Iterator[MetricSample]:
        last = history.rounds[-1]["method"]
        yield "period_rounds", {}, last["period"]
        yield "merges_total", {}, history.accumulate(_add_merge, 0)
        for clustering, numbers in last["clusters"].items():
            labels = {"clustering": clustering}
            for cluster, size in sorted(Counter(numbers.values()).items()):
                yield "cluster_sites", labels | {"cluster": str(cluster)}, size
            for site in sites:
                yield "site_cluster", labels | {"site": site}, numbers.get(site)

    def caption(self) -> str:
        return (
            "Each site is in one cluster of each kind. The global model changes only in rounds "
            "that merge all clusters."
        )

    def picture(self, history: History) -> Figure:
        details = [record["method"] for record in history.rounds]
        clusters = details[-1]["clusters"]
        alike, mixed = clusters["similarity"], clusters["heterogeneity"]
        figure, (grid, periods) = drawing.panels(2, 3.6)
        cells: dict[tuple[int, int], list[str]] = {}
        for site in sorted(alike, key=natural_sort_key):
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
        grid.set(
            title="Clusters in the last round", xlim=(0.5, columns + 0.5), ylim=(rows + 0.5, 0.5)
        )
        grid.set(xlabel="Cluster of similar sites", ylabel="Cluster of complementary sites")

        numbers = np.arange(1, len(details) + 1)
        lengths = np.array([each["period"] for each in details])
        merged = np.array([each["global_round"] for each in details])
        periods.step(numbers, lengths, where="mid", color=GREY, lw=1.2)
        periods.plot(
            numbers[merged], lengths[merged], "o", color=ORANGE, label="All clusters merged"
        )
        drawing.over_rounds(periods, "Rounds between merges", len(details))
        periods.set_ylim(0, lengths.max() + 1)
        periods.legend(loc="upper left")
        for axis in (grid.xaxis, grid.yaxis, periods.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        return figure


def _add_merge(merges: int, record: Record) -> int:
    return merges + int(record["method"]["global_round"])
