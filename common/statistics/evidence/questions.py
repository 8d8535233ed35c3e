"""What a site is asked about its cases. Every answer is a set of arrays that add up over sites.

cases       How many images and patients of each class there are, and which subgroups it gives.
losses      The loss at each temperature and each weight of the classes' prior.
signals     The Gram matrix of the features' random projections, for an `OodDetector`.
histograms  Each class's log-odds by truth, in the bins asked for, and the counts behind ratios.
moments     The squares of each patient's influence on each pooled score. For each class's
            calibration, also its cases by stated risk, and the summed log-odds in each bin.
"""

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from fedprompt.common.files.storage import Arrays, Shapes
from fedprompt.common.statistics.calibration import Calibration
from fedprompt.common.statistics.evidence.subgroups import MOST_SUBGROUPS, Subgroup
from fedprompt.common.statistics.fixed_point import Real

Kind = Literal["cases", "losses", "signals", "histograms", "moments"]
Totals = dict[str, Real]

TEMPERATURES = tuple(2 ** (step / 6) for step in range(-30, 37))
PRIOR_WEIGHTS = (0.0, 0.125, 0.25, 0.375, 0.5, 0.625, 0.75, 0.875, 1.0)
# A table of scores has a row for each class, one for the operating point, and one for the whole.
POINT, WHOLE = -2, -1
RATIOS = (
    *("sensitivity", "specificity", "ppv", "npv"),
    *("coverage", "accuracy", "brier", "candidates", "unfamiliar"),
)
RANKS = ("auroc", "average_precision")
SCORES = (*RATIOS, *RANKS, "ece")
CONFIDENCE_BINS = 15
# Of the log of the distance that makes an image unfamiliar.
DISTANCE_EDGES = tuple(step / 40 for step in range(-80, 161))
PROJECTIONS = 32
MOST_EDGES = 4096


class Question(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    kind: Kind
    calibration: Calibration | None = None
    subgroups: Annotated[tuple[Subgroup, ...], Field(max_length=MOST_SUBGROUPS)] = ()

    def asked_shapes(self, classes: int, edges: int) -> Shapes:
        """The arrays that come with the question."""
        if self.kind == "losses":
            return {"log_prior": (classes,)}
        if self.kind == "histograms":
            return {"edges": (classes, edges)}
        if self.kind == "moments":
            pooled = self._histograms(classes, edges)
            return {"edges": (classes, edges)} | {k: pooled[k] for k in ("histogram", "ratios")}
        return {}

    def sent_shapes(self, classes: int, edges: int) -> Shapes:
        """The arrays of the answer. An axis of strata is all cases, and then each subgroup."""
        table = (1 + len(self.subgroups), classes + 2, len(RATIOS) + len(RANKS))
        shapes: dict[Kind, Shapes] = {
            "cases": {
                "images": (classes + 1,),
                "known": (classes,),
                "patients": (classes,),
                "subgroups": (len(self.subgroups),),
            },
            "losses": {"losses": (2, len(TEMPERATURES), len(PRIOR_WEIGHTS))},
            "signals": {"signals": (PROJECTIONS + 1, PROJECTIONS + 1)},
            "histograms": self._histograms(classes, edges),
            "moments": {
                "squares": table,
                "units": table,
                "risks": (table[0], classes, CONFIDENCE_BINS, 3),
                # Scaled from ±`MOST_ODDS` to between 0 and 1, so that it has the range of a count.
                "log_odds": (classes, 2, edges + 1),
            },
        }
        return shapes[self.kind]

    def _histograms(self, classes: int, edges: int) -> Shapes:
        strata = 1 + len(self.subgroups)
        return {
            "histogram": (strata, classes, 2, edges + 1),
            "ratios": (strata, classes + 2, len(RATIOS), 2),
            "reliability": (strata, CONFIDENCE_BINS, 3),
            "images": (strata, classes + 1),
            "patients": (strata, classes + 1),
            "withheld": (strata,),
            "distances": (len(DISTANCE_EDGES) + 1,),
        }


Ask = Callable[[Question, Arrays], Totals]
