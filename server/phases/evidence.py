"""Calibrates the finished model on the sites' validation images, and scores it on test images.

All of it is optional: a site that may not or cannot answer is left out, and the study goes on.
"""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal, TypeVar

from fedprompt.common.errors import listing
from fedprompt.common.files.storage import Arrays
from fedprompt.common.queries.evaluation import ScoreQuery, ScoreReply
from fedprompt.common.statistics.calibration import Calibration
from fedprompt.common.statistics.evidence.assessing import Record, assess
from fedprompt.common.statistics.evidence.calibrating import FEWEST_IMAGES, calibrate
from fedprompt.common.statistics.evidence.questions import Question, Totals
from fedprompt.common.statistics.evidence.subgroups import MOST_SUBGROUPS, Subgroup
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.wire.masking import FEWEST_SITES
from fedprompt.common.wire.messages import Rule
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
    part: Literal["validation", "test"]
    sites: set[str]
    refused: dict[str, str] = field(default_factory=dict)
    # Those that add only zeros to a masked sum.
    withheld: dict[str, str] = field(default_factory=dict)
    replies: dict[str, ScoreReply] = field(default_factory=dict)
    subgroups: tuple[Subgroup, ...] = ()

    def ask(self, question: Question, arrays: Arrays) -> Totals:
        session, study = self.session, self.session.study
        query = ScoreQuery(
            **session.heading(), round=study.rounds, part=self.part, question=question
        )

        def check(each: SiteReply[ScoreReply]) -> None:
            if each.reply.own and not each.reply.own.fits(len(study.classes)):
                raise RefusedError(Refusal.WRONG_SHAPE)
            is_counted = not each.is_masked and question.kind != "signals"
            if is_counted and any((value < 0).any() for value in each.arrays.values()):
                raise RefusedError(Refusal.MALFORMED)

        activity = "calibrating" if self.part == "validation" else "gathering clinical scores"
        try:
            gathered = collect(session, activity, query, arrays, sites=self.sites, check=check)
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

    def whole(self, work: Callable[[Totals], _Result], fewest_images: int) -> _Result | None:
        """Begins again whenever a site is lost. `work` gets the counts of the cases."""
        while self.sites:
            with suppress(_SiteLostError):
                question = Question(kind="cases", subgroups=self.subgroups)
                counts = self.ask(question, self.session.strategy.model)
                return work(counts) if counts["images"][-1] >= fewest_images else None
        return None


def _safe_subgroups(panel: _Panel, givers: Real) -> list[Subgroup]:
    """Under masking, a group of one site shows that site's scores, and one of all others too."""
    if not panel.session.study.secure_aggregation:
        return list(panel.subgroups)
    sites = len(panel.sites - panel.withheld.keys())
    safe = [
        group
        for group, count in zip(panel.subgroups, givers.round(), strict=True)
        if count == sites or min(count, sites - count) >= FEWEST_SITES
    ]
    if unsafe := [group.name for group in panel.subgroups if group not in safe]:
        panel.session.note(
            "These subgroups are left out, since not every site gives them, and their totals "
            f"could show one site's scores: {listing(unsafe, MOST_SUBGROUPS)}."
        )
    return safe


def gather_evidence(session: Session, sites: Collection[str]) -> Record:
    """The content of `evidence.json`. `sites` have just scored the model."""
    study, task = session.study, session.study.prediction_task
    calibration, validation = session.calibration(), _Panel(session, "validation", {*sites})

    def calibrated(counts: Totals) -> Calibration:
        has_features = all(reply.offers_features for reply in validation.replies.values())
        holders = len(validation.sites)
        return calibrate(validation.ask, counts, task, holders, has_features, study.flag)

    if study.evidence.calibrate and not study.is_private:
        calibration = validation.whole(calibrated, FEWEST_IMAGES)
        session.calibrated(calibration)
        if calibration is None:
            session.note(
                f"The model is not calibrated: that takes histograms of {FEWEST_IMAGES} validation "
                "images. To do it elsewhere: fedprompt calibrate MODEL DATA --out FILE"
            )
    # One that was silent does not get to hold the study up twice.
    silent = {site for site, why in validation.refused.items() if why == Refusal.NO_REPLY}
    test = _Panel(session, "test", {*sites} - silent, subgroups=study.evidence.groups)

    def assessed(counts: Totals) -> Record:
        groups = _safe_subgroups(test, counts["subgroups"])
        return assess(test.ask, task, calibration, groups).record(task, groups)

    found = test.whole(assessed, 1)
    own = {site: reply.own for site, reply in sorted(test.replies.items()) if found and reply.own}
    return {
        "pooled": found,
        "sites": {site: scores.table().record(task, False) for site, scores in own.items()},
        "missing": dict.fromkeys(sorted(silent), Refusal.NO_REPLY.value)
        | test.refused
        | test.withheld,
        "calibration": calibration and calibration.record(task.classes),
    }
