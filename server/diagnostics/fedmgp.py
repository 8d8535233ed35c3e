"""Which of FedMGP's groups the sites send."""

from collections.abc import Iterator

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedprompt.server.diagnostics.base import Diagnostics, MetricSample
from fedprompt.server.history import History, Record
from fedprompt.server.report import drawing

_MODALITY_COLOURS = {"text": "#0b7a75", "visual": "#7b4ea3"}


class FedMGPDiagnostics(Diagnostics):
    def metrics(self) -> dict[str, str]:
        return {
            "draws_total": "How often sites have drawn a prompt group to send.",
            "similarity": "Mean cosine between the sites' groups and the global ones.",
            "draw_entropy": "Mean entropy of the sites' first draw, in nats.",
        }

    def samples(self, history: History, sites: list[str]) -> Iterator[MetricSample]:
        for modality in history.study.method_settings.modalities:
            labels = {"modality": modality}
            last = history.rounds[-1]["method"][modality]
            yield "similarity", labels, last["similarity"]
            yield "draw_entropy", labels, last["entropy"]
            totals = history.accumulate(_add_draws, [0] * len(last["draws"]), modality)
            for group, draws in enumerate(totals):
                yield "draws_total", labels | {"group": str(group)}, draws

    def caption(self) -> str:
        return (
            "The share of the sites that sent each group, and how closely the sites' groups "
            "resemble the global ones."
        )

    def picture(self, history: History) -> Figure:
        modalities, rounds = history.study.method_settings.modalities, len(history.rounds)
        figure, (*grids, similarity) = drawing.panels(len(modalities) + 1)
        for axes, modality in zip(grids, modalities, strict=True):
            details = [record["method"][modality] for record in history.rounds]
            accepted = [record["accepted"] for record in history.rounds]
            shares = np.array([each["draws"] for each in details]).T / accepted  # (groups, rounds)
            extent = (0.5, rounds + 0.5, len(shares) + 0.5, 0.5)
            image = axes.imshow(
                shares,
                cmap="Blues",
                vmin=0,
                vmax=1,
                aspect="auto",
                interpolation="none",
                extent=extent,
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


def _add_draws(totals: list[int], record: Record, modality: str) -> list[int]:
    return [sum(pair) for pair in zip(totals, record["method"][modality]["draws"], strict=True)]
