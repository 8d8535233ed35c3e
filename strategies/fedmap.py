"""FedMAP (Wei et al., ICML 2026): averaging that a shared codebook keeps in step."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from fedprompt.strategies.base import PromptStrategy
from fedprompt.strategies.screening import Refusal, RefusedError, Update

_DIAGNOSTICS = ("effective_rank", "misalignment")


class AnchoredStrategy(PromptStrategy):
    def check(self, server_round: int, update: Update) -> None:
        # Prompts that were trained towards other anchors do not belong in this average.
        if self.codebook is None or update.reply.report.codebook_digest != self.codebook.digest:
            raise RefusedError(Refusal.WRONG_CODEBOOK)


class FedMAP(AnchoredStrategy):
    def describe(self, updates: Sequence[Update]) -> dict[str, Any]:
        details: dict[str, Any] = {}
        for name in _DIAGNOSTICS:
            reported = [update.reply.report.scores.get(name) for update in updates]
            values = [value for value in reported if value is not None]
            details[name] = fmean(values) if values else None
        return details
