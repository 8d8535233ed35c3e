"""What all methods share as Flower strategies: messages out, screened replies in."""

import logging
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MessageType, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedprompt.common import metrics
from fedprompt.common.files.storage import Arrays
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.messages import (
    EvaluateReply,
    EvaluateRequest,
    TrainReply,
    TrainRequest,
    digests,
    from_record,
    pack,
    to_record,
)
from fedprompt.strategies import robust
from fedprompt.strategies.reduction import Reduce
from fedprompt.strategies.roster import Roster
from fedprompt.strategies.screening import (
    Refusal,
    RefusedError,
    Update,
    check_evaluation,
    check_update,
    opened,
)


@dataclass
class Training:
    """How the latest call of `aggregate_train` went."""

    updates: list[Update] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    clipped: list[str] = field(default_factory=list)
    # Of each site's tensors as they arrived, to compare with its audit log.
    digests: dict[str, dict[str, str]] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)

    def loss(self) -> float | None:
        """The mean for an image, over the sites that tell theirs."""
        told = [(u.reply.loss, u.reply.examples) for u in self.updates if u.reply.loss is not None]
        total = sum(examples for _, examples in told)
        return sum(loss * (examples / total) for loss, examples in told) if told else None


@dataclass
class Evaluation:
    """How the latest call of `aggregate_evaluate` went."""

    replies: dict[str, EvaluateReply] = field(default_factory=dict)
    refused: dict[str, str] = field(default_factory=dict)


class PromptStrategy(Strategy):
    """Averages by sample count. A method overrides the hooks in the first half of this class.

    `config["sites"]` names the sites to ask; without it, all connected ones are asked.
    """

    def __init__(
        self,
        study: Study,
        study_id: str,
        roster: Roster,
        codebook: Codebook | None = None,
        reduce: Reduce | None = None,
    ) -> None:
        self.study = study.shareable()
        self.study_id = study_id
        self.roster = roster
        self.codebook = codebook
        self.reduce = reduce or robust.reducer(study.robust)
        self.model: Arrays = {}
        # The global model's latest step, where the study uses server momentum.
        self.velocity: Arrays = {}
        self.training = Training()
        self.evaluation = Evaluation()
        self._asked: dict[int, str] = {}
        self._asked_for: tuple[str, int] | None = None
        self._classes = study.classes
        self._part = ""

    def begin_round(self, server_round: int) -> None:
        """Called before sites are instructed, and again if more are invited to the same round."""

    def instruct(self, server_round: int, site: str) -> tuple[Arrays, dict[str, list[float]]]:
        """The prompts and the named vectors that a site gets to train with."""
        return self.model, {}

    def expected(self) -> Arrays:
        """An update must have tensors of these names and shapes."""
        return self.model

    def check(self, server_round: int, update: Update) -> None:
        """Raises `RefusedError` for an update that breaks one of the method's own rules."""

    def combine(self, server_round: int, updates: Sequence[Update]) -> Arrays | None:
        """The sites' joint prompts, or `None` if the global model is to stay as it is."""
        weights = [update.reply.examples for update in updates]
        return {
            name: self.reduce([update.arrays[name] for update in updates], weights, reference)
            for name, reference in self.model.items()
        }

    def describe(self, updates: Sequence[Update]) -> dict[str, Any]:
        """What the round's record says about the method, as JSON."""
        return {}

    def upload_values(self) -> int:
        """How many numbers a site has sent in the latest round."""
        return sum(array.size for array in self.training.updates[0].arrays.values())

    def wants_validation(self, server_round: int) -> bool:
        """Round 0 is the state before any training."""
        period = self.study.validation_period
        is_due = server_round % period == 0 and (server_round > 0 or period == 1)
        return is_due or server_round == self.study.rounds

    def validated(self, server_round: int, macro_f1: float | None) -> None:
        """Hears the global model's validation score after each round, and as round 0 before."""

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        """What a checkpoint must hold besides the global model, its velocity and the roster."""
        return {}, {}

    def load_state(self, arrays: Arrays, values: dict[str, Any]) -> None:
        """Undoes `state`."""

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        self.model = from_record(arrays)
        self.begin_round(server_round)
        messages = []
        for site in self._ask(MessageType.TRAIN, server_round, config):
            prompts, vectors = self.instruct(server_round, site)
            request = TrainRequest(**self._heading(server_round, site), vectors=vectors)
            content = pack(request, prompts)
            messages.append(Message(content, self.roster.nodes[site], MessageType.TRAIN))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """With fewer than `min_sites` good updates it changes nothing, and more can be asked."""
        self.training = Training()
        updates = self.training.updates
        for site, message in self._by_site(replies):
            try:
                update = Update(site, *opened(message, TrainReply))
                self._note_privacy(update)
                check_update(update, server_round, self.roster.fingerprint, self.expected())
                self.check(server_round, update)
                updates.append(update)
            except RefusedError as error:
                self.training.refused[site] = error.reason
        if len(updates) < self.study.min_sites:
            return None, None
        self.training.digests = {update.site: digests(update.arrays) for update in updates}
        if (combined := self.combine(server_round, self._bounded(server_round))) is not None:
            self._advance(combined)
        self.training.details = self.describe(updates)
        for update in updates:
            self.roster.members[update.site].accepted_round = server_round
        outcome = MetricRecord({"examples": sum(update.reply.examples for update in updates)})
        if (loss := self.training.loss()) is not None:
            outcome["loss"] = loss
        return to_record(self.model), outcome

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """`config` may also name the `part`, the `classes` and the `models` to score."""
        question: dict[str, Any] = {
            "part": config.get("part", "validation"),
            "classes": config.get("classes", self.study.classes),
            "models": config.get("models", ["global", "personal"]),
        }
        self._part, self._classes = question["part"], tuple(question["classes"])
        prompts = from_record(arrays)
        return [
            Message(
                pack(EvaluateRequest(**self._heading(server_round, site), **question), prompts),
                self.roster.nodes[site],
                MessageType.EVALUATE,
            )
            for site in self._ask(f"evaluate {self._part}", server_round, config)
        ]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        self.evaluation = Evaluation()
        for site, message in self._by_site(replies):
            try:
                reply, _ = opened(message, EvaluateReply)
                check_evaluation(reply, server_round, len(self._classes))
                self.evaluation.replies[site] = reply
            except RefusedError as error:
                self.evaluation.refused[site] = error.reason
        counts = [reply.counts("global") for reply in self.evaluation.replies.values()]
        scores = metrics.scores(metrics.pool(counts), self._classes, [""] * len(self._classes))
        if self._part == "validation":
            self.validated(server_round, scores["macro_f1"])
        if not scores["images"]:
            return None
        return MetricRecord({name: scores[name] for name in metrics.HEADLINE})

    def summary(self) -> None:
        settings = getattr(self.study, self.study.section, "no settings")
        logging.getLogger("flwr").info("%s: %s", type(self).__name__, settings)

    def _note_privacy(self, update: Update) -> None:
        """A site has spent its epsilon whether or not its update is of use."""
        if self.study.is_private:
            if update.reply.epsilon is None:
                raise RefusedError(Refusal.NOT_PRIVATE)
            self.roster.members[update.site].has_spent(update.reply.epsilon)

    def _bounded(self, server_round: int) -> list[Update]:
        updates = self.training.updates
        if self.study.robust.max_norm is None:
            return updates
        sent = {update.site: update.arrays for update in updates}
        starts = {site: self.instruct(server_round, site)[0] for site in sent}
        clipped = robust.clipped(sent, starts, self.study.robust.max_norm)
        self.training.clipped = list(clipped)
        return [replace(u, arrays=clipped.get(u.site, u.arrays)) for u in updates]

    def _advance(self, combined: Arrays) -> None:
        if self.study.training.server_momentum:
            momentum = self._momentum()
            for name, step in self.velocity.items():
                # What no site has moved, such as the tokens of an absent class, stays bit-equal.
                moved = combined[name] != self.model[name]
                combined[name] = np.where(moved, combined[name] + momentum * step, combined[name])
            self.velocity = {name: combined[name] - held for name, held in self.model.items()}
        self.model = combined

    def _momentum(self) -> float:
        """A longer round has done by itself what the momentum would add, and would overshoot."""
        training = self.study.training
        if training.server_momentum_steps is None:
            return training.server_momentum
        sizes = [update.reply.examples for update in self.training.updates]
        batches = sum(n * math.ceil(n / training.batch_size_for(n)) for n in sizes) / sum(sizes)
        excess = max(1.0, training.epochs * batches / training.server_momentum_steps)
        return math.pow(training.server_momentum, excess)

    def _ask(self, task: str, server_round: int, config: ConfigRecord) -> list[str]:
        if self._asked_for != (task, server_round):
            self._asked_for, self._asked = (task, server_round), {}
        sites = cast(list[str], config.get("sites", sorted(self.roster.nodes)))
        self._asked |= {self.roster.nodes[site]: site for site in sites}
        return sites

    def _by_site(self, replies: Iterable[Message]) -> Iterator[tuple[str, Message | None]]:
        """One reply for each site asked, by name: the order of arrival must not reach a sum."""
        first: dict[int, Message] = {}
        for message in replies:
            first.setdefault(message.metadata.src_node_id, message)
        for node, site in sorted(self._asked.items(), key=lambda item: item[1]):
            yield site, first.get(node)

    def _heading(self, server_round: int, site: str) -> dict[str, Any]:
        return {
            "study_id": self.study_id,
            "study": self.study,
            "codebook": self.codebook,
            "round": server_round,
            "base_round": self.roster.members[site].accepted_round,
        }
