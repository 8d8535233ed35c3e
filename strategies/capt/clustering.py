"""CAPT's two clusterings of sites by their label histograms. Both are deterministic."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.cluster.hierarchy import cut_tree, linkage
from scipy.spatial.distance import squareform
from scipy.special import xlogy

Floats = NDArray[np.float64]


def similarity_clusters(histograms: ArrayLike, clusters: int) -> list[int]:
    """Sites with like label distributions: average linkage on the Jensen-Shannon divergence."""
    shares = _normalised(histograms)
    return _cut(jensen_shannon(shares), "average", len(shares), clusters)


def jensen_shannon(shares: Floats) -> Floats:
    """The divergence of each pair of rows, in the order of scipy's `pdist`.

    It is log 2 but for the classes that the first of a pair has, and sites have few.
    """
    own = xlogy(shares, shares)
    rows = [np.zeros(0)]
    for index, first in enumerate(shares[:-1]):
        held = np.flatnonzero(first)
        sums = shares[index + 1 :, held] + first[held]
        mixed = np.einsum("ij,ij->i", sums, np.log(sums))
        rows.append(own[index].sum() + own[index + 1 :] @ (first > 0) - mixed)
    # Rounded, so that equal divergences tie on every processor.
    divergence: Floats = (np.log(2) + np.concatenate(rows) / 2).round(12).clip(0)
    return divergence


def heterogeneity_clusters(histograms: ArrayLike, clusters: int) -> list[int]:
    """Sites that fill each other's gaps: complete linkage on their complementarity."""
    shares = _normalised(histograms)
    score = shares @ (1 - shares).T
    pairs = squareform((score + score.T) / 2, checks=False)
    distance = 1 - pairs / max(pairs.max(initial=0), np.finfo(float).tiny)
    return _cut(distance, "complete", len(shares), clusters)


def _normalised(histograms: ArrayLike) -> Floats:
    counts = np.array(histograms, dtype=np.float64)
    counts[counts.sum(axis=1) == 0] = 1
    shares: Floats = counts / counts.sum(axis=1, keepdims=True)
    return shares


def _cut(distances: Floats, method: str, sites: int, clusters: int) -> list[int]:
    clusters = min(clusters, max(1, sites // 2))
    if clusters == 1:
        return [0] * sites
    return [int(label) for label in cut_tree(linkage(distances, method), clusters)[:, 0]]
