"""The UCB bandit that picks how many rounds pass between CAPT's global rounds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

PERIODS = (1, 2, 3, 5, 7, 10)
_EXPLORATION = 0.25


def periods_for(rounds: int, longest: int) -> list[int]:
    return [period for period in PERIODS if period == 1 or period <= min(longest, rounds / 4)]


@dataclass
class Bandit:
    history: list[tuple[int, float]] = field(default_factory=list)  # (arm, reward)

    def choose(self, arms: Sequence[int]) -> int:
        """Each arm once, in order, and then the one with the highest upper bound."""
        rewards = {arm: [gain for played, gain in self.history if played == arm] for arm in arms}
        for arm in arms:
            if not rewards[arm]:
                return arm
        # UCB's bonus assumes rewards from 0 to 1. Gains per round are far smaller, and an
        # unscaled bonus would drown them.
        gains = [gain for _, gain in self.history]
        bonus = _EXPLORATION * (max(gains) - min(gains)) * math.sqrt(2 * math.log(len(gains)))
        return max(arms, key=lambda arm: fmean(rewards[arm]) + bonus / math.sqrt(len(rewards[arm])))

    def reward(self, arm: int, gain: float) -> None:
        self.history.append((arm, gain))
