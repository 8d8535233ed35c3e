"""What all methods share as Flower strategies: messages out, screened replies in."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedprompt.common.files.storage import Arrays
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.settings.study import Study
from fedprompt.common.statistics.summands import Bucket, Buckets, Weighted
from fedprompt.common.tasks.scores import HEADLINE, Confusion
from fedprompt.common.wire.messages import (
    MODEL_KINDS,
    EvaluateReply,
    EvaluateRequest,
    TrainReply,
    TrainRequest,
    from_record,
    pack,
    to_record,
)
from fedprompt.strategies.aggregation import robust
from fedprompt.strategies.aggregation.plain import Aggregator
from fedprompt.strategies.results import Evaluation, Training
from fedprompt.strategies.roster import Roster
from fedprompt.strategies.screening import (
    Refusal,
    RefusedError,
    Update,
    check_evaluation,
    check_update,
    opened,
)

Vectors = dict[str, list[float]]
# For each site that was asked, its reply, if any.
Replies = Mapping[str, Message | None]


class PromptStrategy(Strategy):
    """Averages by sample count. A method overrides the hooks in the first half of this class.

    All that it keeps between calls is what a checkpoint holds.
    """

    def __init__(
        self,
        study: Study,
        study_id: str,
        roster: Roster,
        codebook: Codebook | None = None,
        aggregator: Aggregator | None = None,
    ) -> None:
        self.study = study.shareable()
        self.settings: Any = self.study.method_settings
        self.study_id = study_id
        self.roster = roster
        self.codebook = codebook
        self.aggregator = aggregator or robust.aggregator_for(study.robust)
        self.model: Arrays = {}
        # The global model's latest step, where the study uses server momentum.
        self.velocity: Arrays = {}

    def begin_round(self, server_round: int) -> Vectors:
        """The named vectors for all sites. It is called again if more are invited to the round."""
        return {}

    def instruct(self, server_round: int, site: str) -> tuple[Arrays, Vectors]:
        """The prompts that a site gets to train with, and the vectors for it alone."""
        return self.model, {}

    def expected(self) -> Arrays:
        """An update must have tensors of these names and shapes."""
        return self.model

    def check(self, server_round: int, update: Update) -> None:
        """Raises `RefusedError` for an update that breaks one of the method's own rules."""

    def buckets(self, update: Update) -> Buckets:
        """A site's share of each part of the model."""
        weight = update.reply.examples
        return {Bucket(name): Weighted(value, weight) for name, value in update.arrays.items()}

    def combine(self, server_round: int, updates: Sequence[Update]) -> Arrays | None:
        """The sites' joint prompts, or `None` if the global model is to stay as it is."""
        return self.aggregator.averaged(map(self.buckets, updates), self.model)

    def describe(self, server_round: int, updates: Sequence[Update]) -> dict[str, Any]:
        """What the round's record says of the method, as JSON: by default its measures' means."""
        details = {}
        for name in self.study.spec.measures:
            told = [u.reply.report.scores[name] for u in updates if name in u.reply.report.scores]
            details[name] = fmean(told) if told else None
        return details

    def wants_validation(self, server_round: int) -> bool:
        """Round 0 is the state before any training."""
        period = self.study.validation_period
        is_due = server_round % period == 0 and (server_round > 0 or period == 1)
        return is_due or server_round == self.study.rounds

    def end_round(self, server_round: int, validation: Evaluation | None) -> None:
        """Also called for round 0."""

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        """What a checkpoint must hold besides the global model, its velocity and the roster."""
        return {}, {}

    def load_state(self, arrays: Arrays, values: dict[str, Any]) -> None:
        """Undoes `state`."""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """`config["sites"]` names the sites to ask; without it, all connected ones are asked."""
        self.model = from_record(arrays)
        for_all, messages = self.begin_round(server_round), []
        for site in self._invited(config):
            prompts, own = self.instruct(server_round, site)
            request = TrainRequest(**self._heading(server_round, site), vectors=for_all | own)
            content = pack(request, prompts)
            messages.append(Message(content, self.roster.nodes[site], MessageType.TRAIN))
        return messages

    def trained(self, server_round: int, replies: Replies) -> Training:
        """With fewer than `min_sites` good updates it changes nothing, and more can be asked."""
        updates, refused = [], {}
        for site in sorted(replies):  # The order of arrival must not reach a sum.
            try:
                updates.append(self._screened(server_round, site, replies[site]))
            except RefusedError as error:
                refused[site] = error.reason
        if len(updates) < self.study.min_sites:
            return Training(updates, refused)
        clipped = self._clipped(server_round, updates)
        bounded = [replace(u, arrays=clipped.get(u.site, u.arrays)) for u in updates]
        if (combined := self.combine(server_round, bounded)) is not None:
            sizes, training = [update.reply.examples for update in updates], self.study.training
            batches = sum(n * math.ceil(n / training.batch_size_for(n)) for n in sizes)
            self.advance(combined, batches / sum(sizes))
        details = self.describe(server_round, updates)
        for update in updates:
            self.roster.members[update.site].accepted_round = server_round
        # What a reference's sites hand over serves only to fill the run's model file.
        values = 0 if self.study.spec.reference else sum(a.size for a in self.expected().values())
        return Training(updates, refused, True, list(clipped), values, details)

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """`config` may also name the `models` to score, and ask for the `test`."""
        question: dict[str, Any] = {
            "part": "test" if config.get("test") else "validation",
            "classes": self.study.classes,
            "models": config.get("models", ["global", "personal"]),
        }
        prompts = from_record(arrays)
        return [
            Message(
                pack(EvaluateRequest(**self._heading(server_round, site), **question), prompts),
                self.roster.nodes[site],
                MessageType.EVALUATE,
            )
            for site in self._invited(config)
        ]

    def evaluated(self, server_round: int, replies: Replies) -> Evaluation:
        good, refused = {}, {}
        for site in sorted(replies):
            try:
                reply, _ = opened(replies[site], EvaluateReply)
                check_evaluation(reply, server_round, self.study.prediction_task)
                good[site] = reply
            except RefusedError as error:
                refused[site] = error.reason
        pooled = {
            kind: self.aggregator.total(Confusion, (r.statistic(kind) for r in good.values()))
            for kind in MODEL_KINDS
        }
        return Evaluation(good, refused, pooled)

    # The same results in the forms that Flower's own loop takes.

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        training = self.trained(server_round, self._by_site(replies))
        if not training.is_applied:
            return None, None
        return to_record(self.model), MetricRecord({"accepted": len(training.updates)})

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        validation = self.evaluated(server_round, self._by_site(replies))
        self.end_round(server_round, validation)
        scores = self.study.prediction_task.scores(validation.pooled["global"])
        return MetricRecord({name: scores[name] for name in HEADLINE}) if scores["images"] else None

    def summary(self) -> None:
        logging.getLogger("flwr").info("%s: %s", self.study.spec.title, self.settings)

    def check_heading(self, server_round: int, site: str, reply: TrainReply) -> None:
        """What can be checked of a masked update too."""
        if self.study.is_private:  # Its epsilon is spent whether or not the update is of use.
            if reply.epsilon is None:
                raise RefusedError(Refusal.NOT_PRIVATE)
            self.roster.members[site].has_spent(reply.epsilon)
        if reply.round != server_round:
            raise RefusedError(Refusal.STALE)
        if reply.fingerprint != self.roster.fingerprint:
            raise RefusedError(Refusal.WRONG_BACKBONE)
        # Prompts that were trained towards other anchors do not belong in this average.
        if self.codebook and reply.report.codebook_digest != self.codebook.digest:
            raise RefusedError(Refusal.WRONG_CODEBOOK)

    def _screened(self, server_round: int, site: str, message: Message | None) -> Update:
        update = Update(site, *opened(message, TrainReply))
        self.check_heading(server_round, site, update.reply)
        check_update(update, self.expected())
        self.check(server_round, update)
        return update

    def _clipped(self, server_round: int, updates: Sequence[Update]) -> dict[str, Arrays]:
        if self.study.robust.max_norm is None:
            return {}
        sent = {update.site: update.arrays for update in updates}
        starts = {site: self.instruct(server_round, site)[0] for site in sent}
        return robust.clipped(sent, starts, self.study.robust.max_norm)

    def advance(self, combined: Arrays, batches: float) -> None:
        """`batches` is the sites' mean number in an epoch, weighted by their sizes."""
        if self.study.training.server_momentum:
            momentum = self._momentum(batches)
            for name, step in self.velocity.items():
                # What no site has moved, such as the tokens of an absent class, stays bit-equal.
                moved = combined[name] != self.model[name]
                combined[name] = np.where(moved, combined[name] + momentum * step, combined[name])
            self.velocity = {name: combined[name] - held for name, held in self.model.items()}
        self.model = combined

    def _momentum(self, batches: float) -> float:
        """A longer round has done by itself what the momentum would add, and would overshoot."""
        training = self.study.training
        if training.server_momentum_steps is None:
            return training.server_momentum
        excess = max(1.0, training.epochs * batches / training.server_momentum_steps)
        return math.pow(training.server_momentum, excess)

    def _invited(self, config: ConfigRecord) -> list[str]:
        return cast(list[str], config.get("sites", sorted(self.roster.nodes)))

    def _by_site(self, replies: Iterable[Message]) -> Replies:
        sites = {node: site for site, node in self.roster.nodes.items()}
        return {sites[reply.metadata.src_node_id]: reply for reply in replies}

    def _heading(self, server_round: int, site: str) -> dict[str, Any]:
        return {
            "study_id": self.study_id,
            "study": self.study,
            "codebook": self.codebook,
            "round": server_round,
            "base_round": self.roster.members[site].accepted_round,
        }
