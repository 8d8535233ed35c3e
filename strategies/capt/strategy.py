"""CAPT (Hou et al., 2025): clusters of sites, for classes with a long tail.

The model has tokens for each class, and a general token. In each round the coordinator

1. clusters the sites twice by their label histograms (`clustering.py`): those with like ones, by
   the Jensen-Shannon divergence, and those that fill each other's gaps;
2. sends each site its clusters' prompts and the federation's class prior;
3. averages the class tokens within the first kind of cluster, and the rest within the second; and
4. merges all clusters into the global model once a period has passed. A bandit (`bandit.py`)
   picks the next period by the gain in macro-F1.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from fedprompt.common.files.storage import Arrays, prefixed, under
from fedprompt.common.methods.capt import CAPTSettings
from fedprompt.common.queries.training import Bucket, Buckets, Vectors, Weighted
from fedprompt.strategies import aggregation
from fedprompt.strategies.base import PromptStrategy
from fedprompt.strategies.capt.bandit import Bandit, periods_for
from fedprompt.strategies.capt.clustering import heterogeneity_clusters, similarity_clusters
from fedprompt.strategies.screening import Update

_CLASS_TOKENS = "class_tokens"
_CLUSTERINGS = {"similarity": similarity_clusters, "heterogeneity": heterogeneity_clusters}


@dataclass
class _Progress:
    # For each clustering, each site's cluster.
    clusters: dict[str, dict[str, int]] = field(default_factory=dict)
    # Since the last global round: who sent an update, and who joined and has not sent one.
    contributors: list[str] = field(default_factory=list)
    newcomers: list[str] = field(default_factory=list)
    period: int = 1
    last_global_round: int = 0
    last_macro_f1: float | None = None


class CAPT(PromptStrategy):
    settings: CAPTSettings

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.progress = _Progress()
        self.bandit = Bandit()
        # By "clustering/number": the clusters that have moved on from the global model.
        self.cluster_values: dict[str, Arrays] = {}

    def begin_round(self, server_round: int) -> Vectors:
        """Steps 1 and 2."""
        progress = self.progress
        has_changed = self.roster.members.keys() != progress.clusters.get("similarity", {}).keys()
        if has_changed and not self.study.secure_aggregation:
            self._redraw()
        if server_round == progress.last_global_round + 1:
            progress.period = self._next_period()
        smoothed = np.array(self.roster.class_totals()) + 1.0
        return {"prior": (smoothed / smoothed.sum()).tolist()}

    def instruct(self, server_round: int, site: str) -> tuple[Arrays, Vectors]:
        return self._held_for(site), {}

    def buckets(self, update: Update) -> Buckets:
        return self._shares(update.site, update.arrays, update.arrays)

    def combine(self, server_round: int, updates: Sequence[Update]) -> Arrays | None:
        """Step 3, or step 4 at the end of a period."""
        progress = self.progress
        if self._is_global(server_round):
            # A site that trained earlier in this period is represented by its clusters' values.
            earlier = {site: self._held_for(site) for site in progress.contributors}
            progress.contributors, progress.newcomers, self.cluster_values = [], [], {}
            if not earlier:
                return super().combine(server_round, updates)
            return self._average(earlier | {u.site: u.arrays for u in updates}, self.model)
        sent = {update.site: update.arrays for update in updates}
        self._average_clusters(sent)
        progress.contributors = sorted({*progress.contributors, *sent})
        progress.newcomers = [site for site in progress.newcomers if site not in sent]
        return None

    def wants_validation(self, server_round: int) -> bool:
        uses_bandit = self.settings.period == "bandit" and not self.study.is_private
        is_reward = uses_bandit and self._is_global(server_round)
        return is_reward or super().wants_validation(server_round)

    def end_round(self, server_round: int, scores: Mapping[str, Any] | None) -> None:
        progress = self.progress
        if not self._is_global(server_round):
            return
        merged, progress.last_global_round = server_round - progress.last_global_round, server_round
        if scores is None or self.study.is_private:
            return
        macro_f1 = scores["macro_f1"]
        if merged and macro_f1 is not None and progress.last_macro_f1 is not None:
            self.bandit.reward(progress.period, (macro_f1 - progress.last_macro_f1) / merged)
        progress.last_macro_f1 = macro_f1

    def describe(self, server_round: int, updates: Sequence[Update]) -> dict[str, Any]:
        return {
            "global_round": self._is_global(server_round),
            "period": self.progress.period,
            "clusters": self.progress.clusters,
        }

    def state(self) -> tuple[Arrays, dict[str, Any]]:
        arrays: Arrays = {}
        for cluster, values in self.cluster_values.items():
            arrays |= prefixed(cluster, values)
        return arrays, {"progress": asdict(self.progress), "bandit": self.bandit.history}

    def load_state(self, arrays: Arrays, values: dict[str, Any]) -> None:
        self.progress = _Progress(**values["progress"])
        self.bandit = Bandit([(arm, gain) for arm, gain in values["bandit"]])
        clusters = {name.rpartition("/")[0] for name in arrays}
        self.cluster_values = {cluster: under(cluster, arrays) for cluster in clusters}

    def _is_global(self, server_round: int) -> bool:
        due = self.progress.last_global_round + self.progress.period
        return server_round >= due or server_round in (0, self.study.rounds)

    def _next_period(self) -> int:
        settings = self.settings
        if settings.period != "bandit":
            return settings.period
        # The bandit's reward is an exact score, through which images would steer the model.
        if self.study.is_private:
            return 1
        return self.bandit.choose(periods_for(self.study.rounds, settings.longest_period))

    def _held_for(self, site: str) -> Arrays:
        held = dict(self.model)
        if site not in self.progress.newcomers:
            for clustering, numbers in self.progress.clusters.items():
                held |= self.cluster_values.get(f"{clustering}/{numbers[site]}", {})
        return held

    def _redraw(self) -> None:
        """New clusters start from what their members' old ones had learned in this period."""
        progress, sites = self.progress, sorted(self.roster.members)
        carried = {site: self._held_for(site) for site in progress.contributors}
        if progress.clusters:
            progress.newcomers += [s for s in sites if s not in progress.clusters["similarity"]]
        histograms = [self.roster.members[site].label_counts for site in sites]
        progress.clusters = {}
        for name, cluster in _CLUSTERINGS.items():
            numbers = cluster(histograms, getattr(self.settings, f"{name}_clusters"))
            progress.clusters[name] = dict(zip(sites, numbers, strict=True))
        self.cluster_values = {}
        self._average_clusters(carried)

    def _average_clusters(self, values: dict[str, Arrays]) -> None:
        for clustering, numbers in self.progress.clusters.items():
            start = {
                name: array
                for name, array in self.model.items()
                if (name == _CLASS_TOKENS) == (clustering == "similarity")
            }
            for number in {numbers[site] for site in values}:
                cluster = f"{clustering}/{number}"
                members = {site: sent for site, sent in values.items() if numbers[site] == number}
                reference = self.cluster_values.get(cluster, start)
                self.cluster_values[cluster] = self._average(members, reference)

    def _average(self, values: dict[str, Arrays], held: Arrays) -> Arrays:
        shares = (self._shares(site, values[site], held) for site in sorted(values))
        return aggregation.average(shares, held, self.study.robust)

    def _shares(self, site: str, arrays: Arrays, names: Collection[str]) -> Buckets:
        """Class c's tokens weigh the site's count of c, and all else its size."""
        counts = self.roster.members[site].label_counts
        shares = {Bucket(name): Weighted(arrays[name], sum(counts)) for name in names}
        if shares.pop(Bucket(_CLASS_TOKENS), None):
            for label in np.flatnonzero(counts).tolist():
                own = arrays[_CLASS_TOKENS][label]
                shares[Bucket(_CLASS_TOKENS, label)] = Weighted(own, counts[label])
        return shares
