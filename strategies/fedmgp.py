"""FedMGP (Bo et al., NeurIPS 2025): groups of prompts, sampled by their similarity.

Each site keeps several groups of paired text and visual prompts, and the global model has a few
slots. In each round the coordinator

1. sends the slots to every site, with Gumbel noise for its draw;
2. lets each site train all its groups, and score each by its highest cosine with the slots
   (`client/learners/fedmgp.py`);
3. gets the groups with the highest score plus noise, which is a draw from the softmax of the
   scores, and repeats the draw as a check; and
4. averages, for each slot, the groups that the sites drew for it.

So groups that resemble the global ones are shared, and the others stay to fit the site's images.
"""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy.special import entr, softmax

from fedprompt.common.files.storage import Arrays
from fedprompt.common.methods.fedmgp import FedMGPSettings, draw, draw_logits, draw_noise
from fedprompt.common.queries.training import Bucket, Buckets, Vectors, Weighted
from fedprompt.strategies.base import PromptStrategy
from fedprompt.strategies.screening import Refusal, RefusedError, Update


class FedMGP(PromptStrategy):
    settings: FedMGPSettings

    def noise(self, server_round: int, site: str) -> Vectors:
        return draw_noise(self.settings, self.study.seed, site, server_round)

    def instruct(self, server_round: int, site: str) -> tuple[Arrays, Vectors]:
        """Step 1. With the noise the coordinator owns the draw, and never sees the other groups."""
        return self.model, self.noise(server_round, site)

    def check(self, server_round: int, update: Update) -> None:
        """Step 3. Under masking the scores stay at the site, and so does its draw."""
        if update.is_masked:
            return
        settings = self.settings
        scores = self._reported(update, "scores")
        groups = len(scores["text"])
        if (
            not settings.slots <= groups <= settings.most_groups
            or any(len(values) != groups for values in scores.values())
            or any(abs(cosine) > 1.001 for values in scores.values() for cosine in values)
            or self._reported(update, "drawn")
            != draw(settings, scores, self.noise(server_round, update.site))
        ):
            raise RefusedError(Refusal.WRONG_DRAW)

    def buckets(self, update: Update) -> Buckets:
        """Step 4. Row i of each tensor is the group that was drawn for slot i."""
        return {
            Bucket(modality, slot): Weighted(group, update.reply.examples)
            for modality, groups in update.arrays.items()
            for slot, group in enumerate(groups)
        }

    def describe(self, server_round: int, updates: Sequence[Update]) -> dict[str, Any]:
        settings = self.settings
        scores = [self._reported(update, "scores") for update in updates]
        logits = [draw_logits(settings, site_scores) for site_scores in scores]
        is_drawn = settings.selection in ("similarity", "random")
        details = {}
        for name in settings.modalities:
            drawn = [int(i) for update in updates for i in self._reported(update, "drawn")[name]]
            details[name] = {
                "draws": np.bincount(drawn, minlength=settings.most_groups).tolist(),
                "similarity": fmean(fmean(site[name]) for site in scores),
                "entropy": fmean(entr(softmax(site[name])).sum() for site in logits) * is_drawn,
            }
        return details

    def _reported(self, update: Update, what: str) -> Vectors:
        vectors = update.reply.report.vectors
        return {name: vectors.get(f"{name}_{what}", []) for name in self.settings.modalities}
