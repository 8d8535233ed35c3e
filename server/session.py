"""A study at the coordinator, from a start or a restart on: what its phases work with."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from fedprompt.common.errors import RunError, listing
from fedprompt.common.files.storage import Arrays
from fedprompt.common.methods.spec import Capability
from fedprompt.common.settings.rules import MissingCapabilityError
from fedprompt.common.statistics.calibration import Calibration
from fedprompt.common.wire.masking import FEWEST_SITES, MOST_SITES
from fedprompt.common.wire.messages import Failure, HeldOut, Rule
from fedprompt.server import roster_change
from fedprompt.server.exchange import Exchange
from fedprompt.server.handshake import Handshake
from fedprompt.server.run_folder import Checkpoint, RunFolder
from fedprompt.strategies.base import new_strategy
from fedprompt.strategies.roster import Roster
from fedprompt.strategies.screening import DECLINED, OVERLAP, UNDECIDED, Refusal

# A study that goes on waits so long for its sites. One that is down must not hold up the rest.
_RETURN_SECONDS = 15
# Why a site may be gone for good, where the fault is not the study's.
_GONE = {
    *(Refusal.NOT_CONNECTED, Refusal.NO_REPLY, Failure.STATE, Failure.DATA),
    DECLINED + Rule.APPROVAL,
}


class TooFewSitesError(RunError):
    def __init__(self, what: str, left_out: Mapping[str, str], advice: str = "") -> None:
        super().__init__(f"{what} {_reasons(left_out)} {advice}".rstrip())
        self.left_out = left_out


class Session:
    def __init__(self, folder: RunFolder, exchange: Exchange) -> None:
        self.folder, self.info = folder, folder.info()
        self.study = self.info.study
        exchange = exchange.among(self.info.roster or self.study.sites)
        self.exchange, self.observer = exchange, exchange.observer
        checkpoint = folder.checkpoint()
        # The last round that is committed. Round 0 is the model before any training.
        self.completed = checkpoint.round if checkpoint else None
        self.roster = Roster.from_state(checkpoint.roster) if checkpoint else Roster()
        if self.info.roster:  # It may have changed since the checkpoint.
            members = self.roster.members.items()
            self.roster.members = {site: each for site, each in members if site in self.info.roster}
        self.handshake = Handshake(self.info, self.roster, exchange)
        self.strategy = new_strategy(self.study, self.info.id, self.roster, self.info.codebook)
        if checkpoint:
            self.strategy.model, self.strategy.velocity = checkpoint.model, checkpoint.velocity
            self.strategy.load_state(checkpoint.strategy_arrays, checkpoint.strategy_values)
            folder.publish(self.info, checkpoint)

    def wait_for_sites(self) -> None:
        """Until enough have joined, or else raises `TooFewSitesError`."""
        handshake, study = self.handshake, self.study
        needed = len(self.info.roster or ()) or study.min_sites
        if self.completed is None:
            handshake.wait_for(self.exchange.expected_sites(), study.join_timeout)
        else:
            handshake.wait_for(self.roster.members, min(study.join_timeout, _RETURN_SECONDS))

        def could_suffice() -> bool:
            return len({*self.roster.nodes, *handshake.absent(), *handshake.recovering()}) >= needed

        handshake.greet_new_nodes()
        handshake.wait_for_decisions()  # It may take days, which the deadline below must not count.
        for _ in handshake.attempts(study.round_timeout, could_suffice):
            handshake.wait_for_decisions()
            if len(self.roster.nodes) >= needed:
                return
        problem = f"{len(self.roster.nodes)} sites joined, and the study needs {needed}."
        for capability in Capability:
            if capability.failure_code in handshake.refused.values():
                problem += f" {MissingCapabilityError(self.study.backbone.model, capability)}"
        left_out = self.left_out({})
        raise TooFewSitesError(problem, left_out, self._advice(left_out))

    def roster_error(self, refused: Mapping[str, str]) -> TooFewSitesError:
        """For a masked sum that these sites have not added to."""
        problem = f"A masked study needs all of its {len(self.info.roster or ())} sites."
        return TooFewSitesError(problem, refused, self._advice(refused))

    def _advice(self, left_out: Mapping[str, str]) -> str:
        is_real = self.info.roster and self.exchange.site_keys
        if not (is_real and left_out and {*left_out.values()} <= _GONE):
            return ""
        again = f"Once {listing(sorted(left_out))} can answer, submit the study again."
        return f"{again} {roster_change.advice(self.info, left_out)}"

    def count_roster(self, part: HeldOut) -> dict[str, str] | None:
        """The sites that add up their counts of those images under masks, if any do.

        They are those that are there when it is first asked, and stay the same for the whole
        study: two totals over different sites would give away their difference.
        """
        if self.info.roster or part in self.info.count_rosters:
            return self.info.roster or self.info.count_rosters[part]
        keys = {site: key for site in sorted(self.roster.nodes) if (key := self.roster.keys[site])}
        if not FEWEST_SITES <= len(keys) <= MOST_SITES or not self.roster.guarded & keys.keys():
            return None
        self.amend(count_rosters=self.info.count_rosters | {part: keys})
        return keys

    def amend(self, **changes: Any) -> None:
        """Records a new codebook or further notes."""
        self.info = self.handshake.info = self.info.model_copy(update=changes)
        self.folder.write_info(self.info)
        self.strategy.codebook = self.info.codebook

    def note(self, text: str) -> None:
        if text not in self.info.notes:
            self.amend(notes=(*self.info.notes, text))
            self.observer.note(text)

    def heading(self) -> dict[str, Any]:
        return self.info.heading()

    def scored_model(self) -> Arrays:
        """What the sites score. In a cross-validation it is all folds' models, stacked."""
        return self.strategy.state()[0] if self.study.fold_count else self.strategy.model

    def calibration(self) -> Calibration | None:
        checkpoint = self.folder.checkpoint()
        return checkpoint.calibration if checkpoint else None

    def calibrated(self, calibration: Calibration | None) -> None:
        """It holds until the next round is committed."""
        if checkpoint := self.folder.checkpoint():
            self.folder.commit(self.info, replace(checkpoint, calibration=calibration))

    def commit(
        self,
        number: int,
        record: dict[str, Any] | None = None,
        calibration: Calibration | None = None,
    ) -> None:
        strategy, roster = self.strategy, self.roster.state()
        checkpoint = Checkpoint(
            number,
            strategy.model,
            strategy.velocity,
            roster,
            *strategy.state(),
            record,
            calibration,
        )
        self.folder.commit(self.info, checkpoint)
        self.completed = number

    def largest_first(self, sites: Iterable[str]) -> list[str]:
        """So that a simulation's workers finish together. The order changes no result."""
        return sorted(sites, key=lambda site: -self.roster.members[site].train_images)

    def left_out(self, refused: Mapping[str, str]) -> dict[str, str]:
        """`refused`, with the sites that were not admitted or are not connected."""
        expected = self.exchange.expected_sites()
        revoked = {*(self.info.roster or ())} - expected if self.exchange.site_keys else ()
        absent = dict.fromkeys([*self.handshake.absent(), *revoked], Refusal.NOT_CONNECTED.value)
        return {**self.handshake.refused, **refused, **absent}


def _reasons(refused: Mapping[str, str]) -> str:
    by_reason: dict[str, list[str]] = {}
    for site, reason in sorted(refused.items()):
        by_reason.setdefault(reason, []).append(site)
    text = " ".join(f"Left out as {why}: {listing(sites, 3)}." for why, sites in by_reason.items())
    if UNDECIDED in by_reason or OVERLAP in by_reason:
        text += " Someone there must decide first: `fedprompt studies STATE_FOLDER` shows how."
    if "not-finite" in by_reason:
        text += " Training diverged; try a lower training.learning_rate."
    return text
