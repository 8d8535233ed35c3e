"""The round loop. Flower's own, `Strategy.start`, cannot resume a study."""

import time
from collections.abc import Sequence
from typing import Any

from flwr.app import ConfigRecord, Message

from fedprompt.common.errors import RunError, listing
from fedprompt.common.wire.messages import Failure, ModelKind, Part, to_record
from fedprompt.server import records
from fedprompt.server.exchange import Exchange
from fedprompt.server.handshake import Handshake
from fedprompt.server.run_folder import Checkpoint, RunFolder
from fedprompt.strategies.base import Evaluation, PromptStrategy, Training
from fedprompt.strategies.registry import STRATEGIES
from fedprompt.strategies.roster import Roster
from fedprompt.strategies.screening import Refusal

# A study that goes on waits so long for its sites. One that is down must not hold up the rest.
_RETURN_SECONDS = 15


class RoundLoop:
    def __init__(self, folder: RunFolder, exchange: Exchange) -> None:
        self.folder = folder
        self.exchange = exchange
        self.info = folder.info()
        self.study = self.info.study
        self.resumed = folder.checkpoint()
        self.roster = Roster.from_state(self.resumed.roster) if self.resumed else Roster()
        self.handshake = Handshake(self.info, self.roster, exchange, is_opening=not self.resumed)
        self.strategy = self._strategy()

    def _strategy(self) -> PromptStrategy:
        info = self.info
        return STRATEGIES[info.study.method](info.study, info.id, self.roster, info.codebook)

    def run(self) -> None:
        """Goes on from the folder's last finished round, and writes the summary at the end."""
        if self.resumed:
            self._restore(self.resumed)
            patience = min(self.study.join_timeout, _RETURN_SECONDS)
            self.handshake.wait_for(self.roster.members, patience)
        else:
            self.handshake.wait_for(self.exchange.expected_sites(), self.study.join_timeout)
        self._gather_sites()
        completed = self.resumed.round if self.resumed else self._open()
        self.exchange.observer.started(self.study, completed)
        for number in range(completed + 1, self.study.rounds + 1):
            self._round(number)
        self._test()

    def _gather_sites(self) -> None:
        handshake, needed = self.handshake, self.study.min_sites

        def could_suffice() -> bool:
            return len(self.roster.nodes) + len(handshake.absent()) >= needed

        for _ in handshake.attempts(self.study.round_timeout, could_suffice):
            if len(self.roster.nodes) >= needed:
                return
        raise self._failure(
            f"{len(self.roster.nodes)} sites joined, and the study needs {needed}.",
            handshake.refused,
        )

    def _failure(self, what: str, refused: dict[str, str]) -> RunError:
        absent = dict.fromkeys(self.handshake.absent(), Refusal.NOT_CONNECTED.value)
        return RunError(f"{what} {_reasons(refused | absent)}")

    def _open(self) -> int:
        self.handshake.is_opening = False
        if self.handshake.info != self.info:
            self.info, self.study = self.handshake.info, self.handshake.info.study
            self.folder.write_info(self.info)
            self.strategy = self._strategy()
        self.strategy.model = self.handshake.first_prompts()
        self._validate(0, ("global",))
        self._commit(0, None)
        return 0

    def _restore(self, checkpoint: Checkpoint) -> None:
        self.strategy.model, self.strategy.velocity = checkpoint.model, checkpoint.velocity
        self.strategy.load_state(checkpoint.strategy_arrays, checkpoint.strategy_values)
        self.folder.publish(self.info, checkpoint)

    def _round(self, number: int) -> None:
        start, traffic = time.monotonic(), self.exchange.traffic.copy()
        self._train(number)
        self._validate(number, ("global", "personal"))
        record = records.round_record(self.strategy, number, time.monotonic() - start)
        record["not_admitted"] = dict(self.handshake.refused)
        record["absent"] = self.handshake.absent()
        record |= self.exchange.traffic - traffic
        self._commit(number, record)
        self.exchange.observer.round_finished(record)

    def _train(self, number: int) -> None:
        """While too few updates are usable, invites more sites, then waits for absent ones."""
        replies: list[Message] = []
        self.strategy.training = Training()
        troubled: set[str] = set()

        def may_return() -> bool:
            return bool(self._silent() or self.handshake.absent())

        for _ in self.handshake.attempts(self.study.round_timeout, may_return):
            order = self.roster.shuffled(self.study.seed, "invitations", number)
            share = max(1, self.study.sites_per_round(len(order)))
            answered = {reply.metadata.src_node_id for reply in replies}
            order = [site for site in order if self.roster.nodes[site] not in answered]
            for start in range(0, len(order), share):
                config = ConfigRecord({"sites": self._largest_first(order[start : start + share])})
                requests = self.strategy.configure_train(
                    number, to_record(self.strategy.model), config, self.exchange.grid
                )
                replies += self.exchange("training", requests, self.study.round_timeout)
                _, outcome = self.strategy.aggregate_train(number, replies)
                # A site whose state is damaged says so when greeted, and can then start anew.
                for site, reason in self.strategy.training.refused.items():
                    if reason == Failure.STATE and site not in troubled and self.exchange.site_keys:
                        troubled.add(site)
                        node = self.roster.nodes.get(site)
                        replies = [reply for reply in replies if reply.metadata.src_node_id != node]
                        self.handshake.greet_again(site)
                if outcome is not None:
                    return
        training = self.strategy.training
        raise self._failure(
            f"Round {number} got {len(training.updates)} usable updates and needs "
            f"{self.study.min_sites}.",
            self.handshake.refused | training.refused,
        )

    def _largest_first(self, sites: list[str]) -> list[str]:
        """So that a simulation's workers finish together. The order changes no result."""
        return sorted(sites, key=lambda site: -self.roster.members[site].train_images)

    def _silent(self) -> set[str]:
        refused = self.strategy.training.refused
        return {site for site, reason in refused.items() if reason == Refusal.NO_REPLY}

    def _validate(self, number: int, models: Sequence[ModelKind]) -> None:
        if not self.strategy.wants_validation(number):
            self.strategy.evaluation = Evaluation()
            return
        # The same sites every round, so that one round's score compares with the next.
        panel = self.roster.shuffled(self.study.seed, "validation")[: self.study.validation_sites]
        # A site that missed the training deadline does not get to hold the round up twice.
        self._evaluate(number, "validation", sorted(set(panel) - self._silent()), models)

    def _test(self) -> None:
        self.handshake.wait_for(self.roster.members, self.study.join_timeout)
        self.handshake.greet_new_nodes()
        models: tuple[ModelKind, ...] = ("global", "personal", "zero_shot")
        self._evaluate(self.study.rounds, "test", sorted(self.roster.members), models)
        replies = self.strategy.evaluation.replies.values()
        if not any(reply.counts("global") or reply.confusions is None for reply in replies):
            raise self._failure("No site scored the model.", self.strategy.evaluation.refused)
        summary = records.summary(
            self.strategy, self.info, self.folder.rounds(), self.handshake.refused
        )
        earlier = self.folder.summary()
        if earlier is None or len(summary["missing"]) < len(earlier["missing"]):
            self.folder.write_summary(summary)

    def _evaluate(self, number: int, part: Part, sites: list[str], models: Sequence[str]) -> None:
        """As in training, it waits for absent sites while fewer than `min_sites` have answered."""
        replies: list[Message] = []
        unanswered = set(sites)

        def ask() -> bool:
            here = {
                self.roster.nodes[site]: site
                for site in sorted(unanswered & self.roster.nodes.keys())
            }
            asked = self._largest_first(list(here.values()))
            config = ConfigRecord({"sites": asked, "part": part, "models": list(models)})
            requests = self.strategy.configure_evaluate(
                number, to_record(self.strategy.model), config, self.exchange.grid
            )
            new = self.exchange(f"scoring {part} images", requests, self.study.round_timeout)
            replies.extend(new)
            unanswered.difference_update(here[reply.metadata.src_node_id] for reply in new)
            return not unanswered or len(replies) >= self.study.min_sites

        def may_return() -> bool:
            return bool(unanswered.intersection(self.handshake.absent()))

        if not ask():
            any(ask() for _ in self.handshake.attempts(self.study.round_timeout, may_return))
        self.strategy.aggregate_evaluate(number, replies)

    def _commit(self, number: int, record: dict[str, Any] | None) -> None:
        arrays, values = self.strategy.state()
        checkpoint = Checkpoint(
            number,
            self.strategy.model,
            self.strategy.velocity,
            self.roster.state(),
            arrays,
            values,
            record,
        )
        self.folder.commit(self.info, checkpoint)


def _reasons(refused: dict[str, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for site, reason in sorted(refused.items()):
        by_reason.setdefault(reason, []).append(site)
    text = " ".join(f"Left out as {why}: {listing(sites, 3)}." for why, sites in by_reason.items())
    if "not-finite" in by_reason:
        text += " Training diverged; try a lower training.learning_rate."
    return text
