"""A comparison's figures: each run's last-round scores, and their mean and spread over seeds."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, stdev
from typing import Any, Literal

from fedprompt.common.errors import InputError, first_line
from fedprompt.common.settings.study import Study
from fedprompt.common.tasks.scores import BASE_TO_NOVEL, HEADLINE, TIERS
from fedprompt.server.history import MALFORMED
from fedprompt.server.run_folder import RunFolder
from fedprompt.simulation.comparison.design import Design

HeldOut = Literal["test", "validation"]
ALONE = "local"


@dataclass(frozen=True)
class Spread:
    mean: float
    # The sample's standard deviation, of which one seed has none.
    deviation: float | None

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Spread | None":
        known = [value for value in values if value is not None]
        return cls(fmean(known), stdev(known) if len(known) > 1 else None) if known else None


@dataclass(frozen=True)
class RunScores:
    seed: int
    study: Study
    # The global model's by their own names, and the personal models' as `personal_NAME`.
    scores: dict[str, float | None]
    # The balanced accuracy of each site's personal model.
    sites: dict[str, float | None]
    images: int
    upload_values: int
    seconds: float
    # Whether the scores lack some sites' images.
    is_partial: bool
    has_failed: bool = False


@dataclass(frozen=True)
class Row:
    """A method or a variant, with its finished runs."""

    name: str
    runs: list[RunScores]

    def spread(self, score: str) -> Spread | None:
        return Spread.of(run.scores.get(score) for run in self.runs)

    def at_site(self, site: str) -> Spread | None:
        return Spread.of(run.sites.get(site) for run in self.runs)

    def gains_over(self, other: "Row") -> list[float]:
        """The difference in personal balanced accuracy, for each site and seed that both scored."""
        theirs = {run.seed: run.sites for run in other.runs}
        return [
            own - alone
            for run in self.runs
            for site, own in run.sites.items()
            if own is not None and (alone := theirs.get(run.seed, {}).get(site)) is not None
        ]


@dataclass(frozen=True)
class Difference:
    """One global model's score less another's on the same images, as a mean over `seeds`."""

    method: str
    other: str
    score: str
    seeds: int
    patients: int
    difference: float
    # Of the 95% interval.
    low: float
    high: float


def read_rows(design: Design, out: Path, part: HeldOut) -> list[Row]:
    """One row for each method or variant, with the scores of its finished runs."""
    rows = {name: Row(name, []) for name in design.names}
    for name, seed, folder in design.runs(out):
        try:
            summary = folder.summary() if folder.holds_run() else None
            if summary and not folder.lacks_novel_scores(summary):
                rows[name].runs.append(_run_scores(folder, seed, summary, part))
        except MALFORMED as error:
            raise InputError(
                f"The records in {folder.path} are damaged ({first_line(error)})."
            ) from error
    return list(rows.values())


def _run_scores(folder: RunFolder, seed: int, summary: dict[str, Any], part: HeldOut) -> RunScores:
    pooled, sites = summary, summary["sites"]
    if part == "validation":
        last = folder.rounds()[-1]
        pooled = last["validation"]
        sites = {site: entry.get("validation", {}) for site, entry in last["sites"].items()}
    protocol = summary.get("base_to_novel", {}).get(part, {})
    scores: dict[str, float | None] = {}
    for prefix, kind, own in (
        ("", "global", pooled),
        ("personal_", "personal", pooled["personal"]),
    ):
        scores |= {prefix + key: own[key] for key in (*HEADLINE, *TIERS)}
        scores |= {prefix + key: protocol[kind][key] for key in BASE_TO_NOVEL if protocol}
    return RunScores(
        seed,
        folder.info().study,
        scores,
        {site: each.get("personal", {}).get("balanced_accuracy") for site, each in sites.items()},
        pooled["images"],
        summary["upload_values"],
        sum(summary["round_seconds"]),
        bool(pooled["missing"] or pooled["without_counts"]),
        part == "test" and bool(summary.get("warnings")),
    )
