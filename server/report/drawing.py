"""What all figures share: their style, their stamp, and their way into the page."""

import io
import textwrap
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from fedprompt.common.settings.study import Study
from fedprompt.server.report.formatting import prompt_mode

WIDTH = 9.0
BLUE, ORANGE, GREY = "#1d5fa7", "#c8630a", "#69727d"
_STYLE = {
    # A class called "$5 or $10" is no formula, and the reader's fonts cover more scripts than ours.
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "fedprompt",
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 9.5,
    "axes.titlesize": 10.5,
    "axes.titleweight": "bold",
    "axes.titlelocation": "left",
    "axes.edgecolor": "#aab2bb",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.axisbelow": True,
    "grid.color": "#e6e9ed",
    "legend.frameon": False,
    "legend.fontsize": 9,
    "lines.linewidth": 1.8,
    "lines.markersize": 3.5,
}


@contextmanager
def style() -> Iterator[None]:
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        yield


def panels(count: int, height: float = 3.0, width: float = WIDTH) -> tuple[Figure, list[Axes]]:
    figure = Figure(figsize=(width, height), layout="constrained")
    return figure, list(figure.subplots(1, count, squeeze=False)[0])


def over_rounds(axes: Axes, title: str, rounds: int) -> None:
    axes.set(title=title, xlabel="Round", xlim=(0.5, rounds + 0.5))
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    axes.grid(axis="y")


def line(axes: Axes, values: Sequence[float | None], colour: str, label: str = "") -> None:
    """One value a round. The line joins the rounds that have one."""
    series = np.array(values, dtype=float)
    known = np.flatnonzero(np.isfinite(series))
    marker = "o" if len(known) <= 30 else ""
    axes.plot(known + 1, series[known], color=colour, marker=marker, label=label)


def in_percent(axes: Axes) -> None:
    axes.set_ylim(0, 1.03)
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))


def label(name: str, longest: int = 26) -> str:
    """XML has no way to hold a control character."""
    shown = "".join(c if c.isprintable() else " " for c in name)
    return shown if len(shown) <= longest else f"{shown[: longest - 1]}…"


def svg(figure: Figure, study: Study) -> bytes:
    return stamped_svg(figure, f"{study.spec.title} · {backbone_stamp(study)}")


def backbone_stamp(study: Study) -> str:
    return f"backbone {study.backbone.shown_name}{prompt_mode(study, ' · prompt mode {}')}"


def stamped_svg(figure: Figure, stamp: str) -> bytes:
    """The stamp is inside the picture, so that it stays with it on a slide."""
    lines = textwrap.fill(stamp, int(figure.get_figwidth() * 15))
    figure.supxlabel(lines, x=0.995, ha="right", size=8, color=GREY)
    content = io.BytesIO()
    figure.savefig(content, format="svg", metadata={"Date": None, "Creator": None})
    return content.getvalue()
