"""The strategies of the methods that the papers' ones are compared with."""

from collections.abc import Sequence
from typing import Any

from fedprompt.common.files.storage import Arrays
from fedprompt.strategies.base import PromptStrategy
from fedprompt.strategies.fedmap import FedMAP
from fedprompt.strategies.screening import Update


class Local(FedMAP):
    """Each site trains alone. The largest one's model stands in for the global model."""

    def combine(self, server_round: int, updates: Sequence[Update]) -> Arrays | None:
        members, sent = self.roster.members, {update.site: update.arrays for update in updates}
        trained = sorted(site for site in members if members[site].accepted_round or site in sent)
        return sent.get(max(trained, key=lambda site: members[site].train_images))


class Unchanged(PromptStrategy):
    """For a model that is there before round 1, and only needs scoring."""

    # How the model was made, and the models of a cross-validation's folds.
    _made: tuple[Arrays, dict[str, Any]] | None = None

    def describe(self, server_round: int, updates: Sequence[Update]) -> dict[str, Any]:
        return self.state()[1]

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        return self._made or ({}, {})

    def load_state(self, arrays: Arrays, values: dict[str, Any]) -> None:
        self._made = arrays, values

    def expected(self) -> Arrays:
        return {}

    def combine(self, server_round: int, updates: Sequence[Update]) -> Arrays | None:
        return None
