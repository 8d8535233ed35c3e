"""Deals patients into the folds of a cross-validation."""

from collections.abc import Sequence

from fedprompt.client.data.dataset import Sample
from fedprompt.client.data.splitting import hash_fraction, split_unit


def dealing_order(samples: Sequence[Sample], seed: int) -> list[str]:
    """Each `split_unit` once, by site and label, and at random within those.

    Dealt out in turn, they give any number of folds the same mix of classes.
    """
    strata: dict[str, tuple[str, str]] = {}
    for sample in samples:
        own = (sample.site, sample.label)
        strata[split_unit(sample)] = min(strata.get(split_unit(sample), own), own)
    return sorted(strata, key=lambda unit: (strata[unit], hash_fraction(seed, f"fold {unit}")))
