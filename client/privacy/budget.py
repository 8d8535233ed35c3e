"""Spends a study's epsilon release by release, within the site's own limit."""

import hashlib
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedprompt.client.gate.policy import DeclinedError, Policy
from fedprompt.client.privacy import randomness
from fedprompt.client.privacy.accounting import Charge, epsilon, first_noise, least_noise
from fedprompt.client.privacy.ledger import Account, Ledger
from fedprompt.client.snapshots import sent_size
from fedprompt.common.queries.base import Query
from fedprompt.common.wire.messages import Part, Rule

# What is left of a budget counts as spent if it needs this many times the study's usual noise.
_MOST_EXTRA_NOISE = 4
# The share of a study's epsilon that noised label counts cost.
_HISTOGRAM_SHARE = 0.25
# The site's size gets this many times the noise of a release that spends all. That leaves the
# other releases 24/25 of the budget, and so adds 2% to their noise.
_SIZE_NOISE = 5
# A round's validation scores the global and the personal model.
_VALIDATED_MODELS = 2


class Budget:
    """Lives for one query of a private study. Each part of the patients has the whole epsilon."""

    def __init__(self, state_folder: Path, policy: Policy, query: Query) -> None:
        self._folder, self._policy = state_folder, policy
        self._id, self._study = query.study_id, query.study
        self._epsilon, self._delta = self._study.privacy.epsilon or 0, self._study.privacy.delta
        self._ledger = Ledger.read(state_folder)

    @property
    def account(self) -> Account:
        return self._ledger.studies.get(self._id, Account())

    @property
    def spent_elsewhere(self) -> float:
        """The sum of the other studies' epsilons, which is a bound on their total."""
        return sum(each.epsilon for key, each in self._ledger.studies.items() if key != self._id)

    @property
    def selection(self) -> str:
        """A digest of the settings that decide which images the study has, under which labels."""
        study = self._study
        chosen: list[object] = [study.task, study.classes, study.data.aliases, study.data.window]
        chosen += [study.data.case, study.data.case_images, study.data.tile_microns]
        return hashlib.sha256(json.dumps(chosen).encode()).hexdigest()

    def draw_size(self, patients: int) -> int:
        """The noised number of training patients, which is drawn once and then stands for the size.

        A study of release 0.2.0 goes on with the number of images that it has already sent.
        """
        if self.account.size is not None:
            return self.account.size
        sent = sent_size(self._folder, self._id)
        if sent and self.account.unit == "image":
            self._store(self.account.model_copy(update={"size": sent, "selection": self.selection}))
            return sent
        charge = self.plan_size()
        noised = max(1, round(patients + randomness.gaussian(charge.noise_multiplier, 1)[0]))
        # Stored replies outlive a ledger that was lost, and keep their size.
        self.spend(charge, size=sent or noised, selection=self.selection)
        return sent or noised

    def histogram(self, counts: Sequence[float]) -> tuple[int, ...]:
        """Noises counts in which each patient weighs 1 in all, once for the whole study."""
        classes = self._study.classes
        if self.account.histogram is None:
            charge = self.plan_histogram()
            sensitivity = self._study.prediction_task.groups_per_image**0.5
            noise = sensitivity * randomness.gaussian(charge.noise_multiplier, len(counts))
            noised = np.rint(np.array(counts) + noise).clip(0)
            self.spend(charge, histogram=dict(zip(classes, map(int, noised), strict=True)))
        return tuple((self.account.histogram or {}).get(name, 0) for name in classes)

    def plan(self, server_round: int, size: int) -> Charge:
        """A round's steps, with the noise at which the rounds still to come use up the budget.

        It goes by the ledger, so repeated rounds and added rounds are paid for with more noise.
        """
        training = self._study.training
        rate = min(1.0, training.batch_size / size)
        steps = training.epochs * math.ceil(size / training.batch_size)

        def planned_steps(first_round: int) -> int:
            later = max(0, self._study.rounds - first_round)
            return steps * (1 + math.ceil(self._study.site_fraction * later))

        noise = self._remaining_noise("train", rate, planned_steps(server_round), planned_steps(1))
        return self._within_limit(Charge(noise, rate, steps))

    def plan_scores(self, part: Part, server_round: int, models: int) -> Charge:
        """One sum over a held-out part for each model.

        The test takes all that its part has left, and validation shares it with the later rounds.
        Near the site's limit they take more noise, so that a trained model is still scored.
        """
        rounds, period = self._study.rounds, self._study.validation_period

        def planned_steps(first_round: int) -> int:
            if part == "test" or first_round >= rounds:
                return models
            return models + _VALIDATED_MODELS * (math.ceil(rounds / period) - first_round // period)

        needed = self._remaining_noise(part, 1.0, planned_steps(server_round), planned_steps(0))
        noise = first_noise(lambda n: n >= needed and self._is_within(Charge(n, 1.0, models), part))
        if noise is None or noise > _MOST_EXTRA_NOISE * needed:
            noise = needed
        return self._within_limit(Charge(noise, 1.0, models), part)

    def plan_size(self) -> Charge:
        noise = least_noise((), 1.0, 1, self._epsilon, self._delta)
        return self._plan_sum(noise and round(_SIZE_NOISE * noise, 4))

    def plan_histogram(self) -> Charge:
        return self.plan_release(_HISTOGRAM_SHARE)

    def plan_release(self, share: float) -> Charge:
        """One sum over all training patients, which alone would cost that share of the epsilon.

        With a share of 1 it takes all that is left.
        """
        if share == 1:
            return self._plan_sum(self._remaining_noise("train", 1.0, 1, 1))
        return self._plan_sum(least_noise((), 1.0, 1, share * self._epsilon, self._delta))

    def spend(self, charge: Charge, part: Part = "train", **drawn: Any) -> float:
        """Returns the study's epsilon so far, once that is on disk with what was `drawn` once."""
        account = self.account.with_charge(charge, part)
        spent = max(epsilon(charges, self._delta) for charges in account.parts().values())
        found = {"name": self._study.name, "epsilon": spent, "delta": self._delta}
        self._store(account.model_copy(update=found | drawn))
        return spent

    def _store(self, account: Account) -> None:
        ledger = Ledger.of(self._ledger.studies | {self._id: account}, self._policy.max_delta)
        ledger.write(self._folder)
        self._ledger = ledger

    def _remaining_noise(self, part: Part, rate: float, steps: int, usual_steps: int) -> float:
        """With which `steps` use up the part's budget. `usual_steps` are those of a whole study."""
        needed = least_noise(self.account.parts()[part], rate, steps, self._epsilon, self._delta)
        usual = least_noise((), rate, usual_steps, self._epsilon, self._delta)
        if needed is None or usual is None or needed > _MOST_EXTRA_NOISE * usual:
            raise self._spent()
        return needed

    def _plan_sum(self, noise: float | None) -> Charge:
        charge = Charge(noise or math.inf, 1.0, 1)
        if noise is None or epsilon([*self.account.charges, charge], self._delta) > self._epsilon:
            raise self._spent()
        return self._within_limit(charge)

    def _is_within(self, charge: Charge, part: Part) -> bool:
        if (limit := self._policy.epsilon_limit) is None:
            return True
        studies = self._ledger.studies | {self._id: self.account.with_charge(charge, part)}
        return Ledger.of(studies, self._policy.max_delta).epsilon <= limit

    def _within_limit(self, charge: Charge, part: Part = "train") -> Charge:
        if not self._is_within(charge, part):
            spent, limit = self._ledger.epsilon, self._policy.epsilon_limit
            raise DeclinedError(
                Rule.TOTAL_EPSILON,
                f"the site's privacy budget is too small: it has spent {spent:.3g} of {limit:g}",
            )
        return charge

    def _spent(self) -> DeclinedError:
        return DeclinedError(
            Rule.STUDY_EPSILON,
            f"the study has spent {self.account.epsilon:.3g} of its epsilon of {self._epsilon:g}",
        )
