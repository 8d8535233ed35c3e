"""Partitions a data set among simulated sites.

The images are first split into train, validation and test. Every part is then divided by the same
shares of each class, so that a site is tested on the mix of classes that it trains on. Under the
`natural` scheme, the data says where each image goes.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from fedprompt.client.data.cohort import SiteParts
from fedprompt.client.data.dataset import Dataset, Sample
from fedprompt.client.data.folds import dealing_order
from fedprompt.client.data.splitting import (
    hash_fraction,
    split_samples,
    split_unit,
    why_part_is_empty,
)
from fedprompt.common.errors import InputError
from fedprompt.common.seeding import generator
from fedprompt.common.settings.data import PartitionSettings
from fedprompt.common.settings.study import Study
from fedprompt.common.wire.messages import PARTS, Part
from fedprompt.simulation.partitioning.schemes import (
    choose_scheme,
    class_shares,
    site_folders,
    stratify,
)

# One list of images for each class.
ByClass = list[list[Sample]]
_Pools = dict[Part, ByClass]


def partition(dataset: Dataset, study: Study) -> dict[str, SiteParts]:
    """Each site's training, validation and test images, as `study.partition` says."""
    settings = study.partition
    scheme, clients, _ = choose_scheme(dataset, settings)
    if study.fold_count:
        samples = [replace(sample, part="train") for sample in dataset.samples]
    elif scheme == "natural":
        samples = split_samples(dataset.samples, study.data, study.split_seed, by_site=True)
    else:
        _require_enough(dataset, clients)
        samples = split_samples(dataset.samples, study.data, study.split_seed, at_least=clients)
    pools = _pools(dataset, samples, study)
    if dataset.is_export and not study.fold_count and (problem := why_part_is_empty(samples)):
        raise InputError(problem)
    if settings.imbalance > 1:
        _make_long_tail(pools, settings)
    for part, pool in pools.items():
        is_train = part == "train"
        cap = settings.max_class_train_images if is_train else settings.max_class_evaluation_images
        pools[part] = [images[:cap] for images in pool]
    if scheme == "natural":
        by_site = _by_site(pools, site_folders(dataset))
    else:
        trainable = _count_units(sample for images in pools["train"] for sample in images)
        if trainable < clients:
            raise InputError(
                f"There are more clients ({clients}) than training {_unit_name(dataset)} "
                f"({trainable}, of {len(dataset.samples)} images in all). Lower --clients."
            )
        has_images = [bool(images) for images in pools["train"]]
        by_site = _by_shares(
            pools, class_shares(scheme, clients, settings.alpha, has_images, study.seed), study.seed
        )
    sites = {
        name: {
            part: _apply_caps(held[part], part, settings, generator(study.seed, "cap", part, name))
            for part in PARTS
        }
        for name, held in by_site.items()
    }
    if empty := [name for name, parts in sites.items() if not parts["train"]]:
        advice = "Choose another partition.scheme" if scheme == "natural" else "Lower --clients"
        raise InputError(f"Too few images are left for {empty[0]} to train on. {advice}.")
    return _with_folds(sites, study) if study.fold_count else sites


def _with_folds(sites: dict[str, SiteParts], study: Study) -> dict[str, SiteParts]:
    """A patient's fold does not depend on how the patients were dealt to the sites."""
    order = dealing_order([s for parts in sites.values() for s in parts["train"]], study.split_seed)
    if len(order) < study.fold_count:
        raise InputError(f"There are more folds ({study.fold_count}) than patients ({len(order)}).")
    folds = {unit: number % study.fold_count for number, unit in enumerate(order)}
    return {
        name: parts | {"train": [replace(s, fold=folds[split_unit(s)]) for s in parts["train"]]}
        for name, parts in sites.items()
    }


def apportion(total: int, weights: Sequence[float], random: np.random.Generator) -> list[int]:
    """Whole numbers that add up to `total`, each within 1 of its exact share and unbiased."""
    edges = np.cumsum([0, *weights]) / sum(weights) * total
    cuts = np.minimum(np.floor(edges + random.random()), total)
    cuts[-1] = total
    return [int(count) for count in np.diff(cuts)]


def _count_units(samples: Iterable[Sample]) -> int:
    return len({split_unit(sample) for sample in samples})


def _unit_name(dataset: Dataset) -> str:
    return "patients or lesions" if any(sample.group for sample in dataset.samples) else "images"


def _require_enough(dataset: Dataset, clients: int) -> None:
    given, units = {sample.part for sample in dataset.samples}, _unit_name(dataset)
    needed = clients * len({"train", *(part for part in PARTS if part not in given)})
    available = _count_units(sample for sample in dataset.samples if sample.part in (None, "train"))
    if available < needed:
        raise InputError(
            f"There are more clients than {units} allow: {clients} clients need at least {needed} "
            f"{units} to have training, validation and test parts, and the data has {available}. "
            "Lower --clients."
        )


def _pools(dataset: Dataset, samples: list[Sample], study: Study) -> _Pools:
    """Each list is in the order in which a cap takes from it."""

    def place(sample: Sample) -> float:
        return hash_fraction(
            study.seed if sample.part == "train" else study.split_seed, sample.name
        )

    count, stratum_of = stratify(dataset)
    pools: _Pools = {part: [[] for _ in range(count)] for part in PARTS}
    for sample in sorted(samples, key=place):
        pools[sample.part or "train"][stratum_of(sample)].append(sample)
    if not any(pools["test"]) and not study.fold_count:
        raise InputError("The classes have too few images to hold any out for testing.")
    return pools


def _make_long_tail(pools: _Pools, settings: PartitionSettings) -> None:
    """Class sizes fall exponentially to 1 / imbalance of the largest. The test part stays whole."""
    ranking = sorted(
        range(len(pools["train"])), key=lambda c: -sum(len(p[c]) for p in pools.values())
    )
    for pool, cap in (
        (pools["train"], settings.max_class_train_images),
        (pools["validation"], None),
    ):
        largest = max(len(images[:cap]) for images in pool)
        for rank, label in enumerate(ranking):
            size = largest * settings.imbalance ** (-rank / (len(ranking) - 1))
            pool[label] = pool[label][: max(1, round(size))]


def _by_site(pools: _Pools, folders: dict[str, str]) -> dict[str, _Pools]:
    return {
        folder: {
            part: [[sample for sample in images if sample.site == site] for images in pool]
            for part, pool in pools.items()
        }
        for site, folder in folders.items()
    }


def _by_shares(pools: _Pools, shares: NDArray[np.float64], seed: int) -> dict[str, _Pools]:
    """Assigns the first image of each patient or lesion to a site. The others go with it."""
    classes, clients = shares.shape
    by_site: list[_Pools] = [
        {p: [[] for _ in range(classes)] for p in PARTS} for _ in range(clients)
    ]
    site_of: dict[str, int] = {}
    for part in PARTS:
        firsts: ByClass = [[] for _ in range(classes)]
        seen = set(site_of)
        for label, images in enumerate(pools[part]):
            for sample in images:
                if split_unit(sample) not in seen:
                    seen.add(split_unit(sample))
                    firsts[label].append(sample)
        for site, held in enumerate(_distribute(firsts, shares, generator(seed, "deal", part))):
            site_of |= {split_unit(sample): site for images in held for sample in images}
        for label, images in enumerate(pools[part]):
            for sample in images:
                by_site[site_of[split_unit(sample)]][part][label].append(sample)
    return {f"site-{n + 1:0{len(str(clients))}}": held for n, held in enumerate(by_site)}


def _distribute(
    pool: ByClass, shares: NDArray[np.float64], random: np.random.Generator
) -> list[ByClass]:
    counts = np.array(
        [apportion(len(images), row, random) for images, row in zip(pool, shares, strict=True)]
    )
    # A site that came away with nothing takes one image, of the class that it leans to most,
    # from a site that has more than one.
    sizes = counts.sum(0)
    for site in np.flatnonzero(sizes == 0):
        spare = counts * (sizes > 1)
        leaning = shares[:, site] * spare.any(1)
        if leaning.any():
            label = leaning.argmax()
            donor = spare[label].argmax()
            counts[label, [donor, site]] += (-1, 1)
            sizes[[donor, site]] += (-1, 1)
    ends = counts.cumsum(1)
    return [
        [images[ends[c, site] - counts[c, site] : ends[c, site]] for c, images in enumerate(pool)]
        for site in range(shares.shape[1])
    ]


def _apply_caps(
    held: ByClass, part: Part, settings: PartitionSettings, random: np.random.Generator
) -> list[Sample]:
    cap = settings.max_evaluation_images
    if part == "train":
        held, cap = [images[: settings.shots] for images in held], settings.max_train_images
    sizes = [len(images) for images in held]
    cap = min(cap or sum(sizes), math.ceil(settings.image_share * sum(sizes)))
    if sum(sizes) > cap:
        sizes = apportion(cap, sizes, random)
    return [sample for images, size in zip(held, sizes, strict=True) for sample in images[:size]]
