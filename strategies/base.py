"""Federated averaging as a Flower strategy, with hooks for what a method does differently."""

import logging
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from statistics import fmean
from typing import Any, cast

import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy

from fedprompt.common.errors import InputError
from fedprompt.common.files.storage import Arrays, shapes_of
from fedprompt.common.language.codebook import Codebook
from fedprompt.common.queries.base import RoundQuery
from fedprompt.common.queries.evaluation import (
    MODEL_KINDS,
    EvaluateQuery,
    EvaluateReply,
    ModelKind,
    pooled_scores,
)
from fedprompt.common.queries.training import (
    Bucket,
    Buckets,
    TrainQuery,
    UpdateSums,
    Vectors,
    Weighted,
)
from fedprompt.common.settings.study import Study
from fedprompt.common.tasks.scores import HEADLINE
from fedprompt.common.wire.messages import from_record, pack, to_record
from fedprompt.strategies import aggregation
from fedprompt.strategies.roster import Roster
from fedprompt.strategies.screening import (
    Refusal,
    RefusedError,
    ScreenedMessage,
    SiteReply,
    Update,
    all_finite,
    check_reply,
    open_reply,
)


class PromptStrategy(Strategy):
    """Averages by sample count. A method overrides the hooks in the first half of this class.

    All that it keeps between calls is what a checkpoint holds.
    """

    def __init__(
        self, study: Study, study_id: str, roster: Roster, codebook: Codebook | None = None
    ) -> None:
        self.study = study.shareable()
        self.settings: Any = self.study.method_settings
        self.study_id = study_id
        self.roster = roster
        self.codebook = codebook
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
        """A site's share of each part of the model.

        Under masking the site itself calls this, on a roster that has no other site.
        """
        weight = update.reply.examples
        return {Bucket(name): Weighted(value, weight) for name, value in update.arrays.items()}

    def combine(self, server_round: int, updates: Sequence[Update]) -> Arrays | None:
        """The weighted mean of each bucket, or `None` if the global model is to stay as it is."""
        if total := self._masked_total(updates):
            return total.averaged(self.model)
        return aggregation.average(map(self.buckets, updates), self.model, self.study.robust)

    def describe(self, server_round: int, updates: Sequence[Update]) -> dict[str, Any]:
        """What the round's record says of the method, as JSON. A masked study does not ask."""
        return self.mean_measures(updates)

    def wants_validation(self, server_round: int) -> bool:
        """Round 0 is the state before any training."""
        period = self.study.validation_period
        is_due = server_round % period == 0 and (server_round > 0 or period == 1)
        return is_due or server_round == self.study.rounds

    def end_round(self, server_round: int, scores: Mapping[str, Any] | None) -> None:
        """With the pooled validation scores, if the round has any. Also called for round 0."""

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
        query = self.train_query(server_round, self.begin_round(server_round))
        invited, is_masked = self._invited(config), self.study.secure_aggregation
        told = {
            site: self.instruct(server_round, site)
            for site in (self.roster.members if is_masked else invited)
        }
        vectors = {site: own for site, (_, own) in told.items() if own}
        messages = []
        for site in invited:
            prompts = told[site][0]
            # Masks cancel only if all sites were shown the same.
            if is_masked and any((prompts[k] != v).any() for k, v in self.model.items()):
                raise InputError("secure_aggregation needs the same prompts for every site.")
            shown = {name: own for name, own in vectors.items() if is_masked or name == site}
            own = query.model_copy(update={"site_vectors": shown})
            messages.append(self._message(site, own, prompts))
        return messages

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        """The new model, with the mean `loss` if it is known and the `clipped` sites' nodes.

        With fewer than `min_sites` good updates it changes nothing.
        """
        check = partial(self.check_update, server_round)
        updates = self._screen(replies, self.train_query(server_round), check)
        if len(updates) < self.study.min_sites:
            return None, None
        clipped = self._clip(server_round, updates)
        bounded = [replace(u, own_arrays=clipped.get(u.site, u.own_arrays)) for u in updates]
        batches, loss = self._mean_batches_and_loss(updates)
        if (combined := self.combine(server_round, bounded)) is not None:
            self._step(combined, batches)
        for update in updates:
            self.roster.members[update.site].accepted_round = server_round
        metrics = MetricRecord({"clipped": [self.roster.nodes.get(site, 0) for site in clipped]})
        if loss is not None:
            metrics["loss"] = loss
        return to_record(self.model), metrics

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """`config` may also name the `models` to score, and ask for the `test`."""
        models = cast(list[ModelKind], config.get("models", ["global", "personal"]))
        query = self.evaluate_query(server_round, models, bool(config.get("test")))
        prompts = from_record(arrays)
        return [self._message(site, query, prompts) for site in self._invited(config)]

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        """The global model's pooled scores, which end the round."""
        found = self._screen(replies, self.evaluate_query(server_round), self.check_evaluation)
        good, totals = [each.reply for each in found], found[0].totals if found else {}
        scores = pooled_scores("global", good, totals, self.study.prediction_task)
        self.end_round(server_round, scores)
        known = {name: scores[name] for name in HEADLINE if scores[name] is not None}
        return MetricRecord(known) if known else None

    def summary(self) -> None:
        logging.getLogger("flwr").info("%s: %s", self.study.spec.title, self.settings)

    def train_query(self, server_round: int, vectors: Vectors | None = None) -> TrainQuery:
        return TrainQuery(**self._heading(), round=server_round, vectors=vectors or {})

    def evaluate_query(
        self, server_round: int, models: Sequence[ModelKind] = ("global",), is_test: bool = False
    ) -> EvaluateQuery:
        question: dict[str, Any] = {"part": "test" if is_test else "validation", "models": models}
        return EvaluateQuery(**self._heading(), round=server_round, **question)

    def check_update(self, server_round: int, update: Update) -> None:
        """Raises `RefusedError` for an update that must not be averaged."""
        reply, report = update.reply, update.reply.report
        if not update.is_masked:
            if reply.examples == 0:
                raise RefusedError(Refusal.NO_SAMPLES)
            if shapes_of(update.arrays) != shapes_of(self.expected()):
                raise RefusedError(Refusal.WRONG_SHAPE)
            numbers = [reply.loss or 0, *report.scores.values()]
            numbers += [value for vector in report.vectors.values() for value in vector]
            if not all(map(math.isfinite, numbers)) or not all_finite(update.arrays):
                raise RefusedError(Refusal.NOT_FINITE)
        self.check(server_round, update)

    def check_evaluation(self, found: SiteReply[EvaluateReply]) -> None:
        task = self.study.prediction_task
        if not all(task.fits(found.reply.confusion(kind)) for kind in MODEL_KINDS):
            raise RefusedError(Refusal.WRONG_CLASSES)

    def mean_measures(self, updates: Sequence[Update]) -> dict[str, Any]:
        """Each of the method's `measures`, over the sites that report it."""
        names = self.study.spec.measures
        if total := self._masked_total(updates):
            pairs = zip(names, total.measures.tolist(), strict=True)
            return {name: value / sites if sites else None for name, (value, sites) in pairs}
        reports = [update.reply.report.scores for update in updates]
        told = {name: [each[name] for each in reports if name in each] for name in names}
        return {name: fmean(values) if values else None for name, values in told.items()}

    def _masked_total(self, updates: Sequence[Update]) -> UpdateSums | None:
        if not updates or not updates[0].is_masked:
            return None
        return UpdateSums.from_arrays(updates[0].totals, list(self.study.spec.measures))

    def _mean_batches_and_loss(self, updates: Sequence[Update]) -> tuple[float, float | None]:
        """Both are weighted by the sites' sizes."""
        if total := self._masked_total(updates):
            loss = None if self.study.is_private else float(total.loss / total.examples)
            return total.batches / total.examples, loss
        sizes = [update.reply.examples for update in updates]
        batches = sum(size * self.study.training.batches_for(size) for size in sizes) / sum(sizes)
        told = [(u.reply.loss, u.reply.examples) for u in updates if u.reply.loss is not None]
        images = sum(size for _, size in told)
        return batches, sum(loss * (size / images) for loss, size in told) if told else None

    def _screen(
        self, replies: Iterable[Message], query: RoundQuery, check: Callable[[Any], None]
    ) -> list[SiteReply[Any]]:
        """The good replies in order of name: the order of arrival must not reach a sum."""
        sites, found = {node: site for site, node in self.roster.nodes.items()}, []
        for message in replies:
            if isinstance(message, ScreenedMessage):
                found.append(message.opened)
                continue
            with suppress(RefusedError):  # Flower's own loop hands over the messages as they came.
                site = sites[message.metadata.src_node_id]
                opened = SiteReply(site, *open_reply(message, query.reply_type))
                check_reply(query, site, opened.reply, self.roster)
                check(opened)
                found.append(opened)
        return sorted(found, key=lambda each: each.site)

    def _clip(self, server_round: int, updates: Sequence[Update]) -> dict[str, Arrays]:
        if self.study.robust.max_norm is None:
            return {}
        sent = {update.site: update.arrays for update in updates}
        starts = {site: self.instruct(server_round, site)[0] for site in sent}
        return aggregation.clip_updates(sent, starts, self.study.robust.max_norm)

    def _step(self, combined: Arrays, batches: float) -> None:
        """Adds server momentum. A long round does by itself what that would add, so it fades."""
        training = self.study.training
        if momentum := training.server_momentum:
            if training.server_momentum_steps is not None:
                momentum **= max(1.0, training.epochs * batches / training.server_momentum_steps)
            for name, step in self.velocity.items():
                # What no site has moved, such as the tokens of an absent class, stays bit-equal.
                moved = combined[name] != self.model[name]
                combined[name] = np.where(moved, combined[name] + momentum * step, combined[name])
            self.velocity = {name: combined[name] - held for name, held in self.model.items()}
        self.model = combined

    def _invited(self, config: ConfigRecord) -> list[str]:
        return cast(list[str], config.get("sites", sorted(self.roster.nodes)))

    def _message(self, site: str, query: RoundQuery, prompts: Arrays) -> Message:
        query = query.model_copy(update={"base_round": self.roster.members[site].accepted_round})
        return Message(pack(query, prompts), self.roster.nodes[site], query.message_type)

    def _heading(self) -> dict[str, Any]:
        return {"study_id": self.study_id, "study": self.study, "codebook": self.codebook}


def new_strategy(
    study: Study, study_id: str, roster: Roster, codebook: Codebook | None
) -> PromptStrategy:
    kind: type[PromptStrategy] = resolve_name(study.spec.strategy)
    return kind(study, study_id, roster, codebook)
