"""Our own recipe. The sites do its work; the coordinator averages by sample count."""

from collections.abc import Sequence

from fedprompt.common.files.storage import Arrays
from fedprompt.strategies.base import PromptStrategy, Vectors
from fedprompt.strategies.screening import Update


class Hybrid(PromptStrategy):
    def instruct(self, server_round: int, site: str) -> tuple[Arrays, Vectors]:
        """Under privacy a site may not train on its exact counts, so it gets its noised ones."""
        if not self.study.is_private:
            return self.model, {}
        return self.model, {"counts": list(map(float, self.roster.members[site].label_counts))}


class Local(Hybrid):
    """Each site trains alone. The largest one's model stands in for the global model."""

    def combine(self, server_round: int, updates: Sequence[Update]) -> Arrays | None:
        members, sent = self.roster.members, {update.site: update.arrays for update in updates}
        trained = sorted(site for site in members if members[site].accepted_round or site in sent)
        return sent.get(max(trained, key=lambda site: members[site].train_images))
