"""FedMAP (Wei et al., ICML 2026): aggregation that a shared codebook keeps in step.

The coordinator owns a codebook of written descriptions of each class. In each round it

1. sends the visual prompts and the codebook to every site;
2. lets each site train the prompts so that its image features move towards the codebook's anchors
   (`client/learners/fedmap.py`);
3. keeps the updates that were trained towards this very codebook; and
4. averages them by the sites' numbers of images.

Hospitals with different equipment would pull the features in different directions. The anchors give
them one target, which is why a plain average is enough. It is also why an update that aimed at
other anchors does not belong in it.
"""

from fedprompt.common.queries.training import Bucket, Buckets, Weighted
from fedprompt.strategies.base import PromptStrategy
from fedprompt.strategies.screening import Refusal, RefusedError, Update


class FedMAP(PromptStrategy):
    """It also serves `hybrid`, whose sites train towards the same anchors."""

    def check(self, server_round: int, update: Update) -> None:
        """Step 3. A site names the digest of the descriptions and anchors that it used."""
        if self.codebook and update.reply.report.codebook_digest != self.codebook.digest:
            raise RefusedError(Refusal.WRONG_CODEBOOK)

    def buckets(self, update: Update) -> Buckets:
        """Step 4. Only the prompts are averaged: the sites' class prototypes never leave."""
        images = update.reply.examples
        return {Bucket(name): Weighted(prompts, images) for name, prompts in update.arrays.items()}
