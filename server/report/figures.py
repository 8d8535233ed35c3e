"""The figures that every method has. One that would have nothing to show is `None`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fedprompt.server.history import History
from fedprompt.server.report import drawing
from fedprompt.server.report.drawing import BLUE, GREY, ORANGE
from fedprompt.server.report.results import Results
from fedprompt.server.report.tables import SiteRow

# Above these numbers of classes, the matrix loses its counts, and then its names.
_MOST_COUNTED, MOST_NAMED = 20, 40


def curves(history: History, results: Results) -> Figure | None:
    rounds, is_pooled = history.curve, history.is_pooled
    losses = [record.get("loss") for record in history.rounds]
    has_loss = any(loss is not None for loss in losses)
    is_single = history.study.given_model or history.study.spec.sums_features
    if is_single or (not has_loss and not any(models["global"] for models in rounds)):
        return None
    figure, panels = drawing.panels(2 + has_loss, 3.3)
    basis = "" if is_pooled and not history.is_mean_of_sites else ", mean over sites"
    tested = results.models if is_pooled else results.site_means
    titles = {"accuracy": "Accuracy", "balanced_accuracy": "Balanced accuracy"}
    for axes, (key, title) in zip(panels, titles.items(), strict=False):
        for model, colour in (("global", BLUE), ("personal", ORANGE)):
            values = [models.get(model, {}).get(key) for models in rounds]
            drawing.line(axes, values, colour, f"{model.capitalize()} model{basis}")
        axes.lines[0].set_zorder(3)  # Where the two agree, the global model is the one to see.
        if (untrained := tested.get("zero_shot", {}).get(key)) is not None:
            axes.axhline(untrained, color=GREY, ls="--", lw=1.2, label="Zero-shot, on test images")
        drawing.over_rounds(axes, title, len(rounds))
        drawing.in_percent(axes)
    if has_loss:
        drawing.line(panels[2], losses, "#333b44")
        drawing.over_rounds(panels[2], "Training loss", len(rounds))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper left", ncols=3)
    return figure


def confusion(classes: Sequence[str], results: Results) -> Figure | None:
    if not results.confusion:
        return None
    count = len(classes)
    cells = np.zeros((count, count), dtype=int)
    for true, guess, images in results.confusion:
        cells[true, guess] = images
    shares = cells / cells.sum(axis=1, keepdims=True).clip(min=1)
    names = [drawing.label(name) for name in classes]
    margin = 0.06 * max(map(len, names)) if count <= MOST_NAMED else 0
    side = min(7.0, 1.6 + 0.3 * count + margin)
    figure, (axes,) = drawing.panels(1, side + 0.2, side + 1.0)
    image = axes.imshow(shares, cmap="Blues", vmin=0, vmax=1, interpolation="none")
    bar = figure.colorbar(image, shrink=0.7, format=PercentFormatter(1, decimals=0))
    bar.set_label("Share of the true class")
    axes.set(xlabel="The model's answer", ylabel="True class")
    axes.spines[:].set_visible(True)
    if count <= MOST_NAMED:
        size = 9.5 if count <= _MOST_COUNTED else 7
        axes.set_yticks(range(count), names, size=size)
        axes.set_xticks(range(count), names, size=size, rotation=45, ha="right")
        for tick in axes.get_xticklabels():
            tick.set_rotation_mode("anchor")
    else:
        step = 10 * (1 + count // 150)
        numbers = [1, *range(step, count + 1, step)]
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_ticks([number - 1 for number in numbers], map(str, numbers))
    if count <= _MOST_COUNTED:
        for true, guess, images in results.confusion:
            colour = "white" if shares[true, guess] > 0.55 else "#1c232b"
            size = 9.5 if count <= 12 else 7
            axes.text(guess, true, str(images), ha="center", va="center", color=colour, size=size)
    return figure


def site_spread(rows: Sequence[SiteRow]) -> Figure | None:
    pairs = [(r.accuracy.value, r.personal.value) for r in rows if r.accuracy and r.personal]
    if not pairs:
        return None
    shared, own = np.array(pairs).T
    figure, (spread, against) = drawing.panels(2, 3.7)
    bins = np.linspace(0, 1, 11).tolist()
    spread.hist([shared, own], bins, color=[BLUE, ORANGE], label=["Global model", "Personal model"])
    spread.set(title="Sites by accuracy", xlabel="Accuracy at the site", ylabel="Sites")
    spread.grid(axis="y")
    spread.legend()
    against.plot([0, 1], [0, 1], color=GREY, ls="--", lw=1)
    against.scatter(shared, own, s=22, color=BLUE, alpha=0.35, linewidths=0, clip_on=False)
    against.set(title="Each site", xlabel="Global model", ylabel="Personal model", xlim=(0, 1.03))
    drawing.in_percent(against)
    for axes in (spread, against):
        axes.xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    return figure
