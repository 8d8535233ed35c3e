"""A round of training, and how updates add up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
from flwr.app import MessageType
from pydantic import Field

from fedprompt.common.files.storage import Array, Arrays, Shapes
from fedprompt.common.queries.base import (
    CONTRIBUTION_FIELDS,
    Contribution,
    Disclosure,
    Layout,
    RoundQuery,
    Tensors,
    all_disclosing,
)
from fedprompt.common.statistics.fixed_point import Real
from fedprompt.common.wire.masking import SiteName
from fedprompt.common.wire.messages import Body, Count, Digest, Label

Vectors = dict[Label, list[float]]

_NUMBERS = "numbers"
# These are products of counts, which would leave the range of a sum.
_SCALE = 2.0**-14


class Report(Body):
    """What a method says about a round. Only its spec's `measures` and `vectors` leave."""

    scores: dict[Label, float] = Field(default={}, max_length=16)
    vectors: dict[Label, Annotated[list[float], Field(max_length=256)]] = Field(
        default={}, max_length=16
    )
    codebook_digest: Digest | None = None


class TrainReply(Contribution):
    round: Count
    loss: float | None = None
    report: Report = Report()


class TrainQuery(RoundQuery):
    # For all sites, and for each site alone. Under masking all sites get those of all.
    vectors: Vectors = Field(default_factory=dict)
    site_vectors: dict[SiteName, Vectors] = Field(default_factory=dict)

    reply_type = TrainReply
    message_type = MessageType.TRAIN

    def reply_fields(self) -> Mapping[str, Disclosure]:
        spec = self.study.spec
        return {
            **CONTRIBUTION_FIELDS,
            **dict.fromkeys(("round", "report.codebook_digest"), Disclosure.METADATA),
            "loss": Disclosure.TRAINING_METRICS,
            **{f"report.scores.{name}": Disclosure.TRAINING_METRICS for name in spec.measures},
            **{f"report.vectors.{name}": Disclosure.UPDATE for name in spec.vectors},
        }

    def reply_tensors(self, layout: Layout) -> Tensors:
        return all_disclosing(layout.model, Disclosure.UPDATE)

    def summand_shapes(self, layout: Layout) -> Shapes:
        """Those of `UpdateSums.arrays`."""
        rows = sum(shape[0] for shape in layout.model.values())
        return layout.model | {_NUMBERS: (3 + 2 * len(self.study.spec.measures) + rows,)}


class Bucket(NamedTuple):
    """A part of the model that is averaged with weights of its own: a tensor, or a row of one."""

    tensor: str
    row: int | None = None


class Weighted(NamedTuple):
    """A site's share of a mean."""

    value: Array
    weight: float


Buckets = dict[Bucket, Weighted]


@dataclass(frozen=True)
class UpdateSums:
    """An update as numbers that add up: one site's, or the total of all."""

    # Each tensor's difference from the model, times the weight of its row.
    moves: Mapping[str, Real]
    weights: Mapping[str, Real]
    examples: float
    # These two are weighted by `examples`.
    batches: float
    loss: float
    # (measures, 2): each one's value and 1, or two zeros.
    measures: Real

    @classmethod
    def of(cls, query: TrainQuery, model: Arrays, reply: TrainReply, own: Buckets) -> "UpdateSums":
        moves = {name: np.zeros(value.shape) for name, value in model.items()}
        weights = {name: np.zeros(len(value)) for name, value in model.items()}
        for (name, row), (value, weight) in own.items():
            rows = slice(None) if row is None else row
            moves[name][rows] = weight * (value.astype(float) - model[name][rows])
            weights[name][rows] = weight
        size, scores = reply.examples, reply.report.scores
        told = [(scores.get(name, 0), name in scores) for name in query.study.spec.measures]
        batches = query.study.training.batches_for(size)
        return cls(moves, weights, size, size * batches, size * (reply.loss or 0), np.array(told))

    def arrays(self) -> dict[str, Real]:
        scalars = [self.examples, self.batches, self.loss]
        rows = [self.weights[name] for name in sorted(self.moves)]
        return {**self.moves, _NUMBERS: _SCALE * np.hstack([scalars, *self.measures, *rows])}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Real], measures: Sequence[str]) -> "UpdateSums":
        moves = {name: arrays[name] for name in sorted(arrays) if name != _NUMBERS}
        ends = np.cumsum([3, 2 * len(measures), *map(len, moves.values())])
        (examples, batches, loss), told, *rows = np.split(arrays[_NUMBERS] / _SCALE, ends[:-1])
        weights = dict(zip(moves, rows, strict=True))
        return cls(moves, weights, examples, batches, loss, told.reshape(-1, 2))

    def averaged(self, model: Arrays) -> Arrays:
        """A row that no site gave a weight stays as it is."""
        found = {}
        for name, start in model.items():
            weights = self.weights[name].reshape(-1, *[1] * (start.ndim - 1))
            mean = (weights * start + self.moves[name]) / np.where(weights > 0, weights, 1)
            found[name] = np.where(weights > 0, mean, start).astype(np.float32)
        return found
