"""Spends a study's epsilon round by round, within the site's own limit."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fedprompt.client.gate.policy import DeclinedError, Policy
from fedprompt.client.privacy import randomness
from fedprompt.client.privacy.accounting import Charge, epsilon, least_noise
from fedprompt.client.privacy.ledger import Account, Ledger
from fedprompt.common.queries.base import Query
from fedprompt.common.wire.messages import Rule

# What is left of a budget counts as spent if it needs this many times the study's usual noise.
_MOST_EXTRA_NOISE = 4
# The share of a study's epsilon that noised label counts cost.
_HISTOGRAM_SHARE = 0.25


class Budget:
    """Lives for one query of a private study."""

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

    def plan(self, server_round: int, images: int) -> Charge:
        """A round's steps, with the noise at which the rounds still to come use up the budget.

        It goes by the ledger, so repeated rounds and added rounds are paid for with more noise.
        """
        training = self._study.training
        rate = min(1.0, training.batch_size / images)
        steps = training.epochs * math.ceil(images / training.batch_size)

        def noise(spent: Sequence[Charge], first_round: int) -> float | None:
            later = max(0, self._study.rounds - first_round)
            rounds = 1 + math.ceil(self._study.site_fraction * later)
            return least_noise(spent, rate, rounds * steps, self._epsilon, self._delta)

        needed, usual = noise(self.account.charges, server_round), noise((), 1)
        if needed is None or usual is None or needed > _MOST_EXTRA_NOISE * usual:
            raise self._spent()
        return self._within_limit(Charge(needed, rate, steps))

    def spend(self, charge: Charge, histogram: dict[str, int] | None = None) -> float:
        """Returns the study's epsilon so far, once that is on disk."""
        charges = (*self.account.charges, charge)
        account = Account(
            name=self._study.name,
            epsilon=epsilon(charges, self._delta),
            delta=self._delta,
            charges=charges,
            histogram=histogram or self.account.histogram,
        )
        ledger = Ledger(
            epsilon=self._total_with(charge),
            delta=self._policy.max_delta,
            studies=self._ledger.studies | {self._id: account},
        )
        ledger.write(self._folder)
        self._ledger = ledger
        return account.epsilon

    def histogram(self, counts: Sequence[int]) -> tuple[int, ...]:
        """The Gaussian mechanism on all images. One changes each of its groups' counts by 1."""
        classes = self._study.classes
        if self.account.histogram is None:
            charge = self.plan_histogram()
            sensitivity = self._study.prediction_task.groups_per_image**0.5
            noise = sensitivity * randomness.gaussian(charge.noise_multiplier, len(counts))
            noised = np.rint(np.array(counts) + noise).clip(0)
            self.spend(charge, dict(zip(classes, map(int, noised), strict=True)))
        return tuple((self.account.histogram or {}).get(name, 0) for name in classes)

    def plan_histogram(self) -> Charge:
        return self.plan_release(_HISTOGRAM_SHARE)

    def plan_release(self, share: float) -> Charge:
        """One sum over all images, which alone would cost that share of the study's epsilon.

        With a share of 1 it takes all that is left.
        """
        noise = least_noise((), 1.0, 1, share * self._epsilon, self._delta)
        if share == 1 and noise is not None:
            needed = least_noise(self.account.charges, 1.0, 1, self._epsilon, self._delta)
            noise = needed if needed and needed <= _MOST_EXTRA_NOISE * noise else None
        charges = [*self.account.charges, Charge(noise or math.inf, 1.0, 1)]
        if noise is None or epsilon(charges, self._delta) > self._epsilon:
            raise self._spent()
        return self._within_limit(charges[-1])

    def _within_limit(self, charge: Charge) -> Charge:
        limit = self._policy.epsilon_limit
        if limit is not None and self._total_with(charge) > limit:
            raise DeclinedError(
                Rule.TOTAL_EPSILON, f"the site has spent {self._ledger.epsilon:.3g} of {limit:g}"
            )
        return charge

    def _total_with(self, charge: Charge) -> float:
        return epsilon([*self._ledger.charges(), charge], self._policy.max_delta)

    def _spent(self) -> DeclinedError:
        return DeclinedError(
            Rule.STUDY_EPSILON,
            f"the study has spent {self.account.epsilon:.3g} of its epsilon of {self._epsilon:g}",
        )
