"""Gauges and a picture for a method's measures. A method with more to show has a subclass."""

from collections.abc import Iterator
from dataclasses import dataclass
from pkgutil import resolve_name

import numpy as np
from matplotlib.figure import Figure

from fedprompt.common.errors import InputError, first_line
from fedprompt.common.methods.spec import Method
from fedprompt.server.history import History
from fedprompt.server.report import drawing
from fedprompt.server.report.drawing import BLUE

# A metric, its labels, and its value. `None` leaves the series out.
MetricSample = tuple[str, dict[str, str], float | None]


@dataclass(frozen=True)
class Diagnostics:
    method: Method

    def metrics(self) -> dict[str, str]:
        """The meaning of each. The method's name is put before theirs."""
        return {
            prefix + name: f"{title} {where}: {meaning}."
            for prefix, where in (("", "as a mean over the sites"), ("site_", "at one site"))
            for name, (title, meaning) in self.method.measures.items()
        }

    def samples(self, history: History, sites: list[str]) -> Iterator[MetricSample]:
        """`history` has at least one round."""
        for name in self.method.measures:
            yield name, {}, history.rounds[-1]["method"].get(name)
            for site in sites:
                told = history.sites[site].latest.get("diagnostics") or {}
                yield f"site_{name}", {"site": site}, told.get(name)

    def caption(self) -> str:
        return " ".join(
            f"{title} is {meaning}." for title, meaning in self.method.measures.values()
        )

    def picture(self, history: History) -> Figure | None:
        titles = {name: measure.title for name, measure in self.method.measures.items()}
        means = {key: [record["method"].get(key) for record in history.rounds] for key in titles}
        if not (keys := [key for key in titles if set(means[key]) != {None}]):
            return None
        figure, panels = drawing.panels(len(keys))
        for axes, key in zip(panels, keys, strict=True):
            ranges = []
            for record in history.rounds:
                sent = (
                    (site.get("diagnostics") or {}).get(key) for site in record["sites"].values()
                )
                values = [value for value in sent if value is not None] or [np.nan]
                ranges.append((min(values), max(values)))
            low, high = np.transpose(ranges)
            drawing.line(axes, means[key], BLUE, "Mean over sites")
            known = np.flatnonzero(np.isfinite(low))
            axes.fill_between(
                known + 1,
                low[known],
                high[known],
                color=BLUE,
                alpha=0.13,
                lw=0,
                label="Range of sites",
            )
            drawing.over_rounds(axes, titles[key], len(ranges))
            axes.set_ylim(bottom=np.nanmin([0, *low]))
        figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper left", ncols=2)
        return figure


def diagnostics_of(method: Method, is_masked: bool = False) -> Diagnostics:
    """A masked study knows only the means of the measures."""
    if is_masked:
        return Diagnostics(method)
    try:
        kind: type[Diagnostics] = resolve_name(method.diagnostics)
    except Exception as error:  # It may be another package's code.
        raise InputError(f"Loading {method.diagnostics} failed ({first_line(error)}).") from error
    return kind(method)
