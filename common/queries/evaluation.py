"""The queries that score a model: confusion counts, and what clinical scores need."""

from collections.abc import Iterable, Mapping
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
from fedprompt.common.statistics.evidence.assessing import Table
from fedprompt.common.statistics.evidence.questions import MOST_EDGES, SCORES, Kind, Question
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.tasks.scores import Confusion
from fedprompt.common.wire.messages import Body, Count, Score, Scores, Summed

ModelKind = Literal["global", "personal", "zero_shot"]
MODEL_KINDS: tuple[ModelKind, ...] = ("global", "personal", "zero_shot")


class EvaluateReply(Body):
    round: Count
    # Where the counts may not leave, or leave only under a mask, there may be scores.
    confusions: dict[ModelKind, list[tuple[Count, Count, Count]]] | None = None
    scores: dict[ModelKind, Scores] = Field(default_factory=dict)

    @property
    def is_withheld(self) -> bool:
        return self.confusions is None

    def confusion(self, kind: ModelKind) -> Confusion:
        return Confusion((self.confusions or {}).get(kind, []))


class EvaluateQuery(RoundQuery):
    part: Literal["validation", "test"]
    models: tuple[ModelKind, ...]

    reply_type = EvaluateReply
    message_type = MessageType.EVALUATE

    def reply_fields(self) -> Mapping[str, Disclosure]:
        return {
            "round": Disclosure.METADATA,
            "confusions": Disclosure.CONFUSION_COUNTS,
            "scores": Disclosure.OWN_SCORES,
        }

    def summands(self, site: str, reply: EvaluateReply, arrays: Arrays) -> dict[str, Real]:
        """A dense confusion matrix for each model."""
        shapes = self.summand_shapes(Layout({}, 0, {}))
        matrices = {kind: np.zeros(shape) for kind, shape in shapes.items()}
        if self.masking and site in self.masking.givers("counts"):
            for kind in self.models:
                for true, guess, count in reply.confusion(kind).cells:
                    matrices[kind][true, guess] = count
        return matrices

    def summand_shapes(self, layout: Layout) -> Shapes:
        groups = self.study.prediction_task.groups
        return dict.fromkeys(self.models, (groups, groups))


def pool_confusions(
    kind: ModelKind, replies: Iterable[EvaluateReply], totals: Mapping[str, Real]
) -> Confusion:
    """Adds up the counts that came in the clear, and the total of those that came masked."""
    dense = totals.get(kind, np.zeros((0, 0))).round().astype(int)
    cells = [(true, guess, int(dense[true, guess])) for true, guess in np.argwhere(dense).tolist()]
    return Confusion.total([Confusion(cells), *(reply.confusion(kind) for reply in replies)])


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
    own: OwnScores | None = None


class ScoreQuery(Query):
    """One `Question`. The first brings the model, and the later ones are about its outputs."""

    round: Count
    part: Literal["validation", "test"]
    question: Question

    reply_type = ScoreReply

    def reply_fields(self) -> Mapping[str, Disclosure]:
        metadata = dict.fromkeys(("kind", "offers_features"), Disclosure.METADATA)
        return metadata | {"own": Disclosure.OWN_SCORES}

    def reply_tensors(self, layout: Layout) -> Tensors:
        shapes = self.question.sent_shapes(len(self.study.classes), _edges(layout))
        has_features = self.question.kind == "signals"
        return all_disclosing(
            shapes, Disclosure.PROJECTED_FEATURES if has_features else Disclosure.HISTOGRAMS
        )

    def given_shapes(self, layout: Layout) -> Shapes:
        if self.question.kind == "cases":
            return layout.model
        return self.question.asked_shapes(len(self.study.classes), _edges(layout))

    def echo(self) -> dict[str, Any]:
        return {"kind": self.question.kind}


def _edges(layout: Layout) -> int:
    edges = layout.given.get("edges")
    return 0 if edges is None else min(edges.shape[-1], MOST_EDGES)
