"""Calibrates the finished model on the sites' validation images, and scores it on test images.

All of it is optional: a site that may not or cannot answer is left out, and the study goes on.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

from fedprompt.common.errors import listing
from fedprompt.common.files.storage import Arrays
from fedprompt.common.queries.evaluation import (
    ScoreQuery,
    ScoreReply,
    SiteScoresQuery,
    SiteScoresReply,
)
from fedprompt.common.statistics.calibration import Calibration
from fedprompt.common.statistics.evidence.assessing import Record, Table, assess
from fedprompt.common.statistics.evidence.calibrating import FEWEST_IMAGES, calibrate
from fedprompt.common.statistics.evidence.coarse import mean_table
from fedprompt.common.statistics.evidence.questions import Question, Totals
from fedprompt.common.statistics.evidence.subgroups import MOST_SUBGROUPS, Subgroup
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.wire.masking import FEWEST_SITES, Roster
from fedprompt.common.wire.messages import HeldOut, Rule
from fedprompt.server.collect import Collected, collect
from fedprompt.server.session import Session, TooFewSitesError
from fedprompt.strategies.screening import DECLINED, Refusal, RefusedError, SiteReply

_TOO_FEW = "too-few-to-hide-among"
_Result = TypeVar("_Result")


class _SiteLostError(Exception):
    """Earlier totals hold a site that later ones would lack."""


@dataclass
class _Panel:
    session: Session
    part: HeldOut
    sites: set[str]
    # In a plain study: the roster that masks its answers, or whether coarse ones are asked for.
    roster: Roster | None = None
    is_coarse: bool = False
    subgroups: tuple[Subgroup, ...] = ()
    refused: dict[str, str] = field(default_factory=dict)
    # Those that add only zeros to a masked sum.
    withheld: dict[str, str] = field(default_factory=dict)
    replies: dict[str, ScoreReply] = field(default_factory=dict)

    def ask(self, question: Question, arrays: Arrays) -> Totals:
        session, study = self.session, self.session.study
        query = ScoreQuery(
            **session.heading(),
            round=study.rounds,
            part=self.part,
            question=question,
            is_coarse=self.is_coarse,
        )

        def check(each: SiteReply[ScoreReply]) -> None:
            is_counted = not each.is_masked and question.kind != "signals"
            if is_counted and any((value < 0).any() for value in each.arrays.values()):
                raise RefusedError(Refusal.MALFORMED)

        activity = "calibrating" if self.part == "validation" else "gathering clinical scores"
        try:
            sites = () if self.roster else self.sites
            gathered = collect(
                session, activity, query, arrays, sites=sites, check=check, mask_among=self.roster
            )
        except TooFewSitesError as error:  # A masked sum is of all or of none.
            silent = dict.fromkeys(self.sites, Refusal.NO_REPLY.value)
            gathered = Collected(refused=silent | {**error.left_out})
        if attempt := gathered.attempt:
            lacking = self.sites - {*attempt.givers("histograms")}
            for site in sorted(lacking):
                is_own = "histograms" in attempt.offers[site].withholds
                self.withheld[site] = DECLINED + Rule.SCORE_HISTOGRAMS if is_own else _TOO_FEW
        self.sites, self.replies = {*gathered.replies}, gathered.replies
        self.refused |= gathered.refused
        if not self.sites or (gathered.refused and question.kind != "cases"):
            raise _SiteLostError
        return gathered.totals

    def silent(self) -> set[str]:
        return {site for site, why in self.refused.items() if why == Refusal.NO_REPLY}

    def whole(self, work: Callable[[Totals], _Result], fewest_images: int) -> _Result | None:
        """Begins again whenever a site is lost. `work` gets the counts of the cases."""
        while self.sites:
            with suppress(_SiteLostError):
                question = Question(kind="cases", subgroups=self.subgroups)
                counts = self.ask(question, self.session.scored_model())
                return work(counts) if counts["images"][-1] >= fewest_images else None
        return None


def gather_evidence(session: Session, sites: Collection[str], was_masked: bool) -> Record:
    """The content of `evidence.json`. `sites` have just scored the model, masked or not."""
    study, task, silent = session.study, session.study.prediction_task, set[str]()
    calibration, groups = session.calibration(), study.evidence.groups
    if study.evidence.calibrate and not study.is_private:
        calibration = _calibrate(session, {*sites}, silent)
    scored = calibration.as_scored(study.fold_count) if calibration else None
    # One that was silent does not get to hold the study up twice.
    here, roster = {*sites} - silent, session.count_roster("test") if was_masked else None
    test = _Panel(session, "test", {*roster} if roster else here, roster, subgroups=groups)

    def assessed(counts: Totals) -> Record:
        safe = _safe_subgroups(test, counts["subgroups"])
        return assess(test.ask, task, scored, safe).record(task, safe)

    can_pool = roster.keys() <= here if roster else not session.roster.guarded & here
    pooled = test.whole(assessed, 1) if can_pool else None
    silent |= test.silent()
    unpooled = [group for group in groups if not pooled or group.name not in pooled["subgroups"]]
    own, refused = _site_tables(session, here - silent, calibration, unpooled)
    missing = test.refused | test.withheld | dict.fromkeys(here - {*(roster or here)}, _TOO_FEW)
    if not pooled and (wholes := [tables[0] for tables in own.values() if tables[0]]):
        blank = {"subgroups": {}, "roc": {}, "reliability": [], "mean_of_sites": True}
        pooled, missing = mean_table(wholes).record(task) | blank, refused
    elif not pooled:
        missing |= refused
    if pooled:
        _add_subgroups(session, pooled, own, unpooled)
    return {
        "pooled": pooled,
        "sites": {site: each[0].record(task, False) for site, each in own.items() if each[0]},
        "missing": missing | dict.fromkeys(sorted(silent), Refusal.NO_REPLY.value),
        "calibration": scored and scored.record(task.classes),
    }


def _calibrate(session: Session, sites: set[str], silent: set[str]) -> Calibration | None:
    """From exact histograms if they can be had, and else from coarse ones. Adds to `silent`."""
    study, roster, calibration = session.study, session.count_roster("validation"), None
    panels = []
    if roster and roster.keys() <= sites:
        panels.append(_Panel(session, "validation", {*roster}, roster))
    if not study.secure_aggregation:
        is_coarse = bool(session.roster.guarded & sites)
        panels.append(_Panel(session, "validation", sites, is_coarse=is_coarse))

    def calibrated(panel: _Panel, counts: Totals) -> Calibration:
        has_features = all(reply.offers_features for reply in panel.replies.values())
        task, holders = study.prediction_task, len(panel.sites)
        trained = None if study.given_model else session.roster.class_totals()
        return calibrate(panel.ask, counts, task, holders, has_features, study.flag, trained)

    for panel in panels:
        if calibration is None:
            panel.sites -= silent
            calibration = panel.whole(partial(calibrated, panel), FEWEST_IMAGES)
            silent |= panel.silent()
    session.calibrated(calibration)
    if calibration is None:
        session.note(
            "The model is not calibrated: the sites would have to send histograms of at least "
            f"{FEWEST_IMAGES} validation images. To calibrate it on other labelled images: "
            "fedprompt calibrate MODEL DATA --out FILE"
        )
    return calibration


def _safe_subgroups(panel: _Panel, givers: Real) -> list[Subgroup]:
    """Under masks, a group of one site shows that site's counts, and one of all others too."""
    sites = len(panel.sites - panel.withheld.keys())
    return [
        group
        for group, count in zip(panel.subgroups, givers.round(), strict=True)
        if not panel.roster or count == sites or min(count, sites - count) >= FEWEST_SITES
    ]


def _site_tables(
    session: Session, sites: set[str], calibration: Calibration | None, groups: list[Subgroup]
) -> tuple[dict[str, list[Table | None]], dict[str, str]]:
    """Each site's own scores, of all its test images and then by subgroup; and who refused."""
    study = session.study

    def check(each: SiteReply[SiteScoresReply]) -> None:
        tables = each.reply.tables
        if not all(table.fits(len(study.classes)) for table in tables if table):
            raise RefusedError(Refusal.WRONG_SHAPE)
        if tables and len(tables) != 1 + len(groups):
            raise RefusedError(Refusal.WRONG_SHAPE)

    query = SiteScoresQuery(
        **session.heading(), round=study.rounds, calibration=calibration, subgroups=tuple(groups)
    )
    activity, model = "gathering the sites' scores", session.scored_model()
    found = collect(session, activity, query, model, sites=sites, check=check)
    told = {site: reply.tables for site, reply in found.replies.items() if reply.tables}
    return {s: [each and each.table() for each in told[s]] for s in told}, found.refused


def _add_subgroups(
    session: Session, pooled: Record, own: dict[str, list[Table | None]], groups: list[Subgroup]
) -> None:
    """Those whose counts could not be added get the mean of the sites' own scores, if any."""
    task, lacking = session.study.prediction_task, []
    for index, group in enumerate(groups, 1):
        if tables := [table for each in own.values() if (table := each[index])]:
            how = {"withheld_by": len(own) - len(tables), "mean_of_sites": True}
            pooled["subgroups"][group.name] = mean_table(tables).record(task, False) | how
        else:
            lacking.append(group.name)
    if lacking:
        session.note(
            "These subgroups are left out, since too few sites give them: "
            f"{listing(lacking, MOST_SUBGROUPS)}. A site reports only by its policy's subgroups, "
            "and withholds small ones."
        )
