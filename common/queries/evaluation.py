"""The queries that score a model: confusion counts, and what clinical scores need."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any, Literal, Self

import numpy as np
from flwr.app import MessageType
from pydantic import Field

from fedprompt.common.files.storage import Arrays, Shapes
from fedprompt.common.queries.base import (
    Disclosure,
    Layout,
    Query,
    RoundQuery,
    Tensors,
    all_disclosing,
)
from fedprompt.common.statistics.calibration import Calibration
from fedprompt.common.statistics.evidence.assessing import Table
from fedprompt.common.statistics.evidence.questions import MOST_EDGES, SCORES, Kind, Question
from fedprompt.common.statistics.evidence.subgroups import MOST_SUBGROUPS, Subgroup
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.tasks.base import Task
from fedprompt.common.tasks.scores import HEADLINE, Confusion
from fedprompt.common.wire.messages import Body, Count, HeldOut, Score, Scores, Spent, Summed

ModelKind = Literal["global", "personal", "zero_shot"]
MODEL_KINDS: tuple[ModelKind, ...] = ("global", "personal", "zero_shot")


class Noise(Body):
    """How a private study's confusion counts were noised. None of it depends on the data."""

    part: HeldOut
    multiplier: Spent
    models: Count
    # What the patients of that part have paid, with these counts.
    epsilon: Spent


class EvaluateReply(Body):
    round: Count
    # Where the counts may not leave, or only under a mask, there are scores and a rounded size.
    confusions: dict[ModelKind, list[tuple[Count, Count, Count]]] | None = None
    scores: dict[ModelKind, Scores] = Field(default_factory=dict)
    images: Count | None = None
    # Of test images: two classes that the global model mostly takes for each other at this site.
    swapped: tuple[Count, Count] | None = None
    # With noise, all of the above counts patients. `epsilon` is what the whole study has spent.
    noise: Noise | None = None
    epsilon: Spent | None = None

    @property
    def is_withheld(self) -> bool:
        return self.confusions is None

    def own_scores(self, kind: ModelKind, task: Task) -> dict[str, Any]:
        """The number of images and the headline scores, each `None` if it is not known."""
        scores = task.scores(self.confusion(kind))
        if self.is_withheld:
            scores = self.scores.get(kind, {}) | {
                "images": self.images if kind in self.scores else None
            }
        return {name: scores.get(name) for name in ("images", *HEADLINE)}

    def confusion(self, kind: ModelKind) -> Confusion:
        return Confusion((self.confusions or {}).get(kind, []))


class EvaluateQuery(RoundQuery):
    part: HeldOut
    models: tuple[ModelKind, ...]

    reply_type = EvaluateReply
    message_type = MessageType.EVALUATE

    def reply_fields(self) -> Mapping[str, Disclosure]:
        return {
            "round": Disclosure.METADATA,
            "confusions": Disclosure.CONFUSION_COUNTS,
            **dict.fromkeys(("scores", "images", "swapped"), Disclosure.OWN_SCORES),
            **dict.fromkeys(("noise", "epsilon"), Disclosure.EPSILON),
        }

    @property
    def summed_models(self) -> tuple[ModelKind, ...]:
        """Those whose counts go into a masked total.

        In a plain study the coordinator knows how the personal models differ. An answer that only
        one of them gives would mark its site's counts in the total, however small they are.
        """
        study = self.study
        is_hidden = study.secure_aggregation or study.is_private
        is_marked = (study.spec.trains or study.has_personal_prior) and not is_hidden
        return tuple(kind for kind in self.models if kind != "personal" or not is_marked)

    def summands(self, site: str, reply: EvaluateReply, arrays: Arrays) -> dict[str, Real]:
        """A dense confusion matrix for each model."""
        shapes = self.summand_shapes(Layout({}, 0, {}))
        matrices = {kind: np.zeros(shape) for kind, shape in shapes.items()}
        if self.masking and site in self.masking.givers("counts"):
            for kind in self.summed_models:
                for true, guess, count in reply.confusion(kind).cells:
                    matrices[kind][true, guess] = count
        return matrices

    def summand_shapes(self, layout: Layout) -> Shapes:
        groups = self.study.prediction_task.groups
        return dict.fromkeys(self.summed_models, (groups, groups))


def pool_confusions(
    kind: ModelKind, replies: Iterable[EvaluateReply], totals: Mapping[str, Real]
) -> Confusion:
    """Adds up the counts that came in the clear, and the total of those that came masked."""
    dense = totals.get(kind, np.zeros((0, 0))).round().astype(int)
    cells = [(true, guess, int(dense[true, guess])) for true, guess in np.argwhere(dense).tolist()]
    return Confusion.total([Confusion(cells), *(reply.confusion(kind) for reply in replies)])


def is_pooled(replies: Iterable[EvaluateReply], totals: Mapping[str, Real]) -> bool:
    """Whether the scores follow from added counts, and not from the sites' finished scores."""
    has_total = any(total.any() for total in totals.values())
    return has_total or not any(reply.is_withheld and reply.scores for reply in replies)


def pooled_scores(
    kind: ModelKind,
    replies: Collection[EvaluateReply],
    totals: Mapping[str, Real],
    task: Task,
    train_counts: Sequence[int] | None = None,
) -> dict[str, Any]:
    """Without counts to add, they are the mean of the sites' scores, weighted by their images."""
    is_left_out = bool(totals) and kind not in totals  # Of `EvaluateQuery.summed_models`.
    if is_pooled(replies, totals) and not is_left_out:
        return task.scores(pool_confusions(kind, replies, totals), train_counts)
    own = [each for reply in replies if (each := reply.own_scores(kind, task))["images"]]
    found = task.scores(Confusion([])) | {"images": sum(each["images"] for each in own)}
    for name in HEADLINE:
        if told := [each for each in own if each[name] is not None]:
            found[name] = fmean([each[name] for each in told], [each["images"] for each in told])
    return found | {"mean_of_sites": True} if is_left_out and own else found


class OwnScores(Body):
    """A site's own `Table`."""

    scores: list[list[tuple[Score | None, Score | None, Score | None]]]
    images: list[Count]
    patients: list[Count]

    @classmethod
    def of(cls, table: Table) -> Self:
        scores = table.scores.round(6).astype(object)
        scores[np.isnan(table.scores)] = None
        return cls(
            scores=scores.tolist(), images=table.images.tolist(), patients=table.patients.tolist()
        )

    def fits(self, classes: int) -> bool:
        sizes = [*map(len, self.scores), len(self.images), len(self.patients)]
        return sizes == [*[len(SCORES)] * (classes + 2), classes + 1, classes + 1]

    def table(self) -> Table:
        return Table(*(np.array(each, float) for each in (self.scores, self.images, self.patients)))


class ScoreReply(Summed):
    kind: Kind
    # Whether its policy would let it send sums of projected features.
    offers_features: bool


class ScoreQuery(Query):
    """One `Question`. The first brings the model, and the later ones are about its outputs."""

    round: Count
    part: HeldOut
    question: Question
    # Asks only for what a calibration needs, in a form that may leave without masks.
    is_coarse: bool = False

    reply_type = ScoreReply

    def reply_fields(self) -> Mapping[str, Disclosure]:
        return dict.fromkeys(("kind", "offers_features"), Disclosure.METADATA)

    def reply_tensors(self, layout: Layout) -> Tensors:
        shapes = self.question.sent_shapes(len(self.study.classes), _edges(layout))
        if self.question.kind == "signals":
            return all_disclosing(shapes, Disclosure.PROJECTED_FEATURES)
        counts = Disclosure.COARSE_HISTOGRAMS if self.is_coarse else Disclosure.HISTOGRAMS
        return all_disclosing(shapes, counts)

    def given_shapes(self, layout: Layout) -> Shapes:
        if self.question.kind == "cases":
            return self.model_shapes(layout)
        return self.question.asked_shapes(len(self.study.classes), _edges(layout))

    def echo(self) -> dict[str, Any]:
        return {"kind": self.question.kind}


class SiteScoresReply(Body):
    # Of all test images, and then of each subgroup. `None` where the site withholds one.
    tables: list[OwnScores | None] = Field(default_factory=list, max_length=1 + MOST_SUBGROUPS)


class SiteScoresQuery(RoundQuery):
    """A site's own clinical scores on its test images, which it works out by itself."""

    calibration: Calibration | None
    subgroups: tuple[Subgroup, ...] = Field(default=(), max_length=MOST_SUBGROUPS)

    reply_type = SiteScoresReply
    is_maskable = False

    def reply_fields(self) -> Mapping[str, Disclosure]:
        return {"tables": Disclosure.OWN_SCORES}

    def echo(self) -> dict[str, Any]:
        return {}


def _edges(layout: Layout) -> int:
    edges = layout.given.get("edges")
    return 0 if edges is None else min(edges.shape[-1], MOST_EDGES)
