"""Our own recipe. The sites do its work; the coordinator averages by sample count."""

from fedprompt.common.files.storage import Arrays
from fedprompt.strategies.fedmap import AnchoredStrategy


class Hybrid(AnchoredStrategy):
    def instruct(self, server_round: int, site: str) -> tuple[Arrays, dict[str, list[float]]]:
        """Under privacy a site may not train on its exact counts, so it gets its noised ones."""
        if not self.study.is_private:
            return self.model, {}
        return self.model, {"counts": list(map(float, self.roster.members[site].label_counts))}
